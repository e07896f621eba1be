//! Collectives of every type and of uneven shards, their gradients, and sums in the order of the ranks.

use hotloop::hl::Buffer;
use hotloop::hl::collective::{Collective, Communicator, Number};
use hotloop::optim::Optimizer;
use hotloop::parallel::{self, Reduction, rank, ranks, shard};
use hotloop::{DType, Execution, Params, Precision, Result, Step, Tensor, Worker, bf16};

use super::{Spy, poisoned, threads};
use crate::support::{Outcome, assert_fails};

type Combine = fn(f64, f64) -> f64;

const REDUCTIONS: [(Reduction, Combine); 3] =
    [(Reduction::Sum, |a, b| a + b), (Reduction::Max, f64::max), (Reduction::Min, f64::min)];
const WIDTH: usize = 3;

/// One list of numbers for each rank.
type Lists = Vec<Vec<f64>>;

fn lists(len: usize, value: impl Fn(usize, usize) -> f64) -> Lists {
    (0..ranks()).map(|rank| (0..len).map(|at| value(rank, at)).collect()).collect()
}

/// The lists combined element by element, in the order of the ranks.
fn fold(all: &Lists, combine: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    (0..all[0].len()).filter_map(|at| all.iter().map(|own| own[at]).reduce(&combine)).collect()
}

/// The shard that `rank` has of a matrix.
fn shard_of(matrix: &[f64], rank: usize) -> Vec<f64> {
    let len = (matrix.len() / WIDTH).div_ceil(ranks()) * WIDTH;
    matrix.chunks(len.max(1)).nth(rank).unwrap_or_default().to_vec()
}

/// What an all-to-all gives `rank`.
fn arriving(all: &Lists, rank: usize) -> Vec<f64> {
    all.iter().flat_map(|own| shard_of(own, rank)).collect()
}

fn matrix(values: &[f64], dtype: DType) -> Result<Tensor> {
    let values = Vec::from_iter(values.iter().map(|&value| value as f32));
    Tensor::from_slice(&values, [values.len() / WIDTH, WIDTH])?.cast(dtype)
}

fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect())
}

/// Each type near the ends of its range, so that a sum in that type would be wrong.
pub fn check_types() -> Result<()> {
    use DType::*;
    let ranges = [(Bool, 0.0, 1.0), (U8, 1.0, 255.0), (I8, -128.0, 127.0), (U16, 1.0, 65535.0)];
    let wider =
        [(I32, -1e6, 3.0), (I64, -1e6, 3.0), (F16, -1.0, 65504.0), (Bf16, -1.0, 512.0), (F32, -1e6, 0.5)];
    for (dtype, low, high) in ranges.into_iter().chain(wider) {
        let rows = ranks() + 1;
        let all = lists(rows * WIDTH, |rank, at| if (at >> rank) & 1 == 0 { high } else { low });
        let (own, wide) = (matrix(&all[rank()], dtype)?, if dtype == I32 { I32 } else { I64 });
        let check = |found: Tensor, expected_type, expected: &[f64]| -> Result<()> {
            assert_eq!((found.dtype(), &numbers(&found)?[..]), (expected_type, expected), "{dtype}");
            Ok(())
        };
        for (how, combine) in REDUCTIONS {
            let (expected, result) = (fold(&all, combine), if dtype.is_float() { F32 } else { wide });
            check(parallel::all_reduce(&own, how)?, result, &expected)?;
            check(parallel::reduce_scatter(&own, how)?, result, &shard_of(&expected, rank()))?;
        }
        let first = parallel::broadcast(&own, 0)?;
        check(parallel::all_gather_shards(&first.slice(0, shard(rows))?, rows)?, dtype, &all[0])?;
        let even = Vec::from_iter(all.iter().map(|own| own[WIDTH..].to_vec()));
        check(parallel::all_to_all(&own.slice(0, 1..)?)?, dtype, &arriving(&even, rank()))?;
    }
    Ok(())
}

/// Buffers are combined in their own type.
pub fn check_buffers() -> Result<()> {
    let (own, stream) = (Communicator::current().unwrap(), Worker::stream()?);
    type Rounding = fn(f64) -> f64;
    let cases: [(Number, DType, Rounding); 4] = [
        (Number::U8, DType::U8, |x| f64::from(x as i64 as u8)),
        (Number::I8, DType::I8, |x| f64::from(x as i64 as i8)),
        (Number::F16, DType::F16, |x| hotloop::f16::from_f64(x).to_f64()),
        (Number::Bf16, DType::Bf16, |x| bf16::from_f64(x).to_f64()),
    ];
    for (number, dtype, stored) in cases {
        let all = lists(20 * WIDTH, |rank, at| stored(((at + 3) * (rank + 5) * 97 % 4001) as f64 - 900.0));
        for (how, combine) in REDUCTIONS {
            let mut bytes = matrix(&all[rank()], dtype)?.to_bytes()?;
            let buffer = Buffer::from_bytes(&stream, &bytes)?;
            own.run(&stream, Collective::AllReduce(number, how), &buffer, &buffer)?;
            stream.read(&buffer, 0, &mut bytes)?;
            let found = Tensor::from_bytes(&bytes, dtype, [20 * WIDTH], Worker::device())?;
            assert_eq!(numbers(&found)?, fold(&all, |a, b| stored(combine(a, b))), "{number:?} {how:?}");
        }
    }
    let buffer = Buffer::zeroed(&stream, ranks())?;
    assert_fails(own.run(&stream, Collective::AllToAll, &buffer, &buffer), &["a buffer of its own"]);
    Ok(())
}

