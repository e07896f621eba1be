//! Allocations that fail, each in its turn, and a kernel that crashes.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use hotloop::custom::{CustomOp, Launch};
use hotloop::{
    AdamW, Conv2d, ConvOptions, DType, Device, Dropout, ErrorKind, Execution, LayerNorm, Linear, Params,
    Precision, Result, Run, Step, Tensor, Worker,
};
use hotloop_hl::Shortage;

use crate::support::child::in_child;
use crate::support::{Outcome, assert_fails, on_gpu};

struct Trainer {
    params: Params,
    adamw: Arc<AdamW>,
    step: Step<'static, 2>,
    batch: [Tensor; 2],
}

impl Trainer {
    fn new(execution: Execution) -> Result<Trainer> {
        let params = Params::new(Precision::Bf16);
        let (hidden, out) =
            (Linear::new(params.at("hidden"), 16, 16)?, Linear::new(params.at("out"), 16, 3)?);
        let (norm, dropout) = (LayerNorm::new(params.at("norm"), 16)?, Dropout::new(0.25)?);
        // Its weight is stored in another order than a file has, so saving it takes memory.
        Conv2d::without_bias(params.at("unused"), 2, 2, 3, ConvOptions::new())?;
        let adamw = Arc::new(AdamW::new(&params).lr(0.01).clip_norm(1.0));
        let own = adamw.clone();
        let step = Step::new(move |[inputs, labels]| {
            let features = dropout.forward(&norm.forward(&hidden.forward(inputs)?.relu()?)?)?;
            let loss = out.forward(&features)?.cross_entropy(labels)?;
            own.update(loss.backward()?)?;
            Ok(loss)
        });
        // Transposed, so that a replay has to copy it.
        let inputs = Tensor::normal([16, 4], 0.0, 1.0)?.t()?;
        let batch = [inputs, Tensor::from_slice(&[0i64, 1, 2, 1], [4])?];
        Ok(Trainer { params, adamw, step: step.execution(execution), batch })
    }

    fn step(&mut self) -> Result<()> {
        self.step.run(self.batch.each_ref()).map(drop)
    }

    /// Takes the next step. Returns the bytes of its loss, the count of updates and the weights.
    fn next_result(&mut self) -> Result<Vec<u8>> {
        let mut tensors = vec![self.step.run(self.batch.each_ref())?, self.adamw.updates()?];
        for param in self.params.all() {
            tensors.extend([param.master()?, param.value()?]);
        }
        Ok(tensors.iter().map(Tensor::to_bytes).collect::<Result<Vec<_>>>()?.concat())
    }
}

/// One run of a test, in which these allocations will fail.
struct Attempt {
    failing: Range<usize>,
    has_struck: bool,
    has_failed: bool,
}

impl Attempt {
    /// Runs `action` with the failures. Returns none if it gave an error, which must be one of memory.
    fn run<T>(&mut self, action: impl FnOnce() -> Result<T>) -> Outcome<Option<T>> {
        let shortage = Shortage::at(Worker::device(), self.failing.clone())?;
        let result = action();
        (self.has_struck, self.has_failed) = (shortage.has_struck(), result.is_err());
        if let Err(error) = &result {
            assert!(self.has_struck && error.kind() == ErrorKind::OutOfMemory, "{:?}: {error}", self.failing);
        }
        Ok(result.ok())
    }
}

/// Runs `test` as a new worker with each allocation failing in turn: first alone, and then with all that follow.
/// It must return what it does with no failure, and leak nothing. Returns how many runs gave an error, and how many
/// got by without the memory.
fn sweep(name: &str, mut test: impl FnMut(&mut Attempt) -> Outcome<Vec<u8>>) -> Outcome<[usize; 2]> {
    let device = Worker::device();
    device.release_cached_memory()?;
    let (before, mut counts) = (device.memory()?, [0; 2]);
    let mut run = |failing: Range<usize>| -> Outcome<_> {
        let mut attempt = Attempt { failing, has_struck: false, has_failed: false };
        let worker = Worker::on(device).seed(1).poison(true).bind()?;
        let result = test(&mut attempt)?;
        Worker::synchronize()?;
        drop(worker);
        assert_eq!(device.memory()?.live, before.live, "{name} leaks at {:?}", attempt.failing);
        Ok((result, attempt))
    };
    let (expected, _) = run(usize::MAX..usize::MAX)?;
    for count in [1, usize::MAX] {
        for first in 0usize.. {
            let (result, attempt) = run(first..first.saturating_add(count))?;
            assert!(result == expected, "{name} goes wrong after failing at {:?}", attempt.failing);
            if !attempt.has_struck {
                break;
            }
            counts[usize::from(!attempt.has_failed)] += 1;
        }
    }
    // The driver's pool keeps its memory for as long as any block is left in it.
    device.release_cached_memory()?;
    assert_eq!(device.memory()?.reserved, before.reserved, "{name} leaves memory in the pool");
    println!("{name} on {device}: {} errors, and {} runs that needed no error", counts[0], counts[1]);
    Ok(counts)
}

