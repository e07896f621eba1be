//! An operation of your own, in one file: its shape rule, a CPU closure, CUDA source and its gradient.
//!
//! `cargo run --release --example custom_op`

use hotloop::custom::{CustomOp, Launch};
use hotloop::{DType, Error, ErrorKind, Params, Precision, Result, Sgd, Step, Tensor};

const SOURCE: &str = r#"
extern "C" __global__ void distances(const float *a, const float *b, float *out, long long m, long long n, long long width) {
    long long pair = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (pair >= m * n) return;
    float total = 0;
    for (long long k = 0; k < width; k++) {
        float difference = a[pair / n * width + k] - b[pair % n * width + k];
        total += difference * difference;
    }
    out[pair] = total;
}"#;

/// The squared distance from each of `[m, width]` points to each of `[n, width]` others, without the
/// `[m, n, width]` tensor of differences.
pub fn distances(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let op = CustomOp::new("distances", |inputs| match (inputs[0].dims()?, inputs[1].dims()?) {
        ([m, width], [n, other]) if width == other => Ok(vec![(DType::F32, vec![m, n])]),
        _ => Err(Error::new(ErrorKind::Invalid, "the points differ in width")),
    })
    .cpu(|operands| {
        let (a, b) = (operands.input::<f32>(0)?, operands.input::<f32>(1)?);
        let (n, width) = (operands.shape(1)?[0], operands.shape(1)?[1]);
        for (pair, out) in operands.output::<f32>(0)?.iter_mut().enumerate() {
            *out = (0..width).map(|k| (a[pair / n * width + k] - b[pair % n * width + k]).powi(2)).sum();
        }
        Ok(())
    });
    // SAFETY: the inputs are cast to f32 below, and each thread reads one row of each and writes its own element.
    let op = unsafe {
        op.cuda(SOURCE, |inputs| {
            let (m, n, width) = (inputs[0].shape()[0], inputs[1].shape()[0], inputs[1].shape()[1]);
            Launch::threads(m * n).int(m as i64).int(n as i64).int(width as i64)
        })
    };

    let (a, b) = (a.cast(DType::F32)?, b.cast(DType::F32)?);
    let [result] = Tensor::custom(&op, &[&a, &b])?;
    Ok(result.with_gradient(&[&a, &b], |back, index| {
        let weights = if index == 0 { back.gradient.clone() } else { back.gradient.t()? };
        let (own, others) = (&back.inputs[index], &back.inputs[1 - index]);
        own.mul(weights.sum_keepdim(1)?)?.sub(weights.matmul(others)?)?.mul(2.0)
    }))
}

/// Moves two centres onto two clouds of points, around (-3, -3) and (3, 3).
fn main() -> Result<()> {
    let points =
        Tensor::concat(&[Tensor::normal([500, 2], -3.0, 0.5)?, Tensor::normal([500, 2], 3.0, 0.5)?], 0)?;
    let params = Params::new(Precision::F32);
    let centres = params.param("centres", || Tensor::from_slice(&[-0.1f32, 0.0, 0.1, 0.0], [2, 2]))?;
    let sgd = Sgd::new(&params).lr(0.2);
    let mut step = Step::new(|[points]| {
        sgd.update(distances(points, &centres.value()?)?.min_over(1)?.mean()?.backward()?)
    });
    for _ in 0..50 {
        step.run([&points])?;
    }
    println!("{:.2}", centres.value()?);
    Ok(())
}
