//! An update that would not be finite, or that has met bad data, changes nothing.

use hotloop::optim::{AdamWRule, Group, Optimizer, Rule, Schedule, SgdRule, Slot};
use hotloop::parallel::{self, rank};
use hotloop::{
    AdamW, BatchNorm2d, DType, Execution, Gradients, Linear, Param, Params, Precision, Result, Sgd, State,
    Step, Tensor, Worker,
};

use crate::optim::Unfused;
use crate::parallel::threads;
use crate::support::check::{assert_close, assert_values};
use crate::support::reference::Array;
use crate::support::{assert_fails, delay};

const EXECUTIONS: [Execution; 2] = [Execution::Eager, Execution::Replay];

fn vector(values: &[f32]) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()])
}

/// Two parameters whose loss is 0, and whose gradients are 1 for the first, and given for the second.
struct Model {
    params: Params,
    first: Param,
    second: Param,
}

impl Model {
    fn new(precision: Precision, weights: &[f32]) -> Result<Model> {
        let params = Params::new(precision);
        let (first, second) =
            (params.param("first", || vector(&[0.0; 5000]))?, params.param("second", || vector(weights))?);
        Ok(Model { params, first, second })
    }

    fn step<'a>(
        &'a self,
        optimizer: &'a Optimizer<impl Rule>,
        execution: Execution,
    ) -> impl FnMut(&[f32]) -> Result<()> {
        let step = Step::new(|[gradient]| {
            let (first, second, gradient) = (self.first.master()?, self.second.master()?, gradient.clone());
            let loss =
                Tensor::zeros([], DType::F32)?.with_gradient(&[&first, &second], move |back, index| {
                    if index == 0 { back.inputs[0].full_like(1) } else { Ok(gradient.clone()) }
                });
            optimizer.update(loss.backward()?)
        });
        let mut step = step.execution(execution);
        move |gradient| step.run([vector(gradient)?]).and_then(|()| Worker::synchronize())
    }

    /// Every bit that an update may change.
    fn bits(&self, optimizer: &Optimizer<impl Rule>) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![optimizer.updates()?];
        for param in self.params.all() {
            all.extend([param.master()?, param.value()?]);
            all.extend(
                ["exp_avg", "exp_avg_sq", "momentum_buffer"]
                    .iter()
                    .flat_map(|name| optimizer.state(&param, name)),
            );
        }
        all.iter().map(Tensor::to_bytes).collect()
    }
}

fn sgd_rule(momentum: f64) -> SgdRule {
    let mut rule = SgdRule::default();
    rule.momentum = momentum;
    rule
}

/// Gives the second parameter each rule in turn, fused and as a user's own.
fn with_each_rule(mut body: impl FnMut(&dyn Fn() -> Group, Execution) -> Result<()>) -> Result<()> {
    let second = || Group::new(|param| param.name() == "second");
    let groups: [&dyn Fn() -> Group; 5] = [
        &|| second().rule(AdamWRule::default()),
        &|| second().rule(sgd_rule(0.0)),
        &|| second().rule(sgd_rule(0.9)),
        &|| second().rule(Unfused(AdamWRule::default())),
        &|| second().rule(Unfused(sgd_rule(0.9))),
    ];
    groups.iter().try_for_each(|group| EXECUTIONS.iter().try_for_each(|&execution| body(group, execution)))
}

/// Divides by the gradient.
struct Inverse;

impl Rule for Inverse {
    fn name(&self) -> &str {
        "inverse"
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        let unset = slot.state_or("unset", || Tensor::full([], f64::INFINITY, DType::F32))?;
        slot.set_state("unset", &unset)?;
        slot.set_state("exp_avg", &slot.gradient()?.recip()?)?;
        slot.weights()?.sub(slot.state("exp_avg")?.clamp(-1.0, 1.0)?)
    }
}

/// A classifier with batch norm, whose step also counts its runs in states of three sizes.
struct Classifier {
    params: Params,
    norm: BatchNorm2d,
    head: Linear,
    adamw: AdamW,
    counters: [State; 3],
}

impl Classifier {
    fn new() -> Result<Classifier> {
        let params = Params::new(Precision::F32);
        let (norm, head) = (BatchNorm2d::new(params.at("norm"), 2)?, Linear::new(params.at("head"), 8, 3)?);
        let counters =
            [State::zeros([], DType::I64)?, State::zeros([7], DType::U8)?, State::zeros([9001], DType::F32)?];
        Ok(Classifier { adamw: AdamW::new(&params), params, norm, head, counters })
    }

