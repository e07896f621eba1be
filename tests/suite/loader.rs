//! Loaders: their order, positions and shares, and sources of a user's own.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use hotloop::data::{Dataset, Loader, Position, Source, Tokens};
use hotloop::{DType, Device, ErrorKind, Modes, Result, Step, Tensor, Worker};

use crate::support::{Outcome, assert_fails, fresh_cpu};

/// A source of this many samples, whose batches a closure makes.
struct Own<F>(usize, F);

impl<F: Fn(&[usize]) -> Outcome<[Tensor; 2]> + Send + Sync + 'static> Source for Own<F> {
    fn samples(&self) -> usize {
        self.0
    }

    fn batch(&self, indices: &[usize]) -> Outcome<[Tensor; 2]> {
        self.1(indices)
    }
}

/// Sample `i` has the input `[i]` and the label `i + 1`, as in a window of counting tokens.
fn counted(indices: &[usize]) -> Outcome<[Tensor; 2]> {
    let numbers = Vec::from_iter(indices.iter().map(|&index| index as i32));
    let numbers = Tensor::from_slice(&numbers, [indices.len()])?;
    Ok([numbers.unsqueeze(1)?, numbers.add(1)?])
}

fn dataset(len: usize) -> Outcome<Dataset> {
    let _worker = Worker::on(fresh_cpu()).bind()?;
    let [inputs, labels] = counted(&Vec::from_iter(0..len))?;
    Ok(Dataset::new(&inputs, &labels)?)
}

/// A loader of each kind: a data set on the device, one that is uploaded, a source, and tokens.
fn loaders(len: usize, size: usize) -> Outcome<[Loader; 4]> {
    Ok([
        Loader::new(&dataset(len)?.resident(true), size)?,
        Loader::new(&dataset(len)?.resident(false), size)?,
        Loader::from_source(Own(len, counted), size)?,
        Loader::from_tokens(&Tokens::from_ids(&Vec::from_iter(0..len as u32)), size, 1)?,
    ])
}

/// The samples of each batch, after checking that its labels belong to its inputs.
fn samples(batches: impl Iterator<Item = Result<[Tensor; 2]>>) -> Result<Vec<Vec<i64>>> {
    let check = |[inputs, labels]: [Tensor; 2]| {
        assert_eq!((inputs.device(), &inputs.shape()[1..]), (Worker::device(), &[1][..]));
        assert_eq!(inputs.add(1)?.to_vec::<i64>()?, labels.to_vec::<i64>()?);
        inputs.to_vec()
    };
    batches.map(|batch| check(batch?)).collect()
}