/// The tensors of the two files that a finished run of one step leaves.
fn saved_in(folder: &Path) -> Outcome<Vec<u8>> {
    let mut tensors = Vec::new();
    for name in ["checkpoints/step-000000001.safetensors", "model.safetensors"] {
        let bytes = std::fs::read(folder.join(name))?;
        tensors.extend(&bytes[8 + u64::from_le_bytes(bytes[..8].try_into()?) as usize..]);
    }
    Ok(tensors)
}

on_each_device! {
    alone

    fn recording_and_preparing_survive_each_failed_allocation(_) {
        let [errors, absorbed] = sweep("preparing", |attempt| {
            let mut trainer = Trainer::new(Execution::Replay)?;
            attempt.run(|| trainer.step.prepare(trainer.batch.each_ref()))?;
            Ok(trainer.next_result()?)
        })?;
        assert!(errors >= 30 && absorbed == 0);
    }

    fn a_replay_that_lacks_memory_changes_nothing(_) {
        let [errors, absorbed] = sweep("a replay", |attempt| {
            let mut trainer = Trainer::new(Execution::Replay)?;
            trainer.step()?;
            // The replay has to give this tensor a copy of its own.
            let held = trainer.params.all()[0].master()?;
            attempt.run(|| trainer.step())?.map_or_else(|| trainer.step(), Ok)?;
            Ok([trainer.next_result()?, held.to_bytes()?].concat())
        })?;
        assert!(errors >= 6 && absorbed == 0);
    }

    fn an_eager_step_that_lacks_memory_changes_no_weight_or_count(_) {
        // The first step also makes the optimizer's state.
        let [errors, absorbed] = sweep("an eager step", |attempt| {
            let mut trainer = Trainer::new(Execution::Eager)?;
            let generator = Worker::generator();
            if attempt.run(|| trainer.step())?.is_none() {
                // What ran before the failure has drawn its numbers.
                Worker::set_generator(generator);
                trainer.step()?;
            }
            Ok(trainer.next_result()?)
        })?;
        assert!(errors >= 80 && absorbed == 0);
    }

    fn a_save_that_lacks_memory_fails_or_writes_the_same_files(_) {
        let [errors, absorbed] = sweep("a save", |attempt| {
            let (mut trainer, folder) = (Trainer::new(Execution::Replay)?, tempfile::tempdir()?);
            let (params, adamw) = (trainer.params.clone(), trainer.adamw.clone());
            let begin = || -> Result<Run> {
                let mut run = Run::of(&params, &*adamw).steps(1).out(folder.path()).resume(true).start()?;
                run.next_step().map(|_| run)
            };
            let run = begin()?;
            trainer.step()?;
            if attempt.run(|| run.finish())?.is_none() {
                begin()?.finish()?;
            }
            Ok([saved_in(folder.path())?, trainer.next_result()?].concat())
        })?;
        assert!(errors >= 2 && absorbed >= 1);
    }
}

/// A matmul's trials run once for each shape, so each attempt has another. Small integers keep all results exact.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_trials_of_a_matmul_survive_each_failed_allocation_alone() {
    on_gpu(true, |_| {
        let mut rows = 512;
        let [errors, _] = sweep("a matmul's trials", |attempt| {
            rows += 8;
            let inputs = [Tensor::ones([rows, 64], DType::Bf16)?, Tensor::ones([64, 256], DType::Bf16)?];
            let mut step = Step::new(|[left, right]| left.matmul(right)?.relu());
            attempt.run(|| step.prepare(inputs.each_ref()))?;
            let product = step.run(inputs.each_ref())?.to_vec::<f32>()?;
            assert!(product == vec![64.0; rows * 256]);
            Ok(Vec::new())
        })?;
        assert!(errors >= 2);
        Ok(())
    });
}

fn crash(device: Device) -> Outcome {
    const SOURCE: &str = r#"extern "C" __global__ void stray(const float *in, float *out) {
        out[1ll << 44] = in[0];
    }"#;
    let _worker = Worker::on(device).seed(1).bind()?;
    let mut trainer = Trainer::new(Execution::Replay)?;
    trainer.step()?;
    let op = CustomOp::new("stray", |_| Ok(vec![(DType::F32, vec![1])]));
    // SAFETY: the kernel breaks its promise on purpose, at an address that nothing maps, in a process of its own.
    let op = unsafe { op.cuda(SOURCE, |_| Launch::threads(1)) };
    let mut step = Step::new(|[values]| Tensor::custom::<1>(&op, &[&values.exp()?])?[0].sqrt())
        .execution(Execution::Stepwise);
    let crashed = step.run([Tensor::ones([4], DType::F32)?]);
    assert_fails(
        crashed,
        &["stray: ", "CUDA_ERROR_ILLEGAL_ADDRESS", "cannot use the GPU again", "failures.rs"],
    );
    assert_fails(trainer.next_result(), &["CUDA_ERROR_ILLEGAL_ADDRESS"]);

    let _on_the_cpu = Worker::on(Device::CPU).bind()?;
    Ok(Trainer::new(Execution::Replay)?.step()?)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_kernel_that_crashes_is_named_and_the_process_exits_cleanly_alone() -> Outcome {
    in_child(|_| Ok(()), |_| crash(Device::Cuda(0)))
}
