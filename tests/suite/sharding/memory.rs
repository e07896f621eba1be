//! What each rank holds, and the order of a sharded step's collectives.

use hotloop::parallel::Parallel;
use hotloop::{Device, Worker};

use super::*;
use crate::parallel::threads;
use crate::support::Outcome;
use crate::support::check::assert_same_bits;

const DEEP: Recipe = Recipe { precision: Precision::Bf16, ..RECIPE };

/// For a stack of layers with ragged shards, the bytes for each parameter that this rank holds: between updates, in its step,
/// and at most while the model is made.
fn bytes_a_parameter(recipe: Recipe) -> Result<[f64; 3]> {
    // cuBLASLt has workspaces.
    let (device, depth) = (Worker::device(), 160);
    let width = if device.is_cuda() { 2056 } else { WIDTH };
    let before = device.reset_peak_memory().and_then(|()| device.memory())?.live;
    let params = Params::new(recipe.precision).with_state(recipe.state).with_sharding(recipe.sharding);
    let stored = recipe.base.map_or(params.clone(), |storage| params.as_base(storage));
    let layers = (0..depth)
        .map(|index| Linear::without_bias(stored.at(index), width, width))
        .collect::<Result<Vec<_>>>()?;
    let (first, adamw) =
        (params.param("input", || Tensor::ones([width], DType::F32))?, AdamW::new(&params).clip_norm(1.0));
    let (building, updates, mut arena) = (device.memory()?.peak - before, Switch::new(false), 0);
    let mut step = with_all_passes(Step::new(|[labels]| {
        let mut hidden = first.value()?.broadcast_to([labels.len(), width])?;
        for block in layers.chunks(10) {
            let block = || block.iter().try_fold(hidden.clone(), |x, layer| layer.forward(&x)?.tanh());
            hidden = if recipe.has_checkpoints { checkpoint(block) } else { block() }?;
        }
        let gradients = hidden.cross_entropy(labels)?.backward()?;
        if updates.is_on() { adamw.update(gradients) } else { adamw.accumulate(gradients) }
    }));
    for is_last in [recipe.parts == 1, true] {
        updates.set(is_last);
        arena = arena.max(step.memory([Tensor::zeros([2], DType::I64)?])?.bytes);
    }
    let held = [device.memory()?.live - before - arena, arena, building];
    Ok(held.map(|bytes| bytes as f64 / (depth * width * width) as f64))
}

fn check_arithmetic() -> Result<()> {
    let (narrow, n) = (Recipe { state: StatePrecision::Bf16, parts: 2, ..DEEP }, ranks() as f64);
    let frozen = Recipe { sharding: Sharding::All, base: Some(BaseStorage::Precision), parts: 2, ..DEEP };
    // The bytes between updates, and those of the f32 gradients in a step.
    let cases = [
        (Recipe { sharding: Sharding::State, ..DEEP }, 2.0 + 14.0 / n, 4.0 / n),
        (Recipe { sharding: Sharding::All, ..DEEP }, 14.0 / n, 4.0 / n),
        (Recipe { sharding: Sharding::All, parts: 2, ..DEEP }, 18.0 / n, 4.0 / n),
        (Recipe { sharding: Sharding::State, ..narrow }, 2.0 + 8.0 / n, 0.0),
        (Recipe { sharding: Sharding::All, ..narrow }, 8.0 / n, 0.0),
        (frozen, 2.0 / n, 0.0),
        (Recipe { has_checkpoints: true, ..frozen }, 2.0 / n, 0.0),
        (DEEP, 14.0, 6.0),
    ];
    let mut misfits = Vec::new();
    for (recipe, at_rest, gradients) in cases {
        let found @ [held, in_step, building] = bytes_a_parameter(recipe)?;
        // Some whole gradients and weights are on their way. Frozen weights would be 2 bytes if all were whole at once.
        // The last rank also pads its short shards.
        let padded = if rank() + 1 == ranks() { 2.0 / n } else { 0.0 };
        let most_in_step = gradients + padded + if recipe.base.is_some() { 0.5 } else { 1.0 };
        let fits = (0.99 * at_rest..at_rest + 0.1).contains(&held) && in_step < most_in_step;
        if !fits || recipe.sharding == Sharding::All && building > 6.0 / n + 0.2 {
            misfits.push(format!("{found:.2?} for {recipe:?}"));
        }
    }
    assert!(misfits.is_empty(), "{misfits:#?}");
    Ok(())
}

#[test]
fn each_rank_holds_what_the_arithmetic_says() -> Outcome {
    threads(Device::CPU, 4).run(check_arithmetic)?;
    Ok(())
}

#[test]
#[ignore = "needs a launcher and an NVIDIA GPU"]
fn two_processes_hold_what_the_arithmetic_says() -> Outcome {
    Parallel::new().run(check_arithmetic)?;
    Ok(())
}

#[test]
fn ranks_with_any_shapes_make_the_same_collectives_and_gather_ahead() -> Outcome {
    let recipe = Recipe { sharding: Sharding::All, depth: 40, ..RECIPE };
    let each = threads(Device::CPU, 3)
        .run(|| Model::new(recipe)?.recorded(&Switch::new(true)).listing([share(3)?]))?;
    let name = |line: &str| Some(line.split_once(" = ")?.1.split_once('(')?.0.to_owned());
    let names = Vec::from_iter(each.iter().map(|listing| Vec::from_iter(listing.lines().filter_map(name))));
    let collectives = |names: &[String]| {
        Vec::from_iter(
            names.iter().filter(|own| own.starts_with("all_") || *own == "reduce_scatter").cloned(),
        )
    };
    assert!(names[2] != names[0] && names.iter().all(|own| collectives(own) == collectives(&names[0])));

    let count = |name: &str, end: usize| names[0][..end].iter().filter(|own| *own == name).count();
    let matmuls = Vec::from_iter((0..names[0].len()).filter(|&index| names[0][index].starts_with("matmul")));
    // The table's, the first layer's own and 8 more; then one more for each layer.
    assert_eq!([0, 10].map(|layer| count("all_gather", matmuls[layer])), [10, 20]);
    assert!(count("reduce_scatter", matmuls[matmuls.len() - 1]) >= 1);
    // Each layer twice, the table for the embedding and for the head, the loss's weight and the norm.
    assert_eq!(count("all_gather", names[0].len()), 2 * 40 + 2 + 2);
    Ok(())
}

#[test]
fn one_rank_alone_may_recompute_to_fit() -> Outcome {
    let recipe = Recipe { sharding: Sharding::All, depth: 30, ..RECIPE };
    let train = |is_limited: bool| {
        threads(Device::CPU, 2).run(|| {
            let (model, tokens) = (Model::new(recipe)?, Tensor::arange(250, DType::I64)?);
            let whole = model.recorded(&Switch::new(true)).memory([&tokens])?.bytes;
            let limit = Worker::device().memory()?.live + whole * 3 / 4;
            Worker::device().set_memory_limit((is_limited && rank() == 1).then_some(limit + (20 << 20)))?;
            let mut step = model.recorded(&Switch::new(true));
            // Room for the exchange of copies, which the step must not plan with.
            let ballast = Tensor::zeros([20 << 20], DType::U8)?;
            assert_eq!(step.memory([&tokens])?.recomputed.is_empty(), !is_limited || rank() == 0);
            drop(ballast);
            step.run([&tokens])?;
            Worker::device().set_memory_limit(None)?;
            model.weights()
        })
    };
    assert_same_bits(&train(true)?[0], &train(false)?[0], "the weights");
    Ok(())
}
