//! How the time to record and compile a step grows with its length. It fails if ten times the layers take more than
//! twelve times as long.
//!
//! Each time is the least of five processes. In one process, `malloc` would charge a recording for the last one's frees.
//!
//!     cargo run --release --example compile-cost [cpu|cuda]

use std::process::{Command, ExitCode};
use std::time::Instant;

use hotloop::{AdamW, DType, LayerNorm, Linear, Params, Pass, Precision, Result, Step, Tensor, Worker};

const WIDTH: usize = 16;
const MOST_GROWTH: f64 = 12.0;

/// The seconds that `prepare` takes for a residual network, and the operations that it records. With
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
    // The weights are still being initialised on another thread.
    Worker::synchronize()?;
    let (mut timed, start) = (step(), Instant::now());
    timed.prepare(inputs.each_ref())?;
    let seconds = start.elapsed().as_secs_f64();
    let recorded =
        Pass::ALL.iter().fold(step(), |step, &pass| step.pass(pass, false)).listing(inputs.each_ref())?;
    Ok((seconds, recorded.matches(" = ").count()))
}

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// What [`compile`] gives in a process of its own.
fn in_child(device: &str, layers: usize, supervised: bool) -> Outcome<(f64, usize)> {
    let arguments = [device.to_owned(), layers.to_string(), supervised.to_string()];
    Ok(serde_json::from_slice(&Command::new(std::env::current_exe()?).args(arguments).output()?.stdout)?)
}

fn main() -> Outcome<ExitCode> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let device = arguments.first().map_or("cpu", String::as_str);
    let _worker = Worker::on(device.parse()?).sync(false).bind()?;
    if let [_, layers, supervised] = &arguments[..] {
        // What a process does only once would flatter the growth.
        compile(2, supervised.parse()?)?;
        println!("{}", serde_json::to_string(&compile(layers.parse()?, supervised.parse()?)?)?);
        return Ok(ExitCode::SUCCESS);
    }
    let mut status = ExitCode::SUCCESS;
    println!("losses      layers  operations  seconds  growth");
    for (name, supervised, smallest) in [("one", false, 60), ("each layer", true, 40)] {
        let mut before = None;
        for layers in [smallest, 10 * smallest, 100 * smallest] {
            let runs = (0..5).map(|_| in_child(device, layers, supervised)).collect::<Outcome<Vec<_>>>()?;
            let (seconds, operations) =
                (runs.iter().map(|run| run.0).fold(f64::INFINITY, f64::min), runs[0].1);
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