    /// The root's slope is infinite at a `margin` of 0, where the loss is finite.
    fn gradients(&self, [images, labels, margin]: [&Tensor; 3]) -> Result<Gradients> {
        let logits = self.head.forward(&self.norm.forward(images)?.flatten(1)?)?;
        let root = logits.mul(0.0)?.sum()?.add(margin)?.sqrt()?;
        logits.cross_entropy(labels)?.add(root)?.backward()
    }

    fn train(&self, batch: [&Tensor; 3]) -> Result<()> {
        self.adamw.update(self.gradients(batch)?)
    }

    fn count(&self) -> Result<()> {
        self.counters.iter().try_for_each(|counter| counter.assign(&counter.get()?.add(1)?))
    }

    fn bits(&self) -> Result<Vec<Vec<u8>>> {
        let states = self.params.buffers().into_iter().map(|(_, state)| state).chain(self.counters.clone());
        let weights = self.params.all().into_iter().map(|param| param.master());
        states.map(|state| state.get()).chain(weights).map(|tensor| tensor?.to_bytes()).collect()
    }
}

type Batch = [Tensor; 3];

/// A good batch; and bad ones, each with one huge pixel, and with what its error says.
fn batches() -> Result<(Batch, [(Batch, &'static str); 2])> {
    let batch = |pixel: f32, label: i64, margin: f32| -> Result<[Tensor; 3]> {
        let pixels = Vec::from_iter((0..16).map(|index| if index == 3 { pixel } else { index as f32 / 8.0 }));
        Ok([
            vector(&pixels)?.reshape([2, 2, 2, 2])?,
            Tensor::from_slice(&[0, label], [2])?,
            vector(&[margin])?,
        ])
    };
    Ok((
        batch(0.5, 1, 1.0)?,
        [(batch(1e6, 9, 1.0)?, "label 9"), (batch(1e6, 1, 0.0)?, "gradient of \"norm.weight\"")],
    ))
}

on_each_device! {
    fn the_root_of_zero_leaves_the_weights_and_names_them(_) {
        let params = Params::new(Precision::F32);
        let (w, adamw) = (params.param("w", || vector(&[0.0, 0.0]))?, AdamW::new(&params));
        let mut step = Step::new(|[]| {
            let loss = w.value()?.square()?.sum()?.sqrt()?;
            adamw.update(loss.backward()?).map(|()| loss)
        });
        let loss = step.run([] as [Tensor; 0])?.item::<f32>();
        assert_fails(loss, &["the gradient of \"w\" is not finite at step 1, so the update was skipped", file!()]);
        assert_values(&w.master()?, &[0.0, 0.0]);
    }

    fn a_gradient_that_is_not_finite_skips_all_groups_with_any_rule(_) {
        with_each_rule(|group, execution| {
            for (clip, bad) in [(None, f32::NAN), (None, f32::NEG_INFINITY), (Some(1.0), f32::NAN), (Some(1.0), f32::INFINITY)] {
                let (model, mut gradient) = (Model::new(Precision::Bf16, &[1.0; 4099])?, [1.0; 4099]);
                let adamw = clip.into_iter().fold(AdamW::new(&model.params).group(group()), AdamW::clip_norm);
                let mut step = model.step(&adamw, execution);
                for (count, place) in [(2, 4098), (3, 1023)] {
                    step(&gradient)?;
                    let before = model.bits(&adamw)?;
                    gradient[place] = bad;
                    assert_fails(step(&gradient), &[&format!("gradient of \"second\" is not finite at step {count}")]);
                    assert!(model.bits(&adamw)? == before);
                    gradient[place] = 1.0;
                }
            }
            Ok(())
        })?;
    }

    fn a_gradient_whose_square_overflows_still_gives_the_right_weights(_) {
        for execution in EXECUTIONS {
            let (fused, own) = (Model::new(Precision::F32, &[0.0])?, Model::new(Precision::F32, &[0.0])?);
            let adamw = AdamW::new(&fused.params).lr(0.1).weight_decay(0.0);
            let unfused = Optimizer::with_rule(&own.params, Unfused(AdamWRule::default())).lr(0.1);
            [1e20, 1.0].iter().try_for_each(|&x| fused.step(&adamw, execution)(&[x]).and(own.step(&unfused, execution)(&[x])))?;
            for model in [&fused, &own] {
                assert_close(&Array::of(&model.second.master()?)?.values, &[-0.167006], 1e-5, "weight");
            }
            assert_fails(fused.step(&adamw, execution)(&[1e21]), &["state of \"second\" would not be finite after step 3"]);

            for (clip, size, expected) in [(Some(1.0), 1e19, [-0.6, -0.8]), (Some(1.0), 8e37, [-0.6, -0.8]), (None, 1e19, [-3e19, -4e19])] {
                let model = Model::new(Precision::F32, &[0.0; 2])?;
                let sgd = clip.into_iter().fold(Sgd::new(&model.params).lr(1.0), Sgd::clip_norm);
                model.step(&sgd, execution)(&[3.0 * size, 4.0 * size])?;
                assert_values(&model.second.master()?, &expected);
            }
        }
    }

    fn an_update_that_would_overflow_is_skipped_whole_however_it_comes_about(_) {
        type Case = (fn(Sgd) -> Sgd, Precision, f32, &'static [f32]);
        fn adam(epsilon: f64) -> Group {
            let mut rule = AdamWRule::default();
            rule.epsilon = epsilon;
            Group::new(|param| param.name() == "second").rule(rule)
        }
        // The weight is assigned after the first gradient, and only the last gradient's update overflows.
        let cases: [Case; 9] = [
            (|sgd| sgd.lr(1.0), Precision::F32, 3e38, &[0.0, -1e38]),
            (|sgd| sgd.lr(1.0), Precision::Bf16, 3.38e38, &[0.0, -2e36]),
            (|sgd| sgd.lr(1e30), Precision::F32, 0.0, &[0.0, 1.0, 1e9]),
            (|sgd| sgd.lr(1.0).momentum(0.9), Precision::F32, 0.0, &[0.0, 1e38, 0.0, 0.0, 0.0]),
            (|sgd| sgd.lr(1e-30).momentum(1e19).clip_norm(1.0), Precision::F32, 0.0, &[0.0, 1e6, 0.0, 0.0]),
            (|sgd| sgd.lr(1.0).weight_decay(11.0).clip_norm(1.0), Precision::F32, 1e36, &[0.0; 4]),
            (|sgd| sgd.lr(1e4).weight_decay(0.01).group(adam(1e-8)), Precision::F32, 1e35, &[0.0; 3]),
            (|sgd| sgd.schedule(Schedule::custom("pole", |done| done.sub(2.0)?.square()?.recip())), Precision::F32, 0.0, &[1.0; 3]),
            (|sgd| sgd.group(Group::new(|_| true).rule(Inverse)), Precision::F32, 0.0, &[1.0, 1.0, 0.0]),
        ];
        for ((index, (settings, precision, weight, gradients)), execution) in cases.iter().enumerate().flat_map(|case| EXECUTIONS.map(|own| (case, own))) {
            let model = Model::new(*precision, &[0.0])?;
            let sgd = settings(Sgd::new(&model.params));
            let (mut step, [first, between @ .., last]) = (model.step(&sgd, execution), gradients) else { unreachable!() };
            step(&[*first])?;
            model.second.assign(&vector(&[*weight])?)?;
            between.iter().try_for_each(|&gradient| step(&[gradient])).unwrap_or_else(|error| panic!("case {index}: {error}"));
            let before = model.bits(&sgd)?;
            assert_fails(step(&[*last]), &[&format!("would not be finite after step {}", gradients.len())]);
            assert!(model.bits(&sgd)? == before, "case {index}");
        }
        let model = Model::new(Precision::F32, &[1.0])?;
        let sgd = Sgd::new(&model.params).group(adam(0.0));
        assert_fails(model.step(&sgd, Execution::Replay)(&[0.0]), &["state of \"second\" would not be finite"]);
    }

    fn the_first_of_hundreds_of_parameters_that_is_bad_is_named(_) {
        for clip in [None, Some(1.0)] {
            let params = Params::new(Precision::F32);
            let each = (0..300).map(|index| params.param(&format!("{{0}} {index}"), || vector(&[1.0])));
            let (each, sgd) = (each.collect::<Result<Vec<_>>>()?, clip.into_iter().fold(Sgd::new(&params), Sgd::clip_norm));
            let loss = |low: f64| {
                let all = Tensor::concat(&each.iter().map(Param::value).collect::<Result<Vec<_>>>()?, 0)?;
                all.mul(Tensor::arange(300, DType::F32)?.lt(270)?.select(1.0, low)?)?.sqrt()?.sum()
            };
            sgd.update(loss(1.0)?.backward()?)?;
            assert_fails(sgd.update(loss(0.0)?.backward()?), &["gradient of \"{0} 270\" is not finite at step 2"]);
        }
    }

    fn a_refused_step_leaves_running_statistics_and_other_states(_) {
        for (execution, sync) in [(Execution::Replay, true), (Execution::Stepwise, true), (Execution::Eager, true), (Execution::Eager, false)] {
            Worker::set_sync_flag(sync);
            let (model, (good, bad)) = (Classifier::new()?, batches()?);
            let mut step = Step::new(|batch| model.count().and_then(|()| model.train(batch))).execution(execution);
            for (runs, (batch, reason)) in (1..).zip(&bad) {
                let first = model.bits()?;
                step.run(good.each_ref())?;
                let before = model.bits()?;
                assert!(before.iter().zip(first).all(|(now, then)| *now != then));
                assert_fails(step.run(batch.each_ref()).and_then(|()| Worker::synchronize()), &[reason]);
                assert!(model.bits()? == before, "{execution:?}, {reason}");
                assert_values(&model.counters[2].get()?, &[runs.into(); 9001]);
            }
        }
    }

    fn eager_code_with_no_step_keeps_its_running_statistics_too(_) {
        for sync in [true, false] {
            Worker::set_sync_flag(sync);
            let (model, (good, bad)) = (Classifier::new()?, batches()?);
            for (batch, reason) in &bad {
                let _held = model.norm.forward(&good[0])?;
                model.train(good.each_ref())?;
                // A pass with no update, as when statistics are estimated anew.
                model.norm.forward(&good[0])?;
                let before = model.bits()?;
                assert_fails(model.train(batch.each_ref()).and_then(|()| Worker::synchronize()), &[reason]);
                assert!(model.bits()? == before, "sync {sync}, {reason}");
            }
        }
    }

    fn an_error_that_is_returned_early_still_skips_the_steps_that_are_queued(_) {
        Worker::set_sync_flag(false);
        let (model, (good, bad)) = (Classifier::new()?, batches()?);
        let mut step = Step::new(|batch| model.train(batch));
        step.run(good.each_ref())?;
        let (before, stream) = (model.bits()?, Worker::stream()?);
        step.run(bad[0].0.each_ref())?;
        let mark = stream.mark()?;
        delay(&stream, 50)?;
        step.run(good.each_ref())?;
        assert_fails(mark.synchronize(), &["label 9"]);
        assert!(model.bits()? == before);
        step.run(good.each_ref())?;
        assert!(model.bits()? != before);
    }

    fn a_refusal_on_one_rank_leaves_the_states_of_all(device) {
        threads(device, 2).run(|| {
            let (model, (good, bad)) = (Classifier::new()?, batches()?);
            let mut step = Step::new(|batch| model.count().and_then(|()| model.train(batch)));
            for (batch, reason) in [(&bad[0].0, "skipped the update"), (&bad[1].0, bad[1].1)] {
                step.run(good.each_ref())?;
                let before = model.bits()?;
                let result = step.run(if rank() == 1 { batch } else { &good }.each_ref()).and_then(|()| Worker::synchronize());
                assert_fails(result, &[if rank() == 1 && reason.starts_with("skipped") { "label 9" } else { reason }]);
                assert!(model.bits()? == before);
            }
            parallel::check_equal(&model.params)
        })?;
    }

    fn a_part_whose_loss_is_not_finite_is_refused_at_once(_) {
        for (execution, sync) in [(Execution::Replay, true), (Execution::Eager, true), (Execution::Eager, false)] {
            Worker::set_sync_flag(sync);
            let (model, (good, [_, ([images, labels, _], _)])) = (Classifier::new()?, batches()?);
            let mut step = Step::new(|batch| model.adamw.accumulate(model.gradients(batch)?)).execution(execution);
            let before = model.bits()?;
            let result = step.run([&images, &labels, &vector(&[-1.0])?]).and_then(|()| Worker::synchronize());
            assert_fails(result, &["the loss is not finite at step 1"]);
            assert!(model.bits()? == before);
            model.train(good.each_ref())?;
            assert_eq!(model.adamw.updates()?.item::<i64>()?, 1);
        }
    }

    fn a_refused_update_drops_the_parts_that_waited(_) {
        for execution in EXECUTIONS {
            let params = Params::new(Precision::F32);
            let (w, sgd) = (params.param("w", || vector(&[1.0]))?, Sgd::new(&params).lr(1.0));
            let gradients = |x: &Tensor| w.value()?.mul(x)?.sqrt()?.mean()?.backward();
            let mut first = Step::new(|[x]| sgd.accumulate(gradients(x)?)).execution(execution);
            let mut last = Step::new(|[x]| sgd.update(gradients(x)?)).execution(execution);
            let mut run = |x: f32| first.run([vector(&[x])?]).and_then(|()| last.run([vector(&[4.0])?])).and_then(|()| Worker::synchronize());
            assert_fails(run(0.0), &["gradient of \"w\" is not finite at step 1"]);
            run(16.0)?;
            assert_values(&w.master()?, &[-0.5]);
        }
    }
}
