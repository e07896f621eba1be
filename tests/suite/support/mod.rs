//! What the tests share: running one body on every device, and holding a stream up.

#[macro_use]
pub mod check;
pub mod buffers;
pub mod child;
pub mod fixture;
#[cfg(target_env = "gnu")]
pub mod growth;
pub mod reference;
pub mod warnings;

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use hotloop_hl::cuda::{Args, Grid};
use hotloop_hl::{Access, Device, Stream, Worker, WorkerGuard};
use parking_lot::RwLock;

/// The result of a test body.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Makes a CPU test and a GPU test of each function. The body runs as a seeded, strict worker on the device.
///
/// Write `alone` first where other tests on the GPU would disturb them: counting memory, or using most of it.
macro_rules! on_each_device {
    (@tests $cuda:ident $alone:literal $(fn $name:ident($device:pat_param) $body:block)+) => {$(
        mod $name {
            #[allow(unused_imports)]
            use super::*;

            fn body($device: hotloop_hl::Device) -> $crate::support::Outcome {
                $body
                Ok(())
            }

            #[test]
            fn cpu() {
                $crate::support::on_cpu(body);
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn $cuda() {
                $crate::support::on_gpu($alone, body);
            }
        }
    )+};
    (alone $($tests:tt)+) => { on_each_device!(@tests cuda_alone true $($tests)+); };
    ($($tests:tt)+) => { on_each_device!(@tests cuda false $($tests)+); };
}

/// A CPU device that no other test uses, so that its memory counts are this test's own.
pub fn fresh_cpu() -> Device {
    static NEXT: AtomicU32 = AtomicU32::new(100);
    Device::Cpu(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Runs `body` as a worker on a CPU device of its own.
pub fn on_cpu(body: impl FnOnce(Device) -> Outcome) {
    as_worker(fresh_cpu(), body);
}

/// Runs `body` as a worker on the first GPU; with `alone`, while no other test uses it.
pub fn on_gpu(alone: bool, body: impl FnOnce(Device) -> Outcome) {
    static GPU: RwLock<()> = RwLock::new(());
    let _turn = if alone { (Some(GPU.write()), None) } else { (None, Some(GPU.read())) };
    as_worker(Device::Cuda(0), body);
}

fn as_worker(device: Device, body: impl FnOnce(Device) -> Outcome) {
    let _worker = Worker::on(device).seed(1).poison(true).strict(true).bind().unwrap();
    body(device).unwrap();
    Worker::synchronize().unwrap();
}

/// Whether the tests run under a sanitizer, and so should take their small cases.
pub fn is_brief() -> bool {
    std::env::var_os("HOTLOOP_BRIEF").is_some()
}

/// Lets the calling test take fallbacks, which are otherwise errors, until the guard is dropped.
pub fn with_fallbacks() -> hotloop_hl::Result<WorkerGuard> {
    Worker::inherited().strict(false).bind()
}

/// Queues work that keeps `stream` busy for `milliseconds`.
pub fn delay(stream: &Stream, milliseconds: u64) -> Outcome {
    const SPIN: &str = r#"extern "C" __global__ void spin(unsigned long long nanoseconds) {
        unsigned long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); while (now - start < nanoseconds);
    }"#;
    let Some(gpu) = stream.gpu() else {
        let sleep = move |_: &_| std::thread::sleep(Duration::from_millis(milliseconds));
        return Ok(stream.launch_cpu(Access::default(), false, sleep)?);
    };
    let (kernel, grid) = (gpu.kernel(SPIN, "spin")?, Grid::linear(1, 1)?);
    let mut args = Args::new();
    args.words([milliseconds * 1_000_000]);
    // SAFETY: the argument matches, and the kernel touches no memory.
    Ok(stream.launch_cuda(Access::default(), |launcher| unsafe { launcher.launch(kernel, grid, &args) })?)
}

/// The text of the error that `result` must be.
#[track_caller]
pub fn error_text<T>(result: hotloop_hl::Result<T>) -> String {
    match result {
        Ok(_) => panic!("expected an error"),
        Err(error) => error.to_string(),
    }
}

/// Asserts that `result` is an error whose text holds each of `parts`.
#[track_caller]
pub fn assert_fails<T>(result: hotloop_hl::Result<T>, parts: &[&str]) {
    let text = error_text(result);
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

/// Whether the passes give the worker's device our GEMM.
pub fn has_our_gemm() -> hotloop::Result<bool> {
    Ok(Worker::stream()?.gpu().is_none_or(|gpu| gpu.target().architecture == 90))
}