on_each_device! {
    fn shards_are_disjoint_cover_each_epoch_and_change_with_it(_) {
        let run = |kind: usize| -> Outcome<Vec<[Vec<i64>; 2]>> {
            let shard = |rank| -> Outcome<_> {
                let mut loader = loaders(100, 16)?.into_iter().nth(kind).unwrap().share(rank, 2)?;
                Ok([samples(loader.epoch())?.concat(), samples(loader.epoch())?.concat()])
            };
            Ok(shard(0)?.into_iter().zip(shard(1)?).map(Into::into).collect())
        };
        let epochs = run(0)?;
        assert!(epochs[0][0] != epochs[1][0] && epochs[0][1] != epochs[1][1]);
        for shards in &epochs {
            let mut all = shards.concat();
            all.sort_unstable();
            assert_eq!((shards[0].len(), all), (50, Vec::from_iter(0..100)));
        }
        for kind in 0..3 {
            assert_eq!(run(kind)?, epochs);
        }
    }

    fn the_ranks_parts_make_up_each_batch_even_when_some_are_empty(_) {
        let mut parts = Vec::new();
        for rank in 0..3 {
            let shared = loaders(5, 4)?.map(|loader| samples(loader.share(rank, 3)?.take(5)));
            parts.push(shared.into_iter().collect::<Result<Vec<_>>>()?);
        }
        assert_eq!(Vec::from_iter(parts[2][2].iter().map(Vec::len)), [1, 0, 1, 0, 1]);
        for (kind, whole) in loaders(5, 4)?.into_iter().enumerate() {
            let joined = (0..5).map(|step| [0, 1, 2].map(|rank| &parts[rank][kind][step][..]).concat());
            assert_eq!(Vec::from_iter(joined), samples(whole.take(5))?);
        }
        assert_eq!(samples(dataset(1)?.batches(4).share(1, 2))?, [[0; 0]]);
        assert_fails(Loader::new(&dataset(5)?, 4)?.share(2, 2), &["no rank 2 among 2"]);
    }

    fn a_loader_goes_on_from_any_position_and_draws_nothing(_) {
        let generator = Worker::generator();
        for (mut first, mut second) in loaders(10, 4)?.into_iter().zip(loaders(10, 4)?) {
            let (mut positions, mut batches) = (Vec::new(), Vec::new());
            for _ in 0..8 {
                positions.push(first.position());
                batches.extend(samples(first.by_ref().take(1))?);
            }
            assert_eq!(first.steps_per_epoch(), 3);
            assert_eq!(positions[2..4], [Position { epoch: 0, samples: 8 }, Position { epoch: 1, samples: 0 }]);
            for step in [5, 0, 2, 3] {
                second.seek(positions[step])?;
                assert_eq!(samples(second.by_ref().take(3))?, batches[step..][..3]);
            }
            for samples in [3, 12] {
                assert_fails(second.seek(Position { epoch: 0, samples }), &["no batch starts at sample"]);
            }
        }
        assert_eq!(Worker::generator(), generator);
    }

    fn a_random_source_feeds_a_step_alike_with_any_number_of_threads(device) {
        let _modes = Modes::current().with_training(false).enter();
        Worker::set_sync_flag(false);
        let source: Arc<dyn Source> = Arc::new(Own(24, move |indices: &[usize]| {
            assert_eq!((Worker::device(), Worker::sync_flag(), Modes::current().training), (device, false, false));
            // Batches finish out of turn.
            std::thread::sleep(Duration::from_millis(indices[0] as u64 % 4));
            Ok([Tensor::uniform([indices.len(), 3], 0.0, 1.0)?, counted(indices)?[1].clone()])
        }));
        let run = |threads: usize, start: Position| -> Outcome<Vec<Vec<f32>>> {
            let mut step = Step::new(|[noise, labels]| noise.add(labels.unsqueeze(1)?));
            let mut loader = Loader::from_source(source.clone(), 4)?.threads(threads);
            loader.seek(start)?;
            let sums = loader.take(12).map(|batch| step.run(batch?)).collect::<Result<Vec<_>>>()?;
            Ok(sums.iter().map(Tensor::to_vec).collect::<Result<_>>()?)
        };
        let sums = run(1, Position::default())?;
        assert_eq!(run(5, Position::default())?, sums);
        assert_eq!(run(2, Position { epoch: 1, samples: 4 })?[..5], sums[7..]);
        let noise = |step: usize| sums[step][0].fract();
        assert!((noise(0) - noise(1)).abs() > 1e-4 && (noise(0) - noise(6)).abs() > 1e-4);
        assert_eq!(Arc::strong_count(&source), 1, "a thread outlived its loader");
    }

    fn a_sources_failure_is_an_error_at_its_own_batch(_) {
        type Fault = fn() -> Outcome<[Tensor; 2]>;
        let faults: [(Fault, _, _); 4] = [
            (|| Err(std::io::Error::other("7.png is cut").into()), ErrorKind::Io, "7.png is cut"),
            (|| panic!("sample {} is cursed", 7), ErrorKind::Invalid, "it panicked: sample 7 is cursed"),
            (|| counted(&[1]), ErrorKind::Invalid, "asked for 2 samples, but got inputs of shape [1, 1]"),
            (
                || {
                    let [inputs, labels] = counted(&[6, 7])?;
                    Ok([inputs.gather_rows(&labels)?, labels])
                },
                ErrorKind::Data,
                "index 7 at position 0 is outside 0..2",
            ),
        ];
        Worker::set_sync_flag(false);
        for (fault, kind, text) in faults {
            let source = Own(10, move |indices: &[usize]| if indices[1] == 7 { fault() } else { counted(indices) });
            let mut loader = Loader::from_source(source, 2)?.in_order().threads(3);
            assert_eq!(samples(loader.by_ref().take(3))?.concat(), [0, 1, 2, 3, 4, 5]);
            let error = loader.next().unwrap().unwrap_err();
            assert_eq!(error.kind(), kind);
            assert_fails::<()>(Err(error), &["batch at sample 6 of epoch 0", text]);
            assert!(loader.next().is_none() && loader.position().samples == 6);
            loader.seek(Position { epoch: 0, samples: 8 })?;
            assert_eq!(samples(loader.epoch())?, [[8, 9]]);
        }
    }
}

#[test]
fn a_source_is_asked_ahead_but_only_so_far() -> Outcome {
    let _worker = Worker::on(Device::CPU).bind()?;
    let (asks, asked): (Sender<usize>, _) = channel();
    let source = Own(100, move |indices: &[usize]| asks.send(indices[0]).map(|()| counted(indices))?);
    let mut loader = Loader::from_source(source, 1)?.in_order().threads(2);
    loader.next().unwrap()?;
    let mut first =
        (0..5).map(|_| asked.recv_timeout(Duration::from_secs(60))).collect::<Result<Vec<_>, _>>()?;
    drop(loader);
    first.extend(asked);
    first.sort_unstable();
    assert_eq!(first, [0, 1, 2, 3, 4]);
    Ok(())
}

