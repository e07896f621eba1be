//! Several ranks train as one worker does on the whole batch.

use std::ops::Range;
use std::time::Duration;

use hotloop::models::{Cnn, Gpt, GptConfig, LstmClassifier};
use hotloop::optim::{Optimizer, Rule, Slot};
use hotloop::parallel::{self, Parallel, rank, ranks};
use hotloop::{
    AdamW, DType, Device, Execution, Linear, Params, Precision, Result, Sgd, Step, Tensor, Worker,
};

use super::{poisoned, threads};
use crate::support::check::ARCHITECTURES;
use crate::support::{Outcome, assert_fails};

/// Keeps the gradient that an update would use, and moves nothing.
pub struct Spy;

impl Rule for Spy {
    fn name(&self) -> &str {
        "spy"
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        slot.set_state("gradient", &slot.gradient()?)?;
        slot.weights()
    }
}

pub type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

/// A model, and whole batches that are the same on all ranks.
pub struct Task {
    pub precision: Precision,
    pub steps: usize,
    pub model: fn(&Params) -> Result<Forward>,
    pub batch: fn(usize) -> Result<[Tensor; 2]>,
}

pub struct Trained {
    gradients: Vec<f32>,
    losses: Vec<f32>,
    weights: Vec<u8>,
}

/// Numbers below `end` that depend on `step` alone.
pub fn scrambled(step: usize, len: usize, end: usize) -> Vec<i64> {
    (0..len)
        .map(|index| {
            ((index + 1000 * step + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as i64 % end as i64
        })
        .collect()
}

impl Task {
    pub fn train(&self, share: Range<usize>, steps: usize, execution: Execution) -> Result<Trained> {
        let params = Params::new(self.precision);
        let forward = (self.model)(&params)?;
        let batch = |step| -> Result<[Tensor; 2]> {
            let [inputs, labels] = (self.batch)(step)?;
            Ok([inputs.slice(0, share.clone())?, labels.slice(0, share.clone())?])
        };
        let spy = Optimizer::with_rule(&params, Spy);
        let look =
            Step::new(|[inputs, labels]| spy.update(forward(inputs)?.cross_entropy(labels)?.backward()?));
        look.execution(execution).run(batch(0)?)?;
        let gradients = params.all().into_iter().map(|param| spy.state(&param, "gradient")?.to_vec());
        let gradients = gradients.collect::<Result<Vec<_>>>()?.concat();

        let adamw = AdamW::new(&params).weight_decay(0.1).clip_norm(1.0);
        let mut step = Step::new(|[inputs, labels]| {
            let loss = forward(inputs)?.cross_entropy(labels)?;
            adamw.update(loss.backward()?)?;
            parallel::mean(&loss, labels.len() as f64)
        })
        .execution(execution);
        let losses = (0..steps).map(|index| step.run(batch(index)?)).collect::<Result<Vec<_>>>()?;
        let losses = Tensor::stack(&losses, 0)?.to_vec()?;
        parallel::check_equal(&params)?;
        let weights = params.all().into_iter().map(|param| param.master()?.to_bytes());
        Ok(Trained { gradients, losses, weights: weights.collect::<Result<Vec<_>>>()?.concat() })
    }

    /// Trains on `job`, whose ranks take these many samples, and compares with one worker. The
    /// tolerances are those of the first gradients and of the first three losses.
    pub fn compare(
        &self,
        job: &Parallel,
        shares: &[usize],
        execution: Execution,
        tolerances: [f32; 2],
    ) -> Outcome {
        let start = |rank: usize| shares[..rank].iter().sum::<usize>();
        let all = poisoned(job, || {
            assert_eq!(ranks(), shares.len());
            let own = self.train(start(rank())..start(rank() + 1), self.steps, execution)?;
            // Between processes too: these bytes, and not only a checksum of them.
            let bytes = Tensor::from_bytes(&own.weights, DType::U8, [own.weights.len()], Worker::device())?;
            assert!(parallel::broadcast(&bytes, 0)?.to_bytes()? == own.weights, "the weights differ");
            Ok((own, Worker::device()))
        })?;
        let _worker = Worker::on(all[0].1).seed(1).bind()?;
        let one = self.train(0..start(shares.len()), 3, execution)?;
        assert!(one.gradients.iter().any(|gradient| gradient.abs() > 1e-3));
        for (own, _) in &all {
            assert!(own.gradients.len() == one.gradients.len() && own.losses == all[0].0.losses);
            let gap = |a: &[f32], b: &[f32]| {
                a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
            };
            let gaps = [gap(&own.gradients, &one.gradients), gap(&own.losses, &one.losses)];
            println!(
                "{} {shares:?} {execution:?}: gradients within {:e}, losses within {:e}",
                self.precision, gaps[0], gaps[1]
            );
            assert!(gaps[0] <= tolerances[0] && gaps[1] <= tolerances[1]);
        }
        Ok(())
    }
}

const MLP: Task = Task {
    precision: Precision::F32,
    steps: 100,
    model: |params| {
        let (hidden, out) = (Linear::new(params.at("hidden"), 9, 17)?, Linear::new(params.at("out"), 17, 5)?);
        Ok(Box::new(move |x| out.forward(&hidden.forward(x)?.tanh()?)))
    },
    batch: |step| {
        let inputs = Tensor::from_slice(&scrambled(step, 24 * 9, 200), [24, 9])?.mul(0.01)?.sub(1.0)?;
        Ok([inputs, Tensor::from_slice(&scrambled(step + 500, 24, 5), [24])?])
    },
};

/// One rank has no sample, so each kind of layer meets an empty batch.
pub fn check_empty_shares(device: Device) -> Outcome {
    fn tokens(step: usize) -> Result<Tensor> {
        Tensor::from_slice(&scrambled(step, 2 * 16, 8), [2, 16])
    }
    let cnn = Task {
        steps: 3,
        model: |params| {
            let model = Cnn::new(params.clone(), &[1, 4, 4], 8)?;
            Ok(Box::new(move |x| model.forward(&x.cast(DType::F32)?.reshape([x.shape()[0], 1, 4, 4])?)))
        },
        batch: |step| Ok([tokens(step)?, tokens(step + 1)?.index(1, 0)?]),
        ..MLP
    };
    let lstm = Task {
        model: |params| {
            let model = LstmClassifier::new(params.clone(), 8, 8, 8, 1, 8)?;
            Ok(Box::new(move |x| model.forward(x, None)))
        },
        ..cnn
    };
    let gpt = Task {
        model: |params| {
            let mut config = GptConfig::MINI;
            (config.vocabulary, config.context, config.layers, config.width, config.heads) =
                (8, 16, 1, 16, 2);
            let model = Gpt::new(params.clone(), config)?;
            Ok(Box::new(move |x| model.forward(x)))
        },
        batch: |step| Ok([tokens(step)?, tokens(step + 1)?]),
        ..cnn
    };
    [cnn, lstm, gpt]
        .iter()
        .try_for_each(|task| task.compare(&threads(device, 2), &[0, 2], Execution::Replay, [1e-6, 1e-5]))
}

#[test]
fn every_reference_model_trains_with_an_empty_share() -> Outcome {
    check_empty_shares(Device::CPU)
}

fn scalar_params<const N: usize>(names: [&str; N]) -> Result<(Params, [hotloop::Param; N])> {
    let params = Params::new(Precision::F32);
    let each = names.map(|name| params.param(name, || Tensor::ones([], DType::F32)).unwrap());
    Ok((params, each))
}

/// Rank 0 has three ones, rank 1 a five, and any other nothing.
pub fn check_mean_by_count() -> Result<()> {
    for micro_batches in [1, 2] {
        let (params, [w]) = scalar_params(["w"])?;
        let sgd = Sgd::new(&params).lr(1.0);
        let gradients = |x: &Tensor| w.value()?.mul(x)?.mean()?.backward();
        let x: &[f32] = [&[1.0, 1.0, 1.0][..], &[5.0], &[]][rank().min(2)];
        let mut x = Tensor::from_slice(x, [x.len()])?;
        if micro_batches == 2 {
            let (mut first, cut) = (Step::new(|[x]| sgd.accumulate(gradients(x)?)), x.len().min(1));
            assert!(!first.listing([&x])?.contains("all_reduce"));
            first.run([x.slice(0, ..cut)?])?;
            x = x.slice(0, cut..)?;
        }
        Step::new(|[x]| sgd.update(gradients(x)?)).run([x])?;
        assert_eq!(w.master()?.item::<f32>()?, 1.0 - 2.0, "{micro_batches} micro-batches");
    }
    Ok(())
}

pub fn check_unused_parameters() -> Result<()> {
    let (params, [a, b, c]) = scalar_params(["a", "b", "c"])?;
    let sgd = Sgd::new(&params).lr(0.1).weight_decay(0.1);
    let loss = || if rank() == 0 { a.value()?.mul(2.0) } else { b.value()?.mul(4.0) };
    Step::new(|[]| sgd.update(loss()?.backward()?)).run([] as [Tensor; 0])?;
    for (param, expected) in [(&a, 0.89), (&b, 0.79), (&c, 1.0)] {
        assert!((param.master()?.item::<f32>()? - expected).abs() < 1e-6, "{param:?}");
    }
    Ok(())
}

/// Rank 1 meets a bad label, and later an input that is not finite.
pub fn check_faults_skip_everywhere() -> Result<()> {
    let params = Params::new(Precision::F32);
    let (layer, adamw) = (Linear::new(params.clone(), 1, 3)?, AdamW::new(&params));
    let mut step =
        Step::new(|[x, labels]| adamw.update(layer.forward(x)?.cross_entropy(labels)?.backward()?));
    let mut run = |x: f32, label: i64| {
        let (x, label) = if rank() == 1 { (x, label) } else { (1.0, 0) };
        step.run([Tensor::from_slice(&[x], [1, 1])?, Tensor::from_slice(&[label], [1])?])?;
        Worker::synchronize()
    };
    let weights = || params.get("weight")?.master()?.to_vec::<f32>();
    let before = weights()?;
    assert_fails(run(1.0, 7), &[if rank() == 1 { "label" } else { "rank 1 met bad data" }]);
    assert_fails(run(f32::NAN, 0), &["the loss is not finite at step 1"]);
    assert_eq!((weights()?, adamw.updates()?.item::<i64>()?), (before.clone(), 0));
    run(1.0, 2)?;
    assert_ne!(weights()?, before);
    parallel::check_equal(&params)
}

on_each_device! {
    fn very_uneven_shares_train_as_one_worker(device) {
        for shares in [&[23, 1][..], &[1, 0, 23], &[0, 2, 21, 1]] {
            MLP.compare(&threads(device, shares.len()), shares, Execution::Replay, [1e-6, 1e-5])?;
        }
        MLP.compare(&threads(device, 2), &[5, 19], Execution::Eager, [1e-6, 1e-5])?;
    }

    fn the_mean_is_of_samples_and_not_of_ranks_or_micro_batches(device) {
        for count in [2, 3] {
            poisoned(&threads(device, count), check_mean_by_count)?;
        }
    }

    fn unused_parameters_neither_hang_nor_decay(device) {
        poisoned(&threads(device, 2), check_unused_parameters)?;
    }

    fn a_fault_on_one_rank_skips_the_update_on_all(device) {
        poisoned(&threads(device, 3), check_faults_skip_everywhere)?;
    }

    fn the_checksum_names_a_weight_that_differs_by_one_bit_or_by_place(device) {
        for other in [[1.0, 2f32.next_up()], [2.0, 1.0]] {
            let result = threads(device, 3).run(|| {
                let (params, _) = scalar_params(["same"])?;
                let pair = params.param("pair", || Tensor::zeros([2], DType::F32))?;
                pair.assign(&Tensor::from_slice(&if rank() == 2 { other } else { [1.0, 2.0] }, [2])?)?;
                parallel::check_equal(&params)
            });
            assert_fails(result, &["\"pair\" differ between rank 0 and rank 2"]);
        }
    }
}

#[test]
fn buckets_follow_their_gradients_and_leave_frozen_weights_out() -> Outcome {
    threads(Device::CPU, 2).run(|| {
        let params = Params::new(Precision::F32);
        let each = (0..4)
            .map(|index| params.param(&index.to_string(), || Tensor::zeros([1 << 10, 1 << 10], DType::F32)));
        let (each, sgd) = (each.collect::<Result<Vec<_>>>()?, Sgd::new(&params));
        let mut step = Step::new(|[x]| {
            let last = each.iter().try_fold(x.clone(), |x, weight| x.matmul(&weight.value()?))?;
            sgd.update(last.mean()?.backward()?)
        });
        // Each matmul of the backward pass as `-`, each bucket as `B`, and the last small collective as `s`.
        let mut outline = || -> Result<String> {
            let letter = |line: &str| match (line.contains("= all_reduce"), line.contains("= matmul")) {
                (true, _) => Some(if line.contains("# Collective") { 'B' } else { 's' }),
                (_, is_matmul) => (is_matmul && line.contains("# Backward")).then_some('-'),
            };
            Ok(step.listing([Tensor::ones([2, 1 << 10], DType::F32)?])?.lines().filter_map(letter).collect())
        };
        assert_eq!(outline()?, "--B----B-Bs");
        each[3].set_frozen(true);
        assert_eq!(outline()?, "---B---Bs");
        Ok(())
    })?;
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_kernels_of_a_parallel_step() -> Outcome {
    threads(Device::CPU, 2).run(|| {
        let (params, [w]) = scalar_params(["w"])?;
        let sgd = Sgd::new(&params);
        let mut step = Step::new(|[x]| sgd.update(w.value()?.mul(x)?.mean()?.backward()?));
        step.compile_for([Tensor::ones([2], DType::F32)?], ARCHITECTURES[rank()])
    })?;
    Ok(())
}

/// Moves each weight by a random amount that is drawn once.
struct Drift;

impl Rule for Drift {
    fn name(&self) -> &str {
        "drift"
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        slot.weights()?.add(slot.state_or("drift", || Tensor::uniform(slot.param().shape(), 0.0, 1.0))?)
    }
}

on_each_device! {
    fn a_rules_random_state_is_common_and_recording_it_sends_nothing(device) {
        let drifts = threads(device, 2).time_limit(Duration::from_secs(10)).run(|| {
            let params = Params::new(Precision::F32);
            let layer = Linear::new(params.clone(), 4, 4)?;
            let optimizer = Optimizer::with_rule(&params, Drift);
            // The ranks' generators are now at different places.
            let x = Tensor::normal([1 + rank(), 4], 0.0, 1.0)?;
            let mut step = Step::new(|[x]| optimizer.update(layer.forward(x)?.mean()?.backward()?));
            if rank() == 1 {
                step.prepare([&x])?;
            }
            parallel::barrier()?;
            step.run([&x])?;
            parallel::check_equal(&params)?;
            let drift = |name| optimizer.state(&params.get(name)?, "drift")?.to_vec::<f32>();
            Ok([drift("weight")?, drift("bias")?])
        })?;
        assert_eq!(drifts[0], drifts[1]);
        assert_ne!(drifts[0][0][..4], drifts[0][1]);
    }

    fn a_loss_with_a_weight_of_its_own_averages_uneven_shares(device) {
        let gradients = threads(device, 2).run(|| {
            let params = Params::new(Precision::F32);
            let scale = params.param("scale", || Tensor::ones([], DType::F32))?;
            let spy = Optimizer::with_rule(&params, Spy);
            // Weights below 1 too.
            let (value, weight) = [(1.0, 0.375), (5.0, 0.125)][rank()];
            spy.update(scale.value()?.mul(value)?.backward()?.with_weight(weight)?)?;
            spy.state(&scale, "gradient")?.item::<f32>()
        })?;
        assert_eq!(gradients, [2.0, 2.0]);
    }
}
