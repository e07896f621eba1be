//! The LSTM and GRU layers, and steps that are fed sequences of many lengths.

use hotloop::data::Buckets;
use hotloop::models::LstmClassifier;
use hotloop::{
    AdamW, DType, Embedding, Execution, Gru, Linear, Lstm, LstmState, Params, Precision, Result, Step,
    Tensor, Worker, no_grad,
};

use crate::support::check::assert_close;
use crate::support::fixture::Fixture;
use crate::support::reference::{Array, Inputs};
use crate::support::{Outcome, assert_fails};

const PRECISIONS: [Precision; 2] = [Precision::F32, Precision::Bf16];
const VOCABULARY: usize = 20;

fn integers(shape: &[usize], end: usize) -> Result<Tensor> {
    Array::from(0.0).integers(shape, end)?.tensor(DType::I64)
}

/// Tokens, lengths and labels.
fn batch(size: usize, steps: usize) -> Result<[Tensor; 3]> {
    Ok([integers(&[size, steps], VOCABULARY)?, integers(&[size], steps + 1)?, integers(&[size], 2)?])
}

fn weights(params: &Params) -> Result<Vec<Vec<u8>>> {
    params
        .all()
        .iter()
        .flat_map(|param| [param.master(), param.value()])
        .map(|value| value?.to_bytes())
        .collect()
}

/// A classifier in training, with dropout so that each step draws random numbers.
struct Training {
    params: Params,
    model: LstmClassifier,
    adamw: AdamW,
}

impl Training {
    fn new(precision: Precision, width: usize) -> Result<Training> {
        let params = Params::new(precision);
        let model = LstmClassifier::new(params.clone(), VOCABULARY, width, width, 2, 2)?;
        Ok(Training { adamw: AdamW::new(&params), params, model })
    }

    fn step(&self, ragged: bool) -> Step<'_, 3> {
        Step::new(move |[tokens, lengths, labels]| {
            let loss = self
                .model
                .forward(tokens, ragged.then_some(lengths))?
                .dropout(0.25)?
                .cross_entropy(labels)?;
            self.adamw.update(loss.backward()?)?;
            Ok(loss)
        })
    }
}

/// Either layer, with a GRU's state as both parts of an LSTM's.
type Layer = Box<dyn Fn(&Tensor, Option<&LstmState>, Option<&Tensor>) -> Result<(Tensor, LstmState)> + Sync>;

/// Whether it is an LSTM, its directions, and PyTorch's results for it.
const KINDS: [(bool, usize, &str); 4] = [
    (true, 1, include_str!("../fixtures/lstm.json")),
    (true, 2, include_str!("../fixtures/lstm_bidirectional.json")),
    (false, 1, include_str!("../fixtures/gru.json")),
    (false, 2, include_str!("../fixtures/gru_bidirectional.json")),
];

fn two_layers(
    params: Params,
    is_lstm: bool,
    directions: usize,
    inputs: usize,
    hidden: usize,
) -> Result<Layer> {
    if is_lstm {
        let lstm = if directions == 1 { Lstm::new } else { Lstm::bidirectional }(params, inputs, hidden, 2)?;
        return Ok(Box::new(move |x, state, lengths| lstm.forward_with(x, state, lengths)));
    }
    let gru = if directions == 1 { Gru::new } else { Gru::bidirectional }(params, inputs, hidden, 2)?;
    Ok(Box::new(move |x, state, lengths| {
        let (output, hidden) = gru.forward_with(x, state.map(|state| &state.hidden), lengths)?;
        Ok((output, LstmState { cell: hidden.clone(), hidden }))
    }))
}

