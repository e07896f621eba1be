//! How the time to record and compile a step grows with its length. It fails if ten times the layers take more than
//! twelve times as long.
//!
//!     cargo run --release --example compile-cost [cpu|cuda]

use std::process::ExitCode;
use std::time::Instant;

use hotloop::{
    AdamW, DType, Device, LayerNorm, Linear, Params, Pass, Precision, Result, Step, Tensor, Worker,
};

const WIDTH: usize = 16;
const MOST_GROWTH: f64 = 12.0;

/// The least seconds that `prepare` takes for a residual network, and the operations that it records. With
/// `supervised`, each layer has a loss of its own.
fn compile(layers: usize, supervised: bool) -> Result<(f64, usize)> {
    let params = Params::new(Precision::Bf16);
    let layer = |index| {
        Ok((
            LayerNorm::new(params.at(index).at("norm"), WIDTH)?,
            Linear::new(params.at(index), WIDTH, WIDTH)?,
        ))
    };
    let (model, adamw) =
        ((0..layers).map(layer).collect::<Result<Vec<_>>>()?, AdamW::new(&params).clip_norm(1.0));
    let step = || {
        let step = Step::new(|[x, labels]| {
            let (mut x, mut loss) = (x.clone(), Tensor::zeros([], DType::F32)?);
            for (norm, linear) in &model {
                x = x.add(linear.forward(&norm.forward(&x)?)?.gelu_tanh()?)?;
                if supervised {
                    loss = loss.add(x.cross_entropy(labels)?)?;
                }
            }
            adamw.update(loss.add(x.cross_entropy(labels)?)?.backward()?)
        });
        // A CPU then does a GPU's work on the list too.
        Pass::ALL.iter().fold(step, |step, &pass| step.pass(pass, true))
    };
    let inputs = [Tensor::zeros([32, WIDTH], DType::Bf16)?, Tensor::zeros([32], DType::I64)?];
    let recorded =
        Pass::ALL.iter().fold(step(), |step, &pass| step.pass(pass, false)).listing(inputs.each_ref())?;
    let mut least = f64::INFINITY;
    for _ in 0..5 {
        let (mut step, start) = (step(), Instant::now());
        step.prepare(inputs.each_ref())?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    Ok((least, recorded.matches(" = ").count()))
}

fn main() -> Result<ExitCode> {
    let device = std::env::args().nth(1).map_or(Ok(Device::CPU), |name| name.parse())?;
    let _worker = Worker::on(device).sync(false).bind()?;
    let mut status = ExitCode::SUCCESS;
    println!("losses      layers  operations  seconds  growth");
    for (name, supervised, smallest) in [("one", false, 60), ("each layer", true, 40)] {
        let mut before = None;
        for layers in [smallest, 10 * smallest, 100 * smallest] {
            let (seconds, operations) = compile(layers, supervised)?;
            let growth = before.replace(seconds).map(|before: f64| seconds / before);
            let shown = growth.map_or(String::new(), |growth| format!("{growth:.1}"));
            println!("{name:10}  {layers:6}  {operations:10}  {seconds:7.4}  {shown:>6}");
            if growth.is_some_and(|growth| growth > MOST_GROWTH) {
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
