//! Sharded ranks end with the weights of ranks that hold everything.

use hotloop::parallel::{self, Parallel, alone};
use hotloop::{Device, ErrorKind, Sgd, State, Weights, Worker};

use super::*;
use crate::parallel::threads;
use crate::support::check::assert_same_bits;
use crate::support::{Outcome, assert_fails};

/// Each rank's weights after three updates, and a moment.
fn trained(job: &Parallel, recipe: Recipe) -> Result<Vec<Vec<Tensor>>> {
    job.run(|| {
        let _worker = Worker::on(Device::best()).seed(1).poison(true).bind()?;
        let model = Model::new(recipe)?;
        let last =
            model.params.all().into_iter().rfind(|param| param.shape().len() >= 2).expect("it has matrices");
        let is_sharded = recipe.sharding != Sharding::None;
        assert!(model.params.all().iter().any(|param| param.shard().is_some() == is_sharded));
        (1..=3 * recipe.parts).try_for_each(model.trainer())?;
        parallel::check_equal(&model.params)?;
        Ok([model.weights()?, vec![model.adamw.state(&last, "exp_avg")?]].concat())
    })
}

fn check_same_bits(job: &Parallel, recipe: Recipe) -> Outcome {
    let expected = trained(job, recipe)?.swap_remove(0);
    for sharding in SHARDED {
        for found in trained(job, Recipe { sharding, ..recipe })? {
            assert_same_bits(&found, &expected, &format!("{sharding} of {recipe:?}"));
        }
    }
    Ok(())
}

const MIXED: Recipe = Recipe { precision: Precision::Bf16, ..RECIPE };
const NARROW: Recipe = Recipe { state: StatePrecision::Bf16, ..MIXED };
const LORA: Recipe = Recipe { base: Some(BaseStorage::Precision), ..MIXED };

/// Parts are summed over the ranks first, so only the two kinds of sharding have the same bits.
fn check_parts(job: &Parallel, recipe: Recipe, tolerance: f32) -> Outcome {
    let recipe = Recipe { parts: 3, ..recipe };
    let [whole, state, all] = [Sharding::None, Sharding::State, Sharding::All]
        .map(|sharding| trained(job, Recipe { sharding, ..recipe }));
    let (whole, state) = (whole?.swap_remove(0), state?.swap_remove(0));
    assert_same_bits(&all?[0], &state, &format!("{recipe:?}"));
    // Adam moves a weight whose gradient is next to nothing by chance, so the moment, which is linear, is what shows an error.
    let (found, expected) =
        (state[state.len() - 1].cast(DType::F32)?, whole[whole.len() - 1].cast(DType::F32)?);
    let error =
        found.sub(&expected)?.square()?.sum()?.div(expected.square()?.sum()?)?.sqrt()?.item::<f32>()?;
    assert!(error < tolerance && distance(&state, &whole)? < 0.05, "{error} in {recipe:?}");
    Ok(())
}

