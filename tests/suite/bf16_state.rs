//! Weights, sums and moments in bf16, with stochastic rounding.

use std::path::Path;

use hotloop::optim::{Optimizer, Rule, Slot};
use hotloop::parallel::rank;
use hotloop::{
    AdamW, DType, Device, Embedding, Execution, LayerNorm, Linear, Param, Params, Precision, Result, Run,
    Sgd, StatePrecision, Step, Switch, Tensor, Worker, bf16,
};
use tempfile::tempdir;

use crate::parallel::threads;
use crate::support::check::{assert_same_bits, with_all_passes, with_exact_passes};
use crate::support::{Outcome, assert_fails, fresh_cpu};

/// Ragged, and longer than a piece of any kernel.
const SHAPE: [usize; 2] = [101, 397];

fn narrow() -> Params {
    Params::new(Precision::Bf16).with_state(StatePrecision::Bf16)
}

fn filled(params: &Params, value: f64) -> Result<Param> {
    params.param("w", || Tensor::full(SHAPE, value, DType::F32))
}

/// The mean and the standard deviation.
fn moments(tensor: &Tensor) -> Result<[f64; 2]> {
    let values = Vec::from_iter(tensor.to_vec::<f32>()?.into_iter().map(f64::from));
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    Ok([mean, (values.iter().map(|own| (own - mean).powi(2)).sum::<f64>() / values.len() as f64).sqrt()])
}

/// The loss whose gradient is `slope` everywhere.
fn sloped(weight: &Param, slope: &Tensor) -> Result<Tensor> {
    weight.value()?.cast(DType::F32)?.mul(slope)?.sum()
}

struct Descent;

impl Rule for Descent {
    fn name(&self) -> &str {
        "descent"
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        slot.weights()?.sub(slot.gradient()?.mul(slot.lr())?)
    }
}

/// The weights after 64 steps of a sixteenth of their last place.
fn creep<R: Rule>(optimizer: impl FnOnce(&Params) -> Optimizer<R>) -> Result<Tensor> {
    let params = narrow();
    let (weight, optimizer) = (filled(&params, 1.0)?, optimizer(&params).lr(0.5f64.powi(11)));
    let mut step = Step::new(|[slope]| optimizer.update(sloped(&weight, slope)?.backward()?));
    (0..64).try_for_each(|_| step.run([Tensor::full([], -1.0, DType::F32)?]))?;
    weight.master()
}

/// The weights after one update from 0, with a part of slope 1 and then 128 of 1/1024.
fn small_parts(execution: Execution) -> Result<Tensor> {
    let (params, is_last) = (narrow(), Switch::new(false));
    let (weight, sgd) = (filled(&params, 0.0)?, Sgd::new(&params).lr(129.0));
    let mut step = Step::new(|[slope]| {
        let gradients = sloped(&weight, slope)?.backward()?.with_weight(1.0)?;
        if is_last.is_on() { sgd.update(gradients) } else { sgd.accumulate(gradients) }
    })
    .execution(execution);
    for part in 0..=128 {
        is_last.set(part == 128);
        step.run([Tensor::full([], if part == 0 { 1.0 } else { 1.0 / 1024.0 }, DType::F32)?])?;
    }
    weight.master()
}

struct Model {
    params: Params,
    layers: (Embedding, LayerNorm, Linear),
    adamw: AdamW,
}

impl Model {
    fn new(params: Params) -> Result<Model> {
        let (table, norm) =
            (Embedding::new(params.at("table"), 11, 8)?, LayerNorm::new(params.at("norm"), 8)?);
        let layers = (table, norm, Linear::new(params.at("head"), 8, 11)?);
        Ok(Model { adamw: AdamW::new(&params).lr(0.02).clip_norm(1.0), params, layers })
    }

    /// Part `index`, of which every third ends an update. The loss has two groups of terms.
    fn step<'a>(&'a self, execution: Execution) -> impl FnMut(u64) -> Result<Tensor> + 'a {
        let (is_last, (table, norm, head)) = (Switch::new(false), &self.layers);
        let updates = is_last.clone();
        let mut step = with_exact_passes(Step::new(move |[tokens, labels]| {
            let hidden = table.forward(tokens)?;
            let penalty = hidden.slice(0, ..2)?.square()?.mean()?.cast(DType::F32)?.mul(0.01)?;
            let loss = head.forward(&norm.forward(&hidden)?)?.cross_entropy(labels)?.add(penalty)?;
            if updates.is_on() {
                self.adamw.update(loss.backward()?)
            } else {
                self.adamw.accumulate(loss.backward()?)
            }?;
            Ok(loss)
        }))
        .execution(execution);
        move |index| {
            is_last.set(index.is_multiple_of(3));
            let tokens = Vec::from_iter((0..6).map(|at| (index as i64 * 5 + at * 3 + rank() as i64) % 11));
            let labels = Vec::from_iter(tokens.iter().map(|token| (token * 7 + 1) % 11));
            step.run([Tensor::from_slice(&tokens, [6])?, Tensor::from_slice(&labels, [6])?])
        }
    }

    fn weights(&self) -> Result<Vec<Tensor>> {
        self.params.all().iter().map(Param::master).collect()
    }
}