fn trains_as_in_pytorch(
    (is_lstm, directions, json): (bool, usize, &str),
    case: &str,
    execution: Execution,
) -> Outcome {
    let (fixture, params) = (Fixture::parse(json), Params::new(Precision::F32));
    let embedding = Embedding::new(params.at("embedding"), 11, 5)?;
    let layer = two_layers(params.at("rnn"), is_lstm, directions, 5, 8 / directions)?;
    let head = Linear::new(params.at("head"), 8, 3)?;
    fixture.load(&params, "")?;
    let first = LstmState {
        hidden: fixture.tensor("hidden", DType::F32)?,
        cell: fixture.tensor("cell", DType::F32)?,
    };
    let (adamw, ragged) = (AdamW::new(&params).lr(0.02), case == "ragged");
    let mut step = Step::new(|[tokens, lengths, labels]| {
        let (output, last) =
            layer(&embedding.forward(tokens)?, ragged.then_some(&first), ragged.then_some(lengths))?;
        let states = last.hidden.add(&last.cell)?.unflatten(0, [2, directions])?.sum_over(0)?;
        let features = output.mean_over(1)?.add(states.transpose(0, 1)?.flatten(1)?)?;
        let loss = head.forward(&features)?.cross_entropy(labels)?;
        let (gradients, mut results) = (loss.backward()?, vec![loss, output, last.hidden, last.cell]);
        results.extend(params.all().iter().map(|param| param.gradient(&gradients).unwrap().clone()));
        adamw.update(gradients)?;
        Ok(results)
    })
    .execution(execution);

    let batch = ["tokens", "lengths", "labels"].map(|name| fixture.tensor(name, DType::I64).unwrap());
    let runs = (0..3).map(|_| step.run(batch.each_ref())).collect::<Result<Vec<_>>>()?;
    let gradients = params.all().into_iter().map(|param| format!("gradient.{}", param.name()));
    for (name, found) in
        ["loss", "output", "hidden", "cell"].map(String::from).into_iter().chain(gradients).zip(&runs[0])
    {
        let error = fixture.relative_error(&format!("{case}.{name}"), found)?;
        println!("{case}.{name}: {error:.1e}");
        assert!(error < 1e-5, "{case}.{name}: {error}");
    }
    for (run, expected) in runs.iter().zip(fixture.array(&format!("{case}.losses")).values) {
        let error = (f64::from(run[0].item::<f32>()?) - expected).abs();
        println!("{case}.losses: {error:.1e}");
        assert!(error < 1e-4, "{case}: a loss is off by {error}");
    }
    Ok(())
}

