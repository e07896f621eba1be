//! Parameters and optimizers.

use std::f64::consts::PI;

use hotloop::models::Mlp;
use hotloop::optim::{AdamWRule, Group, Optimizer, Rule, Schedule, SgdRule, Slot};
use hotloop::{
    AdamW, CrossEntropy, DType, Execution, Linear, Param, Params, Precision, Result, Sgd, Step, Switch,
    Tensor,
};

use crate::support::check::{ARCHITECTURES, assert_close, assert_values};
use crate::support::fixture::Fixture;
use crate::support::reference::{Array, Numbers};
use crate::support::{assert_fails, on_cpu};

const EXECUTIONS: [Execution; 2] = [Execution::Eager, Execution::Replay];

fn scalar(value: f64) -> Result<Tensor> {
    Tensor::full([], value, DType::F32)
}

/// A set with one scalar weight of 1 for each name.
fn ones<const N: usize>(names: [&str; N]) -> Result<(Params, [Param; N])> {
    let params = Params::new(Precision::F32);
    names.iter().try_for_each(|name| params.param(name, || scalar(1.0)).map(drop))?;
    Ok((params.clone(), params.all().try_into().unwrap()))
}

fn values(params: &Params) -> Result<Vec<f64>> {
    Ok(params
        .all()
        .iter()
        .map(|param| Ok(Array::of(&param.master()?)?.values))
        .collect::<Result<Vec<_>>>()?
        .concat())
}

/// A built-in rule, run as a user's own would be: by its meaning in tensor operations.
pub struct Unfused<R>(pub R);

impl<R: Rule> Rule for Unfused<R> {
    fn name(&self) -> &str {
        "unfused"
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        self.0.step(slot)
    }
}

/// Trains parameters of many sizes toward fixed targets, with clipping and decay, and compares with
/// `reference`, which moves one weight given its gradient, its two moments and the step.
fn agrees_with_f64(
    make: impl Fn() -> Group,
    reference: impl Fn(&mut f64, f64, &mut [f64; 2], i32),
) -> Result<()> {
    let shapes: [&[usize]; 5] = [&[], &[0], &[7], &[3, 2050], &[64, 64]];
    for (precision, execution) in
        [Precision::F32, Precision::Bf16].into_iter().flat_map(|p| EXECUTIONS.map(|e| (p, e)))
    {
        let (params, mut numbers, mut targets) = (Params::new(precision), Numbers(1), Vec::new());
        for (index, shape) in shapes.iter().enumerate() {
            params.param(&index.to_string(), || numbers.array(shape).tensor(DType::F32))?;
            targets.push(numbers.array(shape));
        }
        let mut expected = values(&params)?;
        let optimizer = Sgd::new(&params).clip_norm(50.0).group(make().lr(0.05).weight_decay(0.1));
        let mut step = Step::new(|[zero]| {
            let term = |(param, target): (&Param, &Array)| {
                param.master()?.sub(target.tensor(DType::F32)?)?.square()?.sum()
            };
            optimizer.update(
                params
                    .all()
                    .iter()
                    .zip(&targets)
                    .try_fold(zero.clone(), |sum, pair| sum.add(term(pair)?))?
                    .backward()?,
            )
        })
        .execution(execution);

        let mut moments = vec![[0.0; 2]; expected.len()];
        for count in 1..=4 {
            step.run([scalar(0.0)?])?;
            let targets = targets.iter().flat_map(|target| &target.values);
            let gradients: Vec<f64> =
                expected.iter().zip(targets).map(|(weight, target)| 2.0 * (weight - target)).collect();
            let scale = 50.0 / gradients.iter().map(|gradient| gradient * gradient).sum::<f64>().sqrt();
            assert!(scale < 1.0);
            for ((weight, gradient), moments) in expected.iter_mut().zip(gradients).zip(&mut moments) {
                reference(weight, gradient * scale, moments, count);
            }
        }
        assert_close(&values(&params)?, &expected, 1e-4, &format!("{precision}, {execution:?}"));
        for param in params.all() {
            assert_eq!(param.value()?.to_bytes()?, param.master()?.cast(precision.dtype())?.to_bytes()?);
        }
    }
    Ok(())
}