/// Each rank's loss is its result times slopes of its own. The expected gradients are central differences of the sum
/// of all losses, in f64 on the host.
pub fn check_gradients(execution: Execution) -> Result<()> {
    type Case =
        (Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>, Box<dyn Fn(&Lists, usize) -> Vec<f64>>, usize);
    let (uneven, last) = (ranks() + 1, ranks() - 1);
    let sum = |all: &Lists| fold(all, |a, b| a + b);
    let mut cases: Vec<Case> = vec![
        (Box::new(parallel::all_gather), Box::new(|all, _| all.concat()), uneven),
        (Box::new(parallel::all_to_all), Box::new(arriving), 2 * ranks()),
        (Box::new(move |x| parallel::broadcast(x, last)), Box::new(move |all, _| all[last].clone()), uneven),
        (Box::new(parallel::ordered_sum), Box::new(move |all, _| sum(all)), uneven),
        (
            Box::new(parallel::ordered_sum_scatter),
            Box::new(move |all, rank| shard_of(&sum(all), rank)),
            uneven,
        ),
    ];
    for rows in [1, uneven] {
        let shards = |all: &Lists, _| (0..ranks()).flat_map(|rank| shard_of(&all[rank], rank)).collect();
        let gather = move |x: &Tensor| parallel::all_gather_shards(&x.slice(0, shard(rows))?, rows);
        cases.push((Box::new(gather), Box::new(shards), rows));
    }
    for ((how, combine), rows) in REDUCTIONS.into_iter().zip([1, uneven, uneven]) {
        let whole = move |all: &Lists, _| fold(all, combine);
        cases.push((Box::new(move |x| parallel::all_reduce(x, how)), Box::new(whole), rows));
        let part = move |all: &Lists, rank| shard_of(&whole(all, rank), rank);
        cases.push((Box::new(move |x| parallel::reduce_scatter(x, how)), Box::new(part), rows));
    }
    let slopes = |rank: usize, len: usize| (0..len).map(move |at| ((at * 5 + rank * 3) % 7) as f64 - 2.0);
    for (index, (collective, reference, rows)) in cases.into_iter().enumerate() {
        // Ranks 0 and 1 tie in the first element. Elsewhere all differ.
        let all = lists(rows * WIDTH, |rank, at| {
            ((if at == 0 { rank.max(1) } else { rank } * 5 + at * 3) % 11) as f64
        });
        let loss = |at: usize, shift: f64| -> f64 {
            let mut moved = all.clone();
            moved[rank()][at] += shift;
            let terms = |rank| reference(&moved, rank).into_iter().zip(slopes(rank, usize::MAX));
            (0..ranks()).flat_map(terms).map(|(value, slope)| value * slope).sum()
        };
        let expected = Vec::from_iter((0..rows * WIDTH).map(|at| (loss(at, 0.25) - loss(at, -0.25)) * 2.0));
        let result = reference(&all, rank());
        let mut step = Step::new(|[x, slopes]| {
            let x = x.tracked()?;
            let y = collective(&x)?.reshape(slopes.shape())?;
            Ok((y.detach(), y.mul(slopes)?.sum()?.backward()?.of(&x)?.clone()))
        })
        .execution(execution);
        let slopes = matrix(&Vec::from_iter(slopes(rank(), result.len())), DType::F32)?;
        let (y, gradient) = step.run([matrix(&all[rank()], DType::F32)?, slopes])?;
        assert_eq!((numbers(&y)?, numbers(&gradient)?), (result, expected), "{execution:?} case {index}");
    }
    Ok(())
}