on_each_device! {
    fn each_kind_of_layer_trains_as_in_pytorch(_) {
        for (kind, execution) in KINDS.into_iter().flat_map(|kind| [(kind, Execution::Eager), (kind, Execution::Replay)]) {
            trains_as_in_pytorch(kind, "whole", execution)?;
            trains_as_in_pytorch(kind, "ragged", execution)?;
        }
    }

    fn training_repeats_bit_for_bit(device) {
        let (widths, size, steps) = if device.is_cuda() { ([64, 256], 64, 50) } else { ([5, 32], 16, 6) };
        let (start, batch) = (Worker::generator(), batch(size, steps)?);
        for (precision, ragged) in PRECISIONS.into_iter().flat_map(|precision| [(precision, false), (precision, true)]) {
            let train = |width| {
                Worker::set_generator(start);
                let training = Training::new(precision, width)?;
                let mut step = training.step(ragged);
                (0..5).try_for_each(|_| step.run(batch.each_ref()).map(drop))?;
                weights(&training.params)
            };
            for width in widths {
                assert!(train(width)? == train(width)?, "{width} units in {precision}, ragged: {ragged}");
            }
        }
    }

    fn wide_layers_in_bf16_agree_with_f32(device) {
        let (size, steps) = if device.is_cuda() { (64, 40) } else { (8, 3) };
        let (start, [tokens, lengths, labels]) = (Worker::generator(), batch(size, steps)?);
        for lengths in [None, Some(&lengths)] {
            let gradients = |precision| -> Result<Vec<Tensor>> {
                Worker::set_generator(start);
                let Training { params, model, .. } = Training::new(precision, 256)?;
                // So small a loss would vanish in a type with a narrower range than bf16's.
                let all = model.forward(&tokens, lengths)?.cross_entropy(&labels)?.mul(1e-9)?.backward()?;
                params.all().iter().map(|param| param.gradient(&all).unwrap().cast(DType::F32)).collect()
            };
            for (wide, narrow) in gradients(Precision::F32)?.iter().zip(gradients(Precision::Bf16)?) {
                let error = wide.sub(&narrow)?.square()?.sum()?.div(wide.square()?.sum()?)?.sqrt()?.item::<f32>()?;
                assert!(error < 0.05, "{wide:?}: {error}");
            }
        }
    }

    fn padding_changes_nothing_and_its_output_is_zero(_) {
        let sizes = || PRECISIONS.into_iter().flat_map(|precision| [(precision, 8), (precision, 136)]);
        for ((is_lstm, directions, _), (precision, hidden)) in KINDS.into_iter().flat_map(|kind| sizes().map(move |own| (kind, own))) {
            let layer = two_layers(Params::new(precision), is_lstm, directions, 3, hidden)?;
            let (x, lengths) = (Tensor::normal([2, 4, 3], 0.0, 1.0)?, Tensor::from_slice(&[4i32, 4], [2])?);
            let run = |steps: usize, padding: f32| -> Result<[Tensor; 4]> {
                let padded = Tensor::full([2, steps, 3], padding, DType::F32)?.with_slice(1, 0, &x)?.tracked()?;
                let (output, last) = layer(&padded, None, Some(&lengths))?;
                let gradients = output.sum()?.add(last.cell.sum()?)?.backward()?;
                Ok([output, gradients.of(&padded)?.clone(), last.hidden, last.cell])
            };
            for (index, (short, long)) in run(5, 0.0)?.into_iter().zip(run(500, f32::NAN)?).enumerate() {
                let long = if index < 2 {
                    assert!(long.slice(1, 4..)?.to_vec::<f32>()?.iter().all(|&value| value == 0.0));
                    long.slice(1, ..5)?
                } else {
                    long
                };
                let tolerance = if precision == Precision::F32 { 1e-6 } else { 1e-2 };
                assert_close(&Array::of(&long)?.values, &Array::of(&short)?.values, tolerance, "a padded result");
            }
        }
    }

    fn padding_holds_against_huge_biases_and_states(_) {
        for (precision, hidden) in PRECISIONS.into_iter().flat_map(|precision| [(precision, 7), (precision, 8), (precision, 136)]) {
            let params = Params::new(precision);
            let lstm = Lstm::new(params.clone(), 3, hidden, 1)?;
            // Every gate is open, so each real step adds 1 to the cell.
            params.get("bias_hh_l0")?.assign(&Tensor::full([4 * hidden], 1e20, DType::F32)?)?;
            let first = LstmState {
                hidden: Tensor::full([1, 2, hidden], 1e9, DType::F32)?,
                cell: Tensor::ones([1, 2, hidden], DType::F32)?,
            };
            let (x, lengths) = (Tensor::ones([2, 5, 3], DType::F32)?, Tensor::from_slice(&[2i64, 0], [2])?);
            let (output, last) = lstm.forward_with(&x, Some(&first), Some(&lengths))?;
            assert_eq!(last.cell.to_vec::<f32>()?, [vec![3.0; hidden], vec![1.0; hidden]].concat(), "{precision}");
            assert_eq!(output.slice(1, 2..)?.abs()?.max()?.item::<f32>()?, 0.0);
        }
    }

    fn a_grus_weights_start_within_one_over_the_root_of_its_units(_) {
        let params = Params::new(Precision::F32);
        Gru::bidirectional(params.clone(), 3, 64, 2)?;
        for param in params.all() {
            let largest = param.value()?.abs()?.max()?.item::<f32>()?;
            assert!((0.115..=0.125).contains(&largest), "{param:?}: {largest}");
        }
    }

    fn a_sequence_can_be_fed_in_pieces_without_gradients(_) {
        let (lstm, x) = (Lstm::new(Params::new(Precision::F32), 3, 6, 2)?, Tensor::normal([5, 9, 3], 0.0, 1.0)?);
        let (whole, _) = lstm.forward(&x)?;
        let _untracked = no_grad();
        let (_, middle) = lstm.forward(&x.slice(1, ..4)?)?;
        let (rest, _) = lstm.forward_with(&x.slice(1, 4..)?, Some(&middle), None)?;
        assert_close(&Array::of(&rest)?.values, &Array::of(&whole.slice(1, 4..)?)?.values, 1e-5, "the rest");
    }

    fn frozen_layers_and_second_passes_give_the_same_gradient(_) {
        let params = Params::new(Precision::F32);
        let (lstm, x) = (Lstm::new(params.clone(), 3, 6, 2)?, Tensor::normal([5, 4, 3], 0.0, 1.0)?.tracked()?);
        let loss = lstm.forward(&x)?.0.sum()?;
        let expected = loss.backward()?.of(&x)?.to_bytes()?;
        assert_eq!(loss.backward()?.of(&x)?.to_bytes()?, expected);
        params.set_frozen(true);
        assert_eq!(lstm.forward(&x)?.0.sum()?.backward()?.of(&x)?.to_bytes()?, expected);
    }

    fn one_recording_serves_all_lengths_and_a_bad_one_skips_the_update(_) {
        let training = Training::new(Precision::F32, 8)?;
        let ([tokens, _, labels], mut step) = (batch(3, 6)?, training.step(true));
        let mut run = |lengths: [i64; 3]| step.run([&tokens, &Tensor::from_slice(&lengths, [3])?, &labels])?.item::<f32>();
        assert!(run([6, 0, 3])?.is_finite());
        let before = weights(&training.params)?;
        assert_fails(run([2, 7, 1]), &["lstm: length 7 of sequence 1 is outside 0..=6"]);
        assert!(weights(&training.params)? == before);
        assert!(run([1, 2, 6])?.is_finite());
        assert!(weights(&training.params)? != before);
        assert_eq!(step.recordings(), 1);
    }

    fn preparing_buckets_changes_no_state_and_no_later_result(_) {
        let (start, buckets) = (Worker::generator(), Buckets::new([16, 4, 8])?);
        let train = |prepared: bool| -> Outcome<_> {
            Worker::set_generator(start);
            let training = Training::new(Precision::Bf16, 8)?;
            let (mut step, before) = (training.step(true), (Worker::generator(), weights(&training.params)?));
            if prepared {
                buckets.lengths().iter().try_for_each(|&steps| step.prepare(batch(2, steps)?))?;
                assert!((Worker::generator(), weights(&training.params)?) == before);
                assert_eq!((step.recordings(), training.adamw.updates()?.item::<i64>()?), (3, 0));
            }
            for len in 1..=16 {
                let [tokens, lengths] = buckets.pad(&[vec![3; len], vec![5; len / 2]], 0i64)?;
                step.run([tokens, lengths, integers(&[2], 2)?])?;
            }
            assert_eq!(step.recordings(), 3);
            Ok((Worker::generator(), weights(&training.params)?))
        };
        assert!(train(true)? == train(false)?);
    }

    fn wrong_shapes_are_named(_) {
        let (lstm, zeros) = (Lstm::new(Params::new(Precision::F32), 3, 4, 2)?, |shape: &[usize]| Tensor::zeros(shape, DType::F32));
        assert_fails(lstm.forward(&zeros(&[5, 3])?), &["lstm: an input is [batch, steps, width], not [5, 3]", "recurrent.rs"]);
        assert_fails(lstm.forward(&zeros(&[5, 2, 7])?), &["[5, 2, 7]", "[16, 3]"]);
        let (x, state) = (zeros(&[5, 2, 3])?, LstmState { hidden: zeros(&[2, 5, 4])?, cell: zeros(&[5, 4])? });
        assert_fails(lstm.forward_with(&x, Some(&state), None), &["[2, 5, 4], not [5, 4]"]);
        assert_fails(lstm.forward_with(&x, None, Some(&integers(&[2], 2)?)), &["lengths of shape [2]"]);
        assert_fails(Lstm::new(Params::new(Precision::F32), 3, 4, 0), &["at least one layer"]);
        assert_fails(Lstm::new(Params::new(Precision::F32), 3, usize::MAX, 1), &["too large"]);
        let gru = Gru::bidirectional(Params::new(Precision::F32), 3, 4, 1)?;
        assert_fails(gru.forward_with(&x, Some(&zeros(&[1, 5, 4])?), None), &["gru: a state is [2 x layers, batch, hidden]: [2, 5, 4]"]);
        assert_fails(Buckets::new([]), &["buckets: there are no lengths"]);
        assert_fails(Buckets::new([2, 4])?.pad(&[[1u8; 5]], 0), &["5 steps fits none of [2, 4]"]);
    }
}