on_each_device! {
    fn adamw_agrees_with_f64_fused_and_as_a_users_rule(_) {
        let reference = |weight: &mut f64, gradient: f64, [mean, square]: &mut [f64; 2], count| {
            (*mean, *square) = (0.9 * *mean + 0.1 * gradient, 0.999 * *square + 0.001 * gradient * gradient);
            let direction = *mean / (1.0 - 0.9f64.powi(count)) / ((*square / (1.0 - 0.999f64.powi(count))).sqrt() + 1e-8);
            *weight -= 0.05 * (0.1 * *weight + direction);
        };
        agrees_with_f64(|| Group::new(|_| true).rule(AdamWRule::default()), reference)?;
        agrees_with_f64(|| Group::new(|_| true).rule(Unfused(AdamWRule::default())), reference)?;
    }

    fn sgd_agrees_with_f64_fused_and_as_a_users_rule(_) {
        for (momentum, nesterov) in [(0.0, false), (0.9, false), (0.9, true)] {
            let mut rule = SgdRule::default();
            (rule.momentum, rule.nesterov) = (momentum, nesterov);
            let reference = |weight: &mut f64, gradient: f64, [velocity, _]: &mut [f64; 2], _| {
                let gradient = gradient + 0.1 * *weight;
                *velocity = momentum * *velocity + gradient;
                *weight -= 0.05 * if nesterov { gradient + momentum * *velocity } else { *velocity };
            };
            agrees_with_f64(|| Group::new(|_| true).rule(rule), reference)?;
            agrees_with_f64(|| Group::new(|_| true).rule(Unfused(rule)), reference)?;
        }
    }

    fn a_perceptron_trains_as_in_pytorch(_) {
        let (fixture, params) = (Fixture::parse(include_str!("../fixtures/mlp.json")), Params::new(Precision::F32));
        let mlp = Mlp::new(params.clone(), &[6, 9, 4])?;
        fixture.load(&params, "")?;
        let batch = [&fixture.tensor("inputs", DType::F32)?, &fixture.tensor("labels", DType::I64)?];
        let loss = |[x, labels]: [&Tensor; 2]| CrossEntropy::new().ignore(0).smoothing(0.1).mean(&mlp.forward(x)?, labels);
        let gradients = loss(batch)?.backward()?;
        for param in params.all() {
            let error = fixture.relative_error(&format!("gradient.{}", param.name()), param.gradient(&gradients).unwrap())?;
            assert!(error < 1e-5, "{param:?}: {error}");
        }
        let adamw = AdamW::new(&params).lr(0.05).clip_norm(0.3);
        let mut step = Step::new(|batch| loss(batch).and_then(|loss| adamw.update(loss.backward()?).map(|()| loss)));
        let losses = (0..5).map(|_| step.run(batch)).collect::<Result<Vec<_>>>()?;
        assert!(fixture.relative_error("losses", &Tensor::stack(&losses, 0)?)? < 1e-5);
    }

    fn adamw_decays_before_it_steps(_) {
        let (params, [w]) = ones(["w"])?;
        AdamW::new(&params).lr(0.1).weight_decay(0.5).update(w.value()?.mul(1.0)?.backward()?)?;
        assert_values(&w.master()?, &[0.85]);
    }

    fn a_replay_sees_the_step_count_and_the_learning_rate(_) {
        for execution in EXECUTIONS {
            let (params, [w]) = ones(["w"])?;
            let adamw = AdamW::new(&params).weight_decay(0.0);
            let mut step = Step::new(|[x]| adamw.update(w.value()?.mul(x)?.backward()?)).execution(execution);
            step.prepare([scalar(1.0)?])?;
            for (lr, expected) in [(0.1, 0.9), (0.1, 0.8), (0.01, 0.79)] {
                adamw.set_lr(lr)?;
                step.run([scalar(1.0)?])?;
                assert_values(&w.master()?, &[expected]);
            }
            assert_eq!(adamw.updates()?.item::<i64>()?, 3);
        }
    }

    fn schedules_follow_their_formulas(_) {
        let wave = |progress: f64| 0.1 + 0.45 * (1.0 + (PI * progress).cos());
        for (schedule, expected) in [
            (Schedule::cosine(5).warmup(2).floor(0.1), [0.5, 1.0, 1.0, wave(1.0 / 3.0), wave(2.0 / 3.0), 0.1, 0.1]),
            (Schedule::linear(4), [1.0, 0.75, 0.5, 0.25, 0.0, 0.0, 0.0]),
            (Schedule::stairs(3, 0.5), [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25]),
            (Schedule::constant().warmup(4), [0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0]),
            (Schedule::custom("doubled", |done| done.mul(2.0)), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0]),
        ] {
            let (params, [w]) = ones(["w"])?;
            let sgd = Sgd::new(&params).lr(1.0).schedule(schedule);
            let mut step = Step::new(|[zero]| {
                w.assign(zero)?;
                sgd.update(w.value()?.neg()?.backward()?)?;
                w.master()
            });
            let factors = (0..7).map(|_| step.run([scalar(0.0)?])).collect::<Result<Vec<_>>>()?;
            assert_values(&Tensor::stack(&factors, 0)?, &expected);
        }
    }

    fn a_tied_weight_is_stepped_and_clipped_once(_) {
        for (clip, expected) in [(100.0, 0.5), (2.5, 0.75)] {
            let params = Params::new(Precision::F32);
            let first = Linear::without_bias(params.at("first"), 1, 1)?;
            let second = Linear::tied(params.at("second"), first.weight())?;
            first.weight().assign(&Tensor::ones([1, 1], DType::F32)?)?;
            let input = |value| Tensor::full([1], value, DType::F32);
            let gradients = first.forward(&input(2)?)?.add(second.forward(&input(3)?)?)?.backward()?;
            assert_values(first.weight().gradient(&gradients).unwrap(), &[5.0]);
            Sgd::new(&params).lr(0.1).clip_norm(clip).update(gradients)?;
            assert_values(&second.weight().master()?, &[expected]);
            assert_eq!((params.all().len(), params.named().len()), (1, 2));
        }
    }

    fn frozen_and_unused_parameters_do_not_even_decay(_) {
        let (params, [a, b, _unused]) = ones(["a", "b", "unused"])?;
        let sgd = Sgd::new(&params).lr(0.1).weight_decay(0.1).group(Group::new(|param| param.name() == "b").lr(0.2).weight_decay(0.0));
        let mut step = Step::new(|[x]| sgd.update(a.value()?.add(b.value()?)?.mul(x)?.backward()?));
        for (frozen, expected) in [(false, [0.89, 0.8, 1.0]), (true, [0.89, 0.6, 1.0]), (false, [0.7811, 0.4, 1.0])] {
            a.set_frozen(frozen);
            step.run([scalar(1.0)?])?;
            assert_close(&values(&params)?, &expected, 1e-6, "weights");
        }
    }

    fn accumulation_weighs_each_part_by_its_count(_) {
        for execution in EXECUTIONS {
            let ((params, [w]), is_last) = (ones(["w"])?, Switch::new(true));
            let sgd = Sgd::new(&params).lr(1.0);
            let mut step = Step::new(|[x]| {
                let gradients = w.value()?.mul(x)?.mean()?.backward()?;
                if is_last.is_on() { sgd.update(gradients) } else { sgd.accumulate(gradients) }
            })
            .execution(execution);
            let parts: [(&[f32], bool, f64); 5] =
                [(&[1.0], true, 0.0), (&[1.0; 3], false, 0.0), (&[5.0], true, -2.0), (&[3.0; 3], false, -2.0), (&[7.0], true, -6.0)];
            for (x, last, expected) in parts {
                is_last.set(last);
                step.run([Tensor::from_slice(x, [x.len()])?])?;
                assert_values(&w.master()?, &[expected]);
            }
        }
    }

    fn a_bad_label_in_a_replay_is_named_and_leaves_the_weights(_) {
        let params = Params::new(Precision::Bf16);
        let mlp = Mlp::new(params.clone(), &[4, 8, 3])?;
        let adamw = AdamW::new(&params).group(Group::new(|param| param.shape().len() == 1).rule(Unfused(AdamWRule::default())));
        let mut step = Step::new(|[x, labels]| {
            let loss = mlp.forward(x)?.cross_entropy(labels)?;
            adamw.update(loss.backward()?)?;
            Ok(loss)
        });
        let (x, good) = (Tensor::normal([3, 4], 0.0, 1.0)?, Tensor::from_slice(&[0i64, 1, 2], [3])?);
        let bad = Tensor::from_slice(&[0i64, 1, 7], [3])?;
        step.run([&x, &good])?;
        let before = values(&params)?;

        step.run([&x, &bad])?;
        assert_fails(step.run([&x, &good])?.item::<f32>(), &["cross_entropy: label 7 in row 2 is outside 0..3", file!()]);
        assert_eq!(values(&params)?, before);
        assert_fails(step.run([&x.div(0.0)?, &good])?.item::<f32>(), &["the loss is not finite at step 2"]);
        assert_eq!((values(&params)?, adamw.updates()?.item::<i64>()?), (before.clone(), 1));

        assert!(step.run([&x, &good])?.item::<f32>()?.is_finite());
        assert_ne!(values(&params)?, before);
    }

    fn hundreds_of_parameters_are_all_updated(_) {
        let params = Params::new(Precision::F32);
        (0..300).try_for_each(|index| params.param(&index.to_string(), || scalar(index.into())).map(drop))?;
        let sgd = Sgd::new(&params).lr(1.0).clip_norm(1.0);
        let weights = params.all().iter().map(Param::value).collect::<Result<Vec<_>>>()?;
        sgd.update(Tensor::stack(&weights, 0)?.sum()?.backward()?)?;
        assert_close(&values(&params)?, &Vec::from_iter((0..300).map(|index| f64::from(index) - 300f64.sqrt().recip())), 1e-6, "weights");
    }

    fn bad_settings_are_refused(_) {
        let (params, [w]) = ones(["w"])?;
        let gradients = w.value()?.square()?.backward()?;
        assert_fails(AdamW::new(&params).lr(f64::NAN).update(gradients.clone()), &["adamw: the learning rate is NaN", file!()]);
        assert_fails(AdamW::new(&params).betas(1.0, 0.9).update(gradients.clone()), &["the betas are [1.0, 0.9]"]);
        assert_fails(Sgd::new(&ones(["other"])?.0).update(gradients.clone()), &["depends on none"]);
        assert_fails(params.param("w", || scalar(0.0)), &["the name \"w\" is taken"]);
        let sgd = Sgd::new(&params);
        sgd.update(gradients.clone())?;
        params.param("late", || scalar(0.0))?;
        assert_fails(sgd.update(gradients), &["late [] was added after"]);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn update_kernels_compile_with_nvrtc() {
    on_cpu(|_| {
        for precision in [Precision::F32, Precision::Bf16] {
            let params = Params::new(precision);
            let mlp = Mlp::new(params.clone(), &[4, 8, 3])?;
            let adamw = Optimizer::with_rule(&params, AdamWRule::default())
                .clip_norm(1.0)
                .schedule(Schedule::cosine(9));
            let (plain, momentum) = (Sgd::new(&params), Sgd::new(&params).momentum(0.9));
            let mut step = Step::new(|[x]| {
                let gradients = mlp.forward(x)?.mean()?.backward()?;
                plain
                    .update(gradients.clone())
                    .and(momentum.update(gradients.clone()))
                    .and(adamw.update(gradients))
            });
            ARCHITECTURES.iter().try_for_each(|&architecture| {
                step.compile_for([Tensor::ones([2, 4], DType::F32)?], architecture)
            })?;
        }
        Ok(())
    });
}