#[test]
fn shuffled_gives_a_loaders_epochs_as_views_of_one_gathering() -> Outcome {
    let device = fresh_cpu();
    let (_worker, data) = (Worker::on(device).seed(3).bind()?, dataset(50)?.resident(true));
    let epochs = samples(data.shuffled(8).chain(data.shuffled(8)))?;
    assert_eq!(epochs, samples(Loader::new(&data, 8)?.take(14))?);
    assert_ne!(epochs, samples(Loader::new(&data, 8)?.seed(4).take(14))?);

    let mut loader = Loader::new(&data, 8)?;
    let _first = loader.next().unwrap()?;
    Worker::synchronize()?;
    let before = device.memory()?.live;
    let _rest = loader.epoch().collect::<Result<Vec<_>>>()?;
    assert_eq!(device.memory()?.live, before);
    Ok(())
}

#[test]
fn the_fingerprint_changes_with_whatever_changes_the_batches() -> Outcome {
    let _worker = Worker::on(Device::CPU).seed(1).bind()?;
    let (data, tokens) = (dataset(4)?, Tokens::from_ids(&[1, 2, 3, 4]));
    let relabelled = Dataset::new(&counted(&[0, 1, 2, 3])?[0], &Tensor::zeros([4], DType::I64)?)?;
    let mut all = [
        Loader::new(&data, 2)?,
        Loader::new(&data, 3)?,
        Loader::new(&data, 2)?.seed(2),
        Loader::new(&data, 2)?.in_order(),
        Loader::new(&data.clone().divided_by(2.0), 2)?,
        Loader::new(&relabelled, 2)?,
        Loader::from_tokens(&tokens, 2, 2)?,
        Loader::from_tokens(&tokens, 2, 1)?,
        Loader::from_tokens(&Tokens::from_ids(&[1, 2, 3, 5]), 2, 2)?,
        Loader::from_source(Own(4, counted), 2)?,
        Loader::from_source(Own(5, counted), 2)?,
    ]
    .map(|loader| loader.fingerprint().unwrap());
    assert_eq!(Loader::new(&dataset(4)?.resident(true), 2)?.share(1, 2)?.fingerprint()?, all[0]);
    all.sort();
    assert!(all.windows(2).all(|pair| pair[0] != pair[1]), "{all:#?}");
    Ok(())
}

#[test]
fn sizes_that_cannot_work_are_errors() -> Outcome {
    let _worker = Worker::on(Device::CPU).bind()?;
    let tokens = Tokens::from_ids(&[1, 2, 3]);
    assert_fails(Loader::new(&dataset(0)?, 1), &["there are no samples"]);
    assert!(dataset(0)?.shuffled(1).next().is_none());
    assert_fails(Loader::from_tokens(&tokens, 1, 0), &["the context is 0"]);
    assert_fails(Loader::from_tokens(&tokens, usize::MAX, 1)?.next().unwrap(), &["out of memory"]);
    assert_fails(Loader::from_source(Own(usize::MAX, counted), 1)?.next().unwrap(), &["out of memory"]);
    Ok(())
}

#[test]
fn a_source_of_three_fields_is_shuffled_shared_and_run_as_one_of_two() -> Outcome {
    struct Triples;
    impl Source<3> for Triples {
        fn samples(&self) -> usize {
            10
        }

        fn batch(&self, indices: &[usize]) -> Outcome<[Tensor; 3]> {
            let [inputs, labels] = counted(indices)?;
            Ok([inputs, labels.clone(), labels.cast(DType::U8)?])
        }
    }
    let [pairs, ..] = loaders(10, 4)?;
    let expected = samples(pairs.seed(3).share(1, 2)?.take(4))?;
    let params = hotloop::Params::new(hotloop::Precision::F32);
    hotloop::Linear::new(params.clone(), 1, 1)?;
    let triples = Loader::from_source(Triples, 4)?.seed(3).share(1, 2)?;
    let mut run = hotloop::Run::of(&params, &hotloop::Sgd::new(&params)).data(triples).start()?;
    for expected in expected {
        let [inputs, labels, third] = run.fields()?;
        assert_eq!(samples([Ok([inputs, labels.clone()])].into_iter())?, [expected]);
        assert_eq!((third.dtype(), third.to_vec::<i64>()?), (DType::U8, labels.to_vec()?));
    }
    assert_fails(run.batch(), &["have 3 fields, not 2"]);
    Ok(())
}