on_each_device! {
    alone
    fn two_hundred_lengths_keep_memory_flat(device) {
        const KEPT: usize = 32;
        let training = Training::new(Precision::best_for(device)?, if device.is_cuda() { 64 } else { 4 })?;
        let (mut step, mut seen) = (training.step(true).capacity(KEPT), Vec::new());
        // The longest first, so that the arena has its full size from the start; then the rest, shuffled.
        for turn in 0..200 {
            assert!(step.run(batch(8, 200 - turn * 77 % 200)?)?.item::<f32>()?.is_finite());
            Worker::synchronize()?;
            assert_eq!(step.recordings(), KEPT.min(turn + 1));
            seen.push(device.memory()?);
        }
        println!("{:?}\n{:?}\n{:?}", seen[0], seen[KEPT], seen[199]);
        // A recording holds a few bytes of constants, so the count is exact only once old ones are dropped.
        assert!(seen[KEPT].live <= seen[0].live + 1024, "{:?}", &seen[..KEPT]);
        assert!(seen[KEPT..].iter().all(|now| now.live == seen[KEPT].live), "{seen:?}");
        if device.is_cuda() {
            assert_eq!(seen[199].reserved, seen[KEPT].reserved);
            // This also sees what the driver holds for graphs, and what libraries hold.
            let lost = seen[2 * KEPT].free.unwrap().saturating_sub(seen[199].free.unwrap());
            assert!(lost <= 16 << 20, "the device lost {lost} bytes");
        }
    }
}