on_each_device! {
    fn two_three_and_eight_ranks_keep_every_bit(device) {
        for ranks in [2, 3, 8] {
            check_same_bits(&threads(device, ranks), RECIPE)?;
        }
    }

    fn every_precision_and_layout_keeps_every_bit(device) {
        for recipe in [MIXED, NARROW, Recipe { has_convolution: true, ..MIXED }, Recipe { execution: Execution::Eager, ..NARROW }] {
            check_same_bits(&threads(device, 3), recipe)?;
        }
        check_same_bits(&threads(device, 3).bf16_gradients(true), MIXED)?;
    }

    fn bf16_layers_lose_no_bit_when_their_gradients_travel_as_bf16(device) {
        // Ranks weigh 3, 5, 0 and 9, and the last one skips a layer. The first two layers divide evenly, and are sent as they are.
        let train = |sharding, sends_bf16| threads(device, 4).bf16_gradients(sends_bf16).run(|| {
            let _worker = Worker::on(Device::best()).seed(1).poison(true).bind()?;
            let params = Params::new(Precision::Bf16).with_sharding(sharding);
            let layers = [1024, 1024, 99].into_iter().enumerate().map(|(at, width)| Linear::without_bias(params.at(at), 1024, width));
            let (layers, sgd) = (layers.collect::<Result<Vec<_>>>()?, Sgd::new(&params));
            let x = Tensor::normal([20, 1024], 0.0, 1.0)?.slice(0, rank()..rank() + [3, 5, 2, 9][rank()])?;
            let labels = Tensor::full([x.size(0)?], if rank() == 2 { -1 } else { 7 }, DType::I64)?;
            Step::new(|[x, labels]| {
                let logits = layers[usize::from(rank() == 3)..].iter().try_fold(x.clone(), |x, layer| layer.forward(&x))?;
                sgd.update(hotloop::CrossEntropy::new().ignore(-1).mean(&logits, labels)?.backward()?)
            }).run([x, labels])?;
            params.all().iter().map(|param| param.master()).collect::<Result<Vec<_>>>()
        });
        let expected = train(Sharding::None, false)?;
        for sharding in [Sharding::None, Sharding::State] {
            assert_same_bits(&train(sharding, true)?[3], &expected[0], &sharding.to_string());
        }
    }

    fn lora_keeps_every_bit_over_every_kind_of_base(device) {
        for base in [BaseStorage::Precision, BaseStorage::Fp8] {
            check_same_bits(&threads(device, 3), Recipe { base: Some(base), ..LORA })?;
        }
    }

    fn rules_of_ones_own_keep_every_bit(device) {
        for recipe in [RECIPE, NARROW] {
            check_same_bits(&threads(device, 3), Recipe { has_own_rules: true, ..recipe })?;
        }
    }

    fn deep_models_keep_every_bit_with_checkpoints_two_terms_and_all_passes(device) {
        let deep = Recipe { depth: 20, has_all_passes: true, ..MIXED };
        for recipe in [deep, Recipe { has_checkpoints: true, has_penalty: true, ..deep }] {
            check_same_bits(&threads(device, 2), recipe)?;
        }
    }

    fn parts_give_the_whole_batchs_update(device) {
        for ranks in [2, 3, 8] {
            check_parts(&threads(device, ranks), RECIPE, 1e-4)?;
        }
        check_parts(&threads(device, 3), Recipe { has_penalty: true, ..RECIPE }, 1e-4)?;
        check_parts(&threads(device, 2), Recipe { has_penalty: true, has_all_passes: true, ..NARROW }, 0.05)?;
        check_parts(&threads(device, 2), LORA, 0.02)?;
    }

    fn ranks_that_read_different_matrices_of_one_size_get_an_error(device) {
        for execution in [Execution::Eager, Execution::Replay] {
            let mixed = threads(device, 2).run(|| {
                let params = Params::new(Precision::F32).with_sharding(Sharding::All);
                let layers = [Linear::new(params.at(0), WIDTH, WIDTH)?, Linear::new(params.at(1), WIDTH, WIDTH)?];
                let mut step = Step::new(|[x]| layers[rank()].forward(x)).execution(execution);
                step.run([Tensor::ones([2, WIDTH], DType::F32)?])?.to_vec::<f32>()
            });
            assert_fails(mixed, &["all ranks must read the same parameters"]);
        }
    }

    fn a_four_bit_base_and_its_scales_are_sharded(device) {
        let each = |sharding| threads(device, 3).run(|| {
            let (before, params) = (Device::best().memory()?.live, Params::new(Precision::F32).with_sharding(sharding));
            let layer = Linear::without_bias(params.as_base(BaseStorage::Nf4), 2048, 2050)?;
            // The ranks of one GPU share its count, so this means something only on CPUs.
            let held = Device::best().memory()?.live.saturating_sub(before);
            let mut step = Step::new(|[x]| {
                let x = x.tracked()?;
                Ok(layer.forward(&x)?.square()?.mean()?.backward()?.of(&x)?.clone())
            });
            Ok((step.run([Tensor::ones([2, 2048], DType::F32)?])?, held))
        });
        let (whole, sharded) = (each(Sharding::None)?.swap_remove(2), each(Sharding::All)?.swap_remove(2));
        assert_same_bits(&[sharded.0], &[whole.0], "the gradient");
        assert!(device.is_cuda() || (sharded.1 as f64 / whole.1 as f64 - 1.0 / 3.0).abs() < 0.005);
    }

    fn a_weight_that_would_overflow_in_one_shard_skips_the_update_in_all(device) {
        for sharding in SHARDED {
            threads(device, 2).run(|| {
                let params = Params::new(Precision::F32).with_sharding(sharding);
                let (weight, sgd) = (params.param("w", || Tensor::ones([256, 256], DType::F32))?, Sgd::new(&params).lr(1e30));
                let mut step = Step::new(|[slopes]| sgd.update(weight.value()?.mul(slopes)?.mean()?.backward()?));
                let slopes = Tensor::arange(256, DType::I64)?.eq(255)?.select(1e30, 1e-26)?.cast(DType::F32)?.unsqueeze(1)?;
                assert_fails(step.run([slopes]).and_then(|()| Worker::synchronize()), &[r#"state of "w" would not be finite"#]);
                assert_eq!(weight.master()?.ne(1.0)?.sum()?.item::<i64>()?, 0);
                Ok(())
            })?;
        }
    }

    fn a_bad_part_on_one_rank_leaves_the_others_in_its_shard(device) {
        threads(device, 2).sync(false).run(|| {
            let (params, updates) = (Params::new(Precision::F32).with_sharding(Sharding::State), Switch::new(false));
            let (weight, sgd) = (params.param("w", || Tensor::zeros([256, 256], DType::F32))?, Sgd::new(&params).lr(1.0));
            let mut step = Step::new(|[slope]| {
                let gradients = weight.value()?.mul(slope)?.sum()?.backward()?.with_weight(1.0)?;
                if updates.is_on() { sgd.update(gradients) } else { sgd.accumulate(gradients) }
            });
            step.run([Tensor::full([], [4.0, f64::NAN][rank()], DType::F32)?])?;
            assert_eq!(Worker::synchronize().is_err(), rank() == 1);
            updates.set(true);
            step.run([Tensor::ones([], DType::F32)?])?;
            assert_eq!(weight.master()?.ne(-2.0)?.sum()?.item::<i64>()?, 0);
            Ok(())
        })?;
    }

    fn huge_gradients_are_clipped_though_their_norm_is_beyond_f32(device) {
        threads(device, 2).run(|| {
            let params = Params::new(Precision::F32).with_sharding(Sharding::All);
            let (weight, sgd) = (params.param("w", || Tensor::zeros([256, 256], DType::F32))?, Sgd::new(&params).lr(256.0).clip_norm(1.0));
            sgd.update(weight.value()?.mul(1e37)?.sum()?.backward()?.with_weight(1.0)?)?;
            assert!(weight.master()?.add(1.0)?.abs()?.max()?.item::<f32>()? < 1e-3);
            Ok(())
        })?;
    }

    fn an_edit_of_adopted_weights_reaches_their_shards(device) {
        threads(device, 3).run(|| {
            let (params, theirs) = (Params::new(Precision::Bf16).with_sharding(Sharding::All), State::zeros([TOKENS, WIDTH], DType::F32)?);
            let (weight, sgd) = (params.adopt("w", theirs.clone())?, Sgd::new(&params).lr(1.0));
            let mut step = Step::new(|[slope]| sgd.update(weight.value()?.mul(slope)?.sum()?.backward()?));
            step.run([Tensor::ones([], DType::Bf16)?])?;
            theirs.assign(&theirs.get()?.mul(5.0)?)?;
            step.run([Tensor::ones([], DType::Bf16)?])?;
            assert!(weight.shard().is_some() && theirs.get()?.ne(-6.0)?.sum()?.item::<i64>()? == 0);
            Ok(())
        })?;
    }
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_keep_every_bit() -> Outcome {
    let job = Parallel::new();
    [RECIPE, NARROW, LORA, Recipe { depth: 20, has_checkpoints: true, ..MIXED }]
        .into_iter()
        .try_for_each(|recipe| check_same_bits(&job, recipe))?;
    check_parts(&job, RECIPE, 1e-4)
}

#[test]
fn a_shard_may_be_empty() -> Outcome {
    let each = threads(Device::CPU, 62).run(|| {
        let params = Params::new(Precision::F32).with_sharding(Sharding::All);
        let (weight, sgd) = (
            params.param("w", || Tensor::ones([2, 32_850], DType::F32))?,
            Sgd::new(&params).lr(1.0).momentum(0.5).clip_norm(1e6),
        );
        Step::new(|[]| sgd.update(weight.value()?.sum()?.backward()?)).run([] as [Tensor; 0])?;
        Ok((weight.shard(), weight.master()?.abs()?.max()?.item::<f32>()?))
    })?;
    assert!(each[61].0 == Some(65_700..65_700) && each.iter().all(|own| own.1 < 1e-6), "{each:?}");
    Ok(())
}

#[test]
fn saving_loading_and_work_alone_see_whole_weights() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = |name: &str| folder.path().join(name);
    let losses = [Sharding::None, Sharding::State, Sharding::All].map(|sharding| {
        threads(Device::CPU, 3).run(|| {
            let model = Model::new(Recipe { sharding, has_convolution: true, ..MIXED })?;
            (model.trainer())(1)?;
            if sharding == Sharding::None {
                alone(|| model.params.save(path("whole")))?;
            } else {
                model.params.save(path(&format!("{sharding}-by-all")))?;
                alone(|| model.params.save(path(&format!("{sharding}-alone"))))?;
                (model.trainer())(2)?;
                model.params.load(&Weights::read(path("whole"))?)?;
            }
            alone(|| model.loss(&share(1)?)?.item::<f32>())
        })
    });
    let [whole, state, all] = losses;
    let (whole, bytes) = (whole?, std::fs::read(path("whole"))?);
    assert!(whole[0].is_some() && state? == whole && all? == whole);
    for name in ["state-by-all", "state-alone", "all-by-all", "all-alone"] {
        assert!(std::fs::read(path(name))? == bytes, "{name}");
    }
    Ok(())
}

#[test]
fn what_one_rank_cannot_do_with_shards_is_an_error() -> Outcome {
    let job = threads(Device::CPU, 2);
    let model = || Model::new(Recipe { sharding: Sharding::All, ..RECIPE });
    let in_step = job.run(|| {
        let model = model()?;
        alone(|| Step::new(|[tokens]| model.loss(tokens)).run([share(1)?]))
    });
    assert_fails(in_step, &["a step cannot read sharded weights unless all their ranks run it"]);
    let assigned = job.run(|| {
        let model = model()?;
        alone(|| model.table.weight().assign(&Tensor::zeros([TOKENS, WIDTH], DType::F32)?))
    });
    assert_fails(
        assigned,
        &["table.weight [257, 259] is sharded, so all its ranks must assign to it together"],
    );
    let (left, path) = (job.run(|| Ok(model()?.params))?, tempfile::tempdir()?);
    let error = left[0].save(path.path().join("weights")).expect_err("the job is over");
    assert!(error.kind() == ErrorKind::Invalid && error.message().contains("this thread is not their rank"));
    assert_eq!(std::fs::read_dir(path)?.count(), 0);
    Ok(())
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc() -> Outcome {
    threads(Device::CPU, 3).run(|| {
        let (model, updates) =
            (Model::new(Recipe { sharding: Sharding::All, depth: 1, ..NARROW })?, Switch::new(false));
        for is_last in [false, true].into_iter().filter(|_| rank() == 2) {
            updates.set(is_last);
            model.recorded(&updates).compile_for([share(1)?], 90)?;
        }
        Ok(())
    })?;
    Ok(())
}