/// The weights of a run in `folder` that ends after `parts`.
fn run_in(folder: &Path, params: Params, parts: u64) -> Result<Vec<Tensor>> {
    let _worker = Worker::on(Worker::device()).seed(2).bind()?;
    let model = Model::new(params)?;
    let mut run = Run::of(&model.params, &model.adamw).steps(parts).out(folder).resume(true).start()?;
    let mut step = model.step(Execution::Replay);
    while run.next_step()? {
        step(run.step())?;
    }
    run.finish()?;
    model.weights()
}

on_each_device! {
    fn steps_below_the_last_place_add_up_with_any_rule(_) {
        // Each weight goes up by 2^-7 with a probability of 1/16, 64 times.
        let (mean, deviation) = (1.0 + 4.0 / 128.0, (64.0f64 * 15.0 / 256.0).sqrt() / 128.0);
        let adamw = |params: &Params| AdamW::new(params).weight_decay(0.0);
        for weights in [creep(Sgd::new)?, creep(adamw)?, creep(|params| Optimizer::with_rule(params, Descent))?] {
            let found = moments(&weights)?;
            assert!((found[0] - mean).abs() < 4e-4 && (found[1] / deviation - 1.0).abs() < 0.03, "{found:?}");
        }
    }

    fn a_second_moment_decays_though_each_step_is_below_its_last_place(_) {
        let params = narrow();
        let (weight, adamw) = (filled(&params, 1.0)?, AdamW::new(&params));
        let mut step = Step::new(|[slope]| adamw.update(sloped(&weight, slope)?.backward()?));
        (0..=100).try_for_each(|index| step.run([Tensor::full([], f64::from(index == 0), DType::F32)?]))?;
        for (name, expected) in [("exp_avg", 0.1 * 0.9f64.powi(100)), ("exp_avg_sq", 0.001 * 0.999f64.powi(100))] {
            let state = adamw.state(&weight, name)?;
            assert!(state.dtype() == DType::Bf16 && (moments(&state)?[0] / expected - 1.0).abs() < 1e-3, "{name}");
        }
    }

    fn small_parts_are_not_lost_and_every_device_rounds_them_alike(_) {
        let found = small_parts(Execution::Replay)?;
        assert!((moments(&found)?[0] + 1.125).abs() < 1e-3, "{:?}", moments(&found)?);
        let _worker = Worker::on(fresh_cpu()).bind()?;
        let expected = small_parts(Execution::Eager)?.to_vec::<f32>()?;
        // A GPU's update may fuse a multiply and an add, which moves a rare rounding.
        let differing = found.to_vec::<f32>()?.iter().zip(&expected).filter(|(own, other)| own != other).count();
        assert!(differing <= 8, "{differing}");
    }

    fn a_model_learns_as_with_f32_state_and_eager_code_has_the_same_bits(device) {
        let train = |params: Params, execution| -> Result<_> {
            let _worker = Worker::on(device).seed(2).bind()?;
            let model = Model::new(params)?;
            let losses = (1..=60).map(model.step(execution)).collect::<Result<Vec<_>>>()?;
            Ok((Tensor::stack(&losses[49..], 0)?.mean()?.item::<f32>()?, losses[0].item::<f32>()?, model.weights()?))
        };
        let (own, wide) = (train(narrow(), Execution::Replay)?, train(Params::new(Precision::Bf16), Execution::Replay)?);
        assert!(own.0 < own.1 / 3.0 && (own.0 / wide.0 - 1.0).abs() < 0.05, "{} and {} from {}", own.0, wide.0, own.1);
        assert_same_bits(&train(narrow(), Execution::Eager)?.2, &own.2, "eager");
    }

    fn a_bad_part_adds_nothing_and_a_skipped_update_drops_its_parts(_) {
        for execution in [Execution::Replay, Execution::Eager] {
            let (params, is_last) = (narrow(), Switch::new(false));
            let (table, sgd) = (Embedding::new(params.at("table"), 2, 4)?, Sgd::new(&params).lr(1.0));
            table.weight().assign(&Tensor::zeros([2, 4], DType::F32)?)?;
            let mut step = Step::new(|[token, slope]| {
                let gradients = table.forward(token)?.cast(DType::F32)?.mul(slope)?.sum()?.backward()?.with_weight(1.0)?;
                if is_last.is_on() { sgd.update(gradients) } else { sgd.accumulate(gradients) }
            })
            .execution(execution);
            let mut part = |token: i64, slope: f32, updates: bool| {
                is_last.set(updates);
                step.run([Tensor::from_slice(&[token], [1])?, Tensor::from_slice(&[slope], [])?]).and_then(|()| Worker::synchronize())
            };
            part(0, 64.0, false)?;
            assert_fails(part(0, f32::INFINITY, true), &["not finite"]);
            part(0, 2.0, false)?;
            assert!(part(5, 16.0, false).is_err() && part(0, f32::NAN, false).is_err());
            part(1, 6.0, true)?;
            assert_eq!(table.weight().master()?.to_vec::<f32>()?, [[-1.0; 4], [-3.0; 4]].concat());
        }
    }

    fn no_finite_weight_is_rounded_to_infinity(_) {
        let params = narrow();
        let (weight, sgd) = (filled(&params, bf16::MAX.into())?, Sgd::new(&params).lr(2f64.powi(119)));
        sgd.update(weight.value()?.mul(0.0)?.add(weight.value()?.sub(weight.value()?.detach())?)?.neg()?.sum()?.backward()?)?;
        assert_eq!(weight.master()?.max()?.item::<f32>()?, bf16::MAX.to_f32());
        sgd.set_lr(2f64.powi(121))?;
        let loss = weight.value()?.sub(weight.value()?.detach())?.neg()?.sum()?;
        assert_fails(sgd.update(loss.backward()?).and_then(|()| Worker::synchronize()), &["skipped"]);
    }

    fn a_resume_between_parts_keeps_every_bit_and_needs_the_same_state(_) {
        let (alone, folder) = (tempdir()?, tempdir()?);
        run_in(folder.path(), narrow(), 5)?;
        let wide = run_in(folder.path(), Params::new(Precision::Bf16), 9);
        assert_fails(wide, &["model.state was bf16, and is now not set"]);
        assert_same_bits(&run_in(folder.path(), narrow(), 9)?, &run_in(alone.path(), narrow(), 9)?, "resumed");
    }

    fn all_ranks_round_alike(device) {
        let each = threads(device, 2).run(|| {
            let model = Model::new(narrow())?;
            (1..=9).map(model.step(Execution::Replay)).collect::<Result<Vec<_>>>()?;
            model.weights()
        })?;
        assert_same_bits(&each[0], &each[1], "the ranks");
    }
}