/// Of such different sizes that any other order of adding, or a narrower sum, gives other bits.
fn spread(rank: usize, at: usize) -> f64 {
    let hash = (at * 64 + rank + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
    f64::from((hash % 2001) as f32 / 1000.0 - 1.0) * 2f64.powi((hash / 2001 % 24) as i32 - 12)
}

fn in_f32(a: f64, b: f64) -> f64 {
    f64::from(a as f32 + b as f32)
}

fn to_bf16(value: f64) -> f64 {
    bf16::from_f32(value as f32).to_f64()
}

pub fn check_ordered_sums(execution: Execution) -> Result<()> {
    let step = Step::new(|[x]| Ok((parallel::ordered_sum(x)?, parallel::ordered_sum_scatter(x)?)));
    let mut step = step.execution(execution);
    for (dtype, rows) in [(DType::Bf16, 1001), (DType::F32, 1001), (DType::Bf16, 1), (DType::Bf16, 0)] {
        let stored = |value| if dtype == DType::Bf16 { to_bf16(value) } else { value };
        let all = lists(rows * WIDTH, |rank, at| stored(spread(rank, at)));
        let (expected, backwards) =
            (fold(&all, in_f32), fold(&Vec::from_iter(all.iter().rev().cloned()), in_f32));
        assert!(ranks() < 3 || rows < 1000 || expected != backwards);
        let (whole, part) = step.run([matrix(&all[rank()], dtype)?])?;
        assert_eq!((whole.dtype(), whole.shape()), (DType::F32, &[rows, WIDTH][..]));
        assert!(
            numbers(&whole)? == expected && numbers(&part)? == shard_of(&expected, rank()),
            "{dtype} {rows}"
        );
    }
    Ok(())
}

/// For a job of 2 or 4 ranks whose gradients travel as bf16. Each loss is a sum, so the update takes their mean.
pub fn check_bf16_gradients() -> Result<()> {
    let all = lists(500 * WIDTH, spread);
    let rounded = Vec::from_iter(all.iter().map(|own| own.iter().copied().map(to_bf16).collect()));
    let expected = Vec::from_iter(fold(&rounded, in_f32).iter().map(|sum| sum / ranks() as f64));
    for execution in [Execution::Eager, Execution::Replay] {
        let params = Params::new(Precision::F32);
        let w = params.param("w", || Tensor::ones([500, WIDTH], DType::F32))?;
        let spy = Optimizer::with_rule(&params, Spy);
        let step = Step::new(|[x]| spy.update(w.value()?.mul(x)?.sum()?.backward()?));
        step.execution(execution).run([matrix(&all[rank()], DType::F32)?])?;
        assert!(numbers(&spy.state(&w, "gradient")?)? == expected, "{execution:?}");
    }
    Ok(())
}

pub fn check_all() -> Result<()> {
    check_buffers()?;
    check_ordered_sums(Execution::Replay)?;
    check_gradients(Execution::Replay)
}

on_each_device! {
    fn collectives_take_every_type(device) {
        for count in [2, 3] {
            poisoned(&threads(device, count), || check_types().and_then(|()| check_buffers()))?;
        }
    }

    fn collectives_have_the_gradient_of_all_ranks_losses(device) {
        for (count, execution) in [(1, Execution::Eager), (2, Execution::Replay), (3, Execution::Eager)] {
            poisoned(&threads(device, count), || check_gradients(execution))?;
        }
    }

    fn ordered_sums_have_the_bits_of_f32_in_the_order_of_the_ranks(device) {
        for (count, execution) in [(1, Execution::Eager), (3, Execution::Eager), (3, Execution::Replay)] {
            poisoned(&threads(device, count), || check_ordered_sums(execution))?;
        }
    }

    fn gradients_travel_as_bf16_and_are_added_in_f32(device) {
        poisoned(&threads(device, 4).bf16_gradients(true), check_bf16_gradients)?;
    }
}

#[test]
fn eight_ranks_have_shards_of_which_some_are_empty() -> Outcome {
    let shards = poisoned(&threads(hotloop::Device::CPU, 8), || {
        check_ordered_sums(Execution::Replay)?;
        check_gradients(Execution::Replay)?;
        Ok(shard(9))
    })?;
    assert_eq!(shards, [0..2, 2..4, 4..6, 6..8, 8..9, 9..9, 9..9, 9..9]);
    Ok(())
}

/// The loss over all samples is the square of their mean, which is 4w.
#[test]
fn an_update_weights_what_crosses_from_another_rank_by_that_ranks_share() -> Outcome {
    for cut in [2, 3, 4] {
        let gradients = threads(hotloop::Device::CPU, 2).run(|| {
            let params = Params::new(Precision::F32);
            let w = params.param("w", || Tensor::ones([], DType::F32))?;
            let spy = Optimizer::with_rule(&params, Spy);
            let x = Tensor::from_slice(&[1.0f32, 2.0, 3.0, 10.0], [4])?
                .slice(0, [0..cut, cut..4][rank()].clone())?;
            let scaled = x.mul(w.value()?)?;
            let mean = parallel::all_reduce(&scaled.sum()?, Reduction::Sum)?.mul(0.25)?;
            spy.update(scaled.mul(mean)?.mean()?.backward()?)?;
            spy.state(&w, "gradient")?.item::<f32>()
        })?;
        assert!(gradients.iter().all(|gradient| (gradient - 32.0).abs() < 1e-4), "{cut}: {gradients:?}");
    }
    Ok(())
}
