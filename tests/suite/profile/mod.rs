//! The profiler. A process has one session, so each test runs in a process of its own.

mod causes;
mod gpu;
mod ranks;
mod report;
mod session;

use std::path::Path;

use hotloop::profile::{DeviceSummary, Profile, Profiler};
use hotloop::{AdamW, DType, Linear, Params, Precision, Step, Tensor};
use serde_json::Value;

use crate::support::Outcome;
use crate::support::child::in_child;

/// It would end a string, a line, a script and a comment.
const AWKWARD: &str = "a \"b\" \\ c\n</script><!--<img src=x>";

fn alone(body: impl FnOnce(&Path) -> Outcome) -> Outcome {
    in_child(|_| Ok(()), body)
}

/// The profile of `body`, and its only device.
fn profiled(settings: Profiler, body: impl FnOnce() -> Outcome) -> Outcome<(Profile, DeviceSummary)> {
    let session = settings.start()?;
    body()?;
    let profile = session.finish()?;
    println!("{profile:#}");
    let [device] = profile.devices() else { return Err(format!("expected one device in {profile}").into()) };
    let (device, idle) = (device.clone(), device.idle.iter().map(|idle| idle.idle_ms).sum::<f64>());
    assert!((device.busy_ms + idle - profile.elapsed_ms()).abs() < 1e-3, "{profile}");
    Ok((profile, device))
}

/// The events of a trace.
struct Trace(Vec<Value>);

impl Trace {
    fn of(profile: &Profile, folder: &Path) -> Outcome<Trace> {
        profile.write(folder)?;
        Trace::read(folder)
    }

    fn read(folder: &Path) -> Outcome<Trace> {
        let mut file: Value = serde_json::from_slice(&std::fs::read(folder.join("trace.json"))?)?;
        Ok(Trace(serde_json::from_value(file["traceEvents"].take())?))
    }

    /// Those with each of these fields. A name that is no field is looked up among the arguments.
    fn with(&self, fields: &[(&str, &str)]) -> Vec<&Value> {
        let has =
            |event: &Value, (name, value): (&str, &str)| event[name] == value || event["args"][name] == value;
        self.0.iter().filter(|event| fields.iter().all(|&field| has(event, field))).collect()
    }
}

/// A training step of two layers, `blocks.0.LAYER` and `blocks.1.LAYER`, that are 64 wide; and its batch of 32.
fn trainer(layer: &str) -> Outcome<(Step<'static, 2>, [Tensor; 2])> {
    let params = Params::new(Precision::F32);
    let block = |index: usize| Linear::new(params.at("blocks").at(index).at(layer), 64, 64);
    let (first, second) = (block(0)?, block(1)?);
    let adamw = AdamW::new(&params);
    let step = Step::new(move |[inputs, labels]| {
        let loss = second.forward(&first.forward(inputs)?.tanh()?)?.cross_entropy(labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });
    Ok((step, [Tensor::normal([32, 64], 0.0, 1.0)?, Tensor::uniform([32], 0.0, 60.0)?.cast(DType::I64)?]))
}
