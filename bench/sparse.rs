//! 2:4 sparse matmuls and layers beside dense ones, in bf16, as replayed steps. Prints one JSON line for each size.
//!
//! `cargo run --release --example sparse-cost [ROWS INPUTS OUTPUTS]...`; with sizes, it times only those layers.

use std::time::Instant;

use hotloop::sparse::{Pruning, SparseMatrix, Sparsity};
use hotloop::{DType, Device, Linear, Params, Precision, Result, Step, Tensor, Worker};
use serde_json::json;

/// The sparse matrix's rows, the dense one's columns, and the length of the sums.
const MATMULS: [[usize; 3]; 3] = [[8192, 8192, 8192], [4096, 4096, 4096], [3072, 16384, 768]];
/// The rows, the inputs and the outputs.
const LAYERS: [[usize; 3]; 4] =
    [[16384, 4096, 16384], [24576, 2048, 8192], [8192, 2048, 8192], [16384, 768, 3072]];
const ROUNDS: usize = 7;
const CALLS: u32 = 10;

fn random(shape: [usize; 2]) -> Result<Tensor> {
    Tensor::normal(shape, 0.0, 1.0)?.cast(DType::Bf16)
}

/// One element, so that a step computes all of `tensor` but copies none of it out.
fn corner(tensor: &Tensor) -> Result<Tensor> {
    (0..tensor.rank()).try_fold(tensor.clone(), |rest, _| rest.index(0, 0))
}

type Body<'a> = &'a (dyn Fn() -> Result<Vec<Tensor>> + Sync);

/// The median milliseconds of each body. They take turns, since a GPU's clock drifts.
fn milliseconds<const N: usize>(bodies: [Body; N]) -> Result<[f64; N]> {
    let mut steps =
        bodies.map(|body| Step::new(move |[]| body()?.iter().map(corner).collect::<Result<Vec<_>>>()));
    let mut rounds = [(); N].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for (step, rounds) in steps.iter_mut().zip(&mut rounds) {
            step.run([] as [Tensor; 0])?;
            Worker::synchronize()?;
            let start = Instant::now();
            (0..CALLS).try_for_each(|_| step.run([] as [Tensor; 0]).map(drop))?;
            Worker::synchronize()?;
            rounds.push(start.elapsed().as_secs_f64() * 1e3 / f64::from(CALLS));
        }
    }
    Ok(rounds.map(|mut rounds| {
        rounds.sort_by(f64::total_cmp);
        (rounds[ROUNDS / 2] * 1e4).round() / 1e4
    }))
}

fn matmul([m, n, k]: [usize; 3]) -> Result<()> {
    let (whole, x) = (random([m, k])?, random([n, k])?);
    let sparse = SparseMatrix::compress(&SparseMatrix::prune(&whole, Pruning::Strip)?)?;
    let [dense, left, right] =
        milliseconds([&|| Ok(vec![whole.matmul(&x.t()?)?]), &|| Ok(vec![sparse.matmul(&x.t()?)?]), &|| {
            Ok(vec![sparse.linear(&x, None)?])
        }])?;
    println!(
        "{}",
        json!({"matmul": [m, n, k], "dense_ms": dense, "sparse_ms": left, "sparse_right_ms": right})
    );
    Ok(())
}

fn layer([rows, inputs, outputs]: [usize; 3]) -> Result<()> {
    let params = Params::new(Precision::Bf16);
    let (dense, sparse) = (
        Linear::new(params.at("dense"), inputs, outputs)?,
        Linear::new(params.at("sparse"), inputs, outputs)?,
    );
    sparse.sparsify(&Sparsity::new().forced(true))?;
    let (x, slope) = (random([rows, inputs])?, random([rows, outputs])?);
    let both_ways = |layer: &Linear| {
        let (x, slope) = (x.tracked()?, slope.clone());
        let output = layer.forward(&x)?;
        let loss = corner(&output)?.with_gradient(&[&output], move |_, _| Ok(slope.clone()));
        let gradients = loss.backward()?;
        let own =
            [layer.weight()].into_iter().chain(layer.bias()).filter_map(|param| param.gradient(&gradients));
        Ok([&output, gradients.of(&x)?].into_iter().chain(own).cloned().collect())
    };
    // The same work, from weights that are compressed already.
    let (weight, bias) = (sparse.weight().value()?.detach(), Tensor::zeros([outputs], DType::Bf16)?);
    let (forward, backward) = (SparseMatrix::compress(&weight)?, SparseMatrix::compress(&weight.t()?)?);
    let compressed = || {
        let (output, of_input) = (forward.linear(&x, Some(&bias))?, backward.linear(&slope, None)?);
        Ok(vec![output, of_input, slope.t()?.matmul(&x)?, slope.sum_keepdim(0)?])
    };
    let [dense, whole, ready] = milliseconds([&|| both_ways(&dense), &|| both_ways(&sparse), &compressed])?;
    let sizes = [rows, inputs, outputs];
    println!(
        "{}",
        json!({"layer": sizes, "dense_ms": dense, "sparse_ms": whole, "compressed_already_ms": ready})
    );
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let sizes = std::env::args().skip(1).map(|size| size.parse()).collect::<Result<Vec<usize>, _>>()?;
    let (layers, []) = sizes.as_chunks() else { return Err("a layer has three sizes".into()) };
    let _worker = Worker::on(Device::Cuda(0)).seed(1).sync(false).bind()?;
    if layers.is_empty() {
        MATMULS.into_iter().try_for_each(matmul)?;
    }
    Ok(if layers.is_empty() { &LAYERS } else { layers }.iter().copied().try_for_each(layer)?)
}
