//! Times attention in bf16, as replayed steps. Prints one JSON line for each case.
//!
//!     cargo run --release --example attention-cost [FOLDER]
//!
//! With a folder, it also writes the operands and results of the six main shapes there, for `bench/attention.py`.

use std::time::Instant;

use hotloop::{Attention, AttentionKernel, DType, Device, Pass, Result, Step, Tensor, Worker};
use serde_json::json;

/// The batch, heads, key heads, length and size, and whether the mask is causal.
type Shape = ([usize; 5], bool);

const SHAPES: [Shape; 6] = [
    ([16, 12, 12, 1024, 64], true),
    ([4, 32, 8, 2048, 64], true),
    ([2, 32, 8, 2048, 128], true),
    ([1, 32, 8, 8192, 128], true),
    ([64, 12, 12, 197, 64], false),
    ([64, 6, 6, 256, 64], true),
];
/// A step goes round this many sets of inputs, so that none is in the L2 cache.
const SETS: usize = 4;
const REPLAYS: usize = 3;

/// Q, K and V as views of one projection, and the result's gradient. There are `queries` of the first and the last.
fn operands(
    [batch, heads, key_heads, length, size]: [usize; 5],
    queries: usize,
    dtype: DType,
) -> Result<[Tensor; 4]> {
    let random = |heads| Tensor::normal([batch, length, heads, size], 0.0, 1.0)?.cast(dtype)?.transpose(1, 2);
    let all = random(heads + 2 * key_heads)?;
    let [q, k, v] =
        [0..heads, heads..heads + key_heads, heads + key_heads..all.size(1)?].map(|own| all.slice(1, own));
    Ok([q?.slice(2, ..queries)?, k?, v?, random(heads)?.slice(2, ..queries)?])
}

/// One element, so that a step computes all of `tensor` but copies none of it out.
fn corner(tensor: &Tensor) -> Result<Tensor> {
    (0..tensor.rank()).try_fold(tensor.clone(), |rest, _| rest.index(0, 0))
}

/// The result, and the gradients of Q, K and V.
fn both_passes(attention: &Attention, [q, k, v, d_out]: &[Tensor; 4]) -> Result<[Tensor; 4]> {
    let (q, k, v, d_out) = (q.tracked()?, k.tracked()?, v.tracked()?, d_out.clone());
    let output = attention.forward(&q, &k, &v)?;
    let gradients = corner(&output)?.with_gradient(&[&output], move |_, _| Ok(d_out.clone())).backward()?;
    Ok([output, gradients.of(&q)?.clone(), gradients.of(&k)?.clone(), gradients.of(&v)?.clone()])
}

/// The median of three short bursts, for each call of `body`.
fn microseconds(sets: &[[Tensor; 4]], body: impl Fn(&[Tensor; 4]) -> Result<Tensor> + Sync) -> Result<f64> {
    let step = Step::new(|[]| sets.iter().map(|set| corner(&body(set)?)).collect::<Result<Vec<_>>>());
    let (mut step, mut bursts) = (step.pass(Pass::Streams, false).check_every(0), Vec::new());
    for _ in 0..3 {
        step.run([] as [Tensor; 0])?;
        Worker::synchronize()?;
        let start = Instant::now();
        (0..REPLAYS).try_for_each(|_| step.run([] as [Tensor; 0]).map(drop))?;
        Worker::synchronize()?;
        bursts.push(start.elapsed());
        // These kernels reach the card's power limit. Without a rest, each burst would slow the next.
        std::thread::sleep(4 * start.elapsed());
    }
    bursts.sort();
    Ok((bursts[1].as_secs_f64() * 1e7 / (SETS * REPLAYS) as f64).round() / 10.0)
}

fn time(
    name: &str,
    (sizes, causal): Shape,
    queries: Option<usize>,
    dtype: DType,
    attention: Attention,
) -> Result<()> {
    let sets =
        (0..SETS).map(|_| operands(sizes, queries.unwrap_or(sizes[3]), dtype)).collect::<Result<Vec<_>>>()?;
    let attention = attention.causal(causal);
    let forward = microseconds(&sets, |[q, k, v, _]| attention.forward(q, k, v))?;
    let both = || microseconds(&sets, |set| both_passes(&attention, set).map(|[_, dq, ..]| dq));
    let both = queries.is_none().then(both).transpose()?;
    println!("{}", json!({ "case": name, "shape": sizes, "forward_us": forward, "both_us": both }));
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let _worker = Worker::on(Device::Cuda(0)).seed(1).sync(false).bind()?;
    let (plain, training) =
        (Attention::new, |name, shape, attention| time(name, shape, None, DType::Bf16, attention));
    for (name, kernel) in [("hopper", AttentionKernel::Hopper), ("ampere", AttentionKernel::Ampere)] {
        for (index, shape) in SHAPES.into_iter().enumerate() {
            training(name, shape, plain().kernel(kernel))?;
            let Some(folder) = std::env::args().nth(1) else { continue };
            let inputs = operands(shape.0, shape.0[3], DType::Bf16)?;
            let results = both_passes(&plain().kernel(kernel).causal(shape.1), &inputs)?;
            let bytes = inputs.iter().chain(&results).map(Tensor::to_bytes).collect::<Result<Vec<_>>>()?;
            std::fs::write(format!("{folder}/{name}-{index}.bf16"), bytes.concat())?;
        }
    }
    [0, 4, 5].into_iter().try_for_each(|index| training("dropout", SHAPES[index], plain().dropout(0.1)))?;
    let ids = Tensor::from_slice(&Vec::from_iter((0..8192i64).map(|position| position / 700)), [1, 8192])?;
    training("documents", SHAPES[3], plain().documents(&ids))?;
    training("soft cap", SHAPES[0], plain().soft_cap(30.0))?;
    training("mask", SHAPES[0], plain().mask(&Tensor::uniform([16, 1, 1024, 1024], 0.0, 1.0)?.lt(0.9)?))?;
    let bias = Tensor::normal([12, 1024, 1024], 0.0, 1.0)?.cast(DType::Bf16)?.tracked()?;
    training("bias and its gradient", SHAPES[0], plain().bias(&bias))?;
    time("f32", SHAPES[0], None, DType::F32, plain())?;
    for batch in [1, 8] {
        time("decoding", ([batch, 32, 8, 32768, 128], false), Some(1), DType::Bf16, plain())?;
    }
    Ok(())
}