on_each_device! {
    alone

    fn training_in_parts_takes_eight_bytes_a_parameter(device) {
        let (before, params, is_last) = (device.memory()?.live, narrow(), Switch::new(false));
        // cuBLASLt has workspaces.
        let (depth, width) = if device.is_cuda() { (96, 2048) } else { (32, 1024) };
        let table = Embedding::new(params.at("table"), 16, width)?;
        let layers = (0..depth).map(|index| Linear::without_bias(params.at(index), width, width)).collect::<Result<Vec<_>>>()?;
        let adamw = AdamW::new(&params).clip_norm(1.0);
        let step = Step::new(|[tokens]| {
            let logits = layers.iter().try_fold(table.forward(tokens)?, |x, layer| layer.forward(&x))?;
            let gradients = logits.cross_entropy(tokens)?.backward()?;
            if is_last.is_on() { adamw.update(gradients) } else { adamw.accumulate(gradients) }
        });
        let mut step = with_all_passes(step).pass(hotloop::Pass::Tuning, false);
        for last in [false, true] {
            is_last.set(last);
            step.run([Tensor::zeros([2, 4], DType::I64)?.t()?])?;
        }
        let each = (device.memory()?.live - before) as f64 / (depth * width * width) as f64;
        assert!((8.0..8.7).contains(&each), "{each} bytes a parameter");
    }
}

/// `HOTLOOP_NEW_SAMPLE` names a folder in which to make a sample of the present format.
#[test]
fn the_stored_sample_of_format_3_resumes() -> Outcome {
    let (_worker, alone, folder) = (Worker::on(Device::CPU).bind()?, tempdir()?, tempdir()?);
    if let Some(folder) = std::env::var_os("HOTLOOP_NEW_SAMPLE") {
        run_in(folder.as_ref(), narrow(), 5)?;
    }
    std::fs::create_dir(folder.path().join("checkpoints"))?;
    let sample = include_bytes!("../fixtures/run-3/bf16-state.safetensors");
    std::fs::write(folder.path().join("checkpoints/step-000000005.safetensors"), sample)?;
    // Another processor made the sample, so a rounding may differ.
    for (found, expected) in
        run_in(folder.path(), narrow(), 9)?.iter().zip(run_in(alone.path(), narrow(), 9)?)
    {
        assert!(found.sub(&expected)?.abs()?.mean()?.item::<f32>()? < 2e-3);
    }
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() -> Outcome {
    let (_worker, params) = (Worker::on(fresh_cpu()).bind()?, narrow());
    let (weight, adamw) = (filled(&params, 1.0)?, AdamW::new(&params));
    let mut step = Step::new(|[slope]| {
        adamw.accumulate(sloped(&weight, slope)?.backward()?)?;
        adamw.update(sloped(&weight, slope)?.backward()?)
    });
    Ok(step.compile_for([Tensor::ones([], DType::F32)?], 90)?)
}
