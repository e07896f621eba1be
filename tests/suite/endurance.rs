//! Long runs leave memory flat.
#![cfg(target_env = "gnu")]

use std::thread;

use hotloop::data::{Dataset, Loader};
use hotloop::models::{Cnn, Mlp};
use hotloop::{
    AdamW, CpuThreads, DType, Device, Params, Precision, Priority, Result, Step, Stream, Tensor, Worker,
};
use hotloop_hl::HostBuffer;

use crate::support::Outcome;
use crate::support::child::in_child;
use crate::support::growth::{KIB, assert_flat};

fn training(params: &Params, model: impl Fn(&Tensor) -> Result<Tensor> + Send + 'static) -> Step<'static, 2> {
    let adamw = AdamW::new(params);
    Step::new(move |[inputs, labels]| {
        let loss = model(inputs)?.cross_entropy(labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    })
}

fn steps(device: Device, widths: &[usize], batch: usize, counts: [usize; 2]) -> Outcome {
    let _worker = Worker::on(device).seed(1).bind()?;
    let params = Params::new(Precision::best_for(device)?);
    let mlp = Mlp::new(params.clone(), widths)?;
    let mut step = training(&params, move |inputs| mlp.forward(inputs));
    // Five batches, so that each measure falls at the end of an epoch.
    let labels = Vec::from_iter((0..5 * batch as i64).map(|index| index % 10));
    let inputs = Tensor::normal([labels.len(), widths[0]], 0.0, 1.0)?;
    let mut loader =
        Loader::new(&Dataset::new(&inputs, &Tensor::from_slice(&labels, [labels.len()])?)?, batch)?;
    let mut losses = [f32::NAN; 2];
    // The smallest block that `malloc` gives has 32 bytes, so one of those in each step is over the slack.
    assert_flat("steps", device, counts, [2048 * KIB, 112 * KIB, 0, 0, 1, 0], |index| {
        let loss = step.run(loader.next().ok_or("the loader has ended")??)?;
        if index.is_multiple_of(1000) {
            losses[usize::from(!losses[0].is_nan())] = loss.item()?;
        }
        Ok(())
    })?;
    assert!(losses[1] < losses[0], "the loss went from {} to {}", losses[0], losses[1]);
    Ok(())
}

/// A new thread becomes a worker, uploads on a second stream, records a step and runs it twice. All is then dropped.
fn round(device: Device, index: usize, convolves: bool) -> Outcome {
    let mut worker = Worker::on(device).seed(1).sync(index.is_multiple_of(2));
    if index.is_multiple_of(3) {
        worker = worker.priority(Priority::High).cpu_threads(CpuThreads::Private(2));
    }
    let _worker = worker.bind()?;
    let inputs = {
        let _side = Worker::use_stream(&Stream::new(device)?);
        let mut pixels = HostBuffer::from_bytes(device, &Vec::from_iter(0..=255))?;
        Tensor::from_host(&mut pixels, DType::U8, [4, 1, 8, 8])?.cast(DType::F32)?.div(255.0)?
    };
    let (params, labels) =
        (Params::new(Precision::best_for(device)?), Tensor::from_slice(&[0i64, 1, 2, 3], [4])?);
    let mut step = if convolves {
        let cnn = Cnn::new(params.clone(), &[1, 8, 8], 4)?;
        training(&params, move |inputs| cnn.forward(inputs))
    } else {
        let mlp = Mlp::new(params.clone(), &[64, 16, 4])?;
        training(&params, move |inputs| mlp.forward(inputs))
    };
    let [first, second] = [step.run([&inputs, &labels])?, step.run([&inputs, &labels])?];
    assert_ne!(first.item::<f32>()?, second.item::<f32>()?);
    Ok(())
}

fn rounds(device: Device, convolves: bool, counts: [usize; 2]) -> Outcome {
    let slack = [4096 * KIB, 16 * KIB + 16 * counts[1] as i64, 0, 0, 0, 0];
    assert_flat(if convolves { "rounds with cuDNN" } else { "rounds" }, device, counts, slack, |index| {
        thread::spawn(move || round(device, index, convolves)).join().unwrap()
    })?;
    device.release_cached_memory()?;
    assert_eq!(device.memory()?.reserved, 0);
    Ok(())
}

#[test]
fn steps_leave_memory_flat_on_a_cpu() -> Outcome {
    in_child(|_| Ok(()), |_| steps(Device::CPU, &[4, 4, 10], 4, [500, 4000]))
}

#[test]
fn workers_that_come_and_go_leave_memory_flat_on_a_cpu() -> Outcome {
    in_child(|_| Ok(()), |_| rounds(Device::CPU, false, [12, 100]))
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn steps_leave_memory_flat_on_a_gpu() -> Outcome {
    steps(Device::Cuda(0), &[784, 1024, 1024, 10], 256, [5000, 200_000])
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn workers_that_come_and_go_leave_memory_flat_on_a_gpu() -> Outcome {
    rounds(Device::Cuda(0), false, [100, 6000])
}

#[test]
#[ignore = "needs an NVIDIA GPU to itself"]
fn workers_that_convolve_leave_memory_flat_on_a_gpu() -> Outcome {
    // The warm-up makes as many of cuDNN's handles as are kept.
    rounds(Device::Cuda(0), true, [40, 100])
}
