//! What only a GPU has: CUPTI and its absence, other code's graphs, and pageable copies.

use std::ffi::c_void;

use hotloop::hl::library::Library;
use hotloop::hl::{Access, Buffer};
use hotloop::profile::{Cause, Profiler};
use hotloop::{Device, Step, Tensor, Worker};
use hotloop_hl::cuda::{Args, Graph, Grid};
use hotloop_hl::hooks;
use hotloop_hl::trace::Operation;

use super::causes::main_cause;
use super::{Trace, alone, profiled, trainer};
use crate::support::{Outcome, delay};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn events_stand_in_on_cuda_while_another_tool_holds_cupti() -> Outcome {
    type Callback = extern "C" fn(*mut c_void, u32, u32, *const c_void);
    type Subscribe = unsafe extern "C" fn(*mut *mut c_void, Callback, *mut c_void) -> i32;
    extern "C" fn ignore(_: *mut c_void, _: u32, _: u32, _: *const c_void) {}
    alone(|_| {
        let _worker = Worker::on(Device::Cuda(0)).sync(false).bind()?;
        // SAFETY: that is the function's signature, and the result has a valid place.
        let status = unsafe {
            let subscribe: Subscribe =
                Library::Cupti.load()?.symbol("cuptiSubscribe").ok_or("no function")?;
            subscribe(&mut std::ptr::null_mut(), ignore, std::ptr::null_mut())
        };
        assert_eq!(status, 0);
        let (mut step, batch) = trainer("dense")?;
        let train =
            |_| delay(&Worker::stream()?, 50).and_then(|()| Ok(step.run(batch.each_ref()).map(drop)?));
        let (profile, device) = profiled(Profiler::new().skip(1).take(4), || (0..6).try_for_each(train))?;
        assert!(
            profile.to_string().contains("come from events") && profile.notes()[0].contains("another tool")
        );
        let row = |name: &str| device.operations.iter().find(|row| row.name == name || row.layer == name);
        assert!(row("task").is_some_and(|row| row.calls == 4 && row.time_ms >= 199.0));
        assert!(row("blocks.*.dense").is_some_and(|row| row.calls == 8 && row.time_ms > 0.0));
        Ok(())
    })
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn other_codes_graph_on_cuda_appears_under_its_kernels_names() -> Outcome {
    const SOURCE: &str = r#"extern "C" __global__ void count(unsigned char *total) { ++*total; }"#;
    alone(|folder| {
        let _worker = Worker::on(Device::Cuda(0)).bind()?;
        let stream = Worker::stream()?;
        let (gpu, total) = (stream.gpu().ok_or("no GPU")?, Buffer::zeroed(&stream, 1)?);
        let (kernel, grid, mut args) = (gpu.kernel(SOURCE, "count")?, Grid::linear(1, 1)?, Args::new());
        args.address(total.address());
        // SAFETY: the argument matches.
        let mut graph = Graph::capture(gpu, |launcher| unsafe { launcher.launch(kernel, grid, &args) })?;
        for round in 1..=2 {
            let access = Access { reads: &[], writes: &[&total] };
            // SAFETY: the access names the graph's buffer.
            let replay = |_| Ok(stream.launch_cuda(access, |launcher| unsafe { graph.launch(launcher) })?);
            let (profile, _) = profiled(Profiler::new(), || (0..3).try_for_each(replay))?;
            assert_eq!(Trace::of(&profile, folder)?.with(&[("cat", "kernel"), ("name", "count")]).len(), 3);
            let mut seen = [0];
            stream.read(&total, 0, &mut seen)?;
            assert_eq!(seen, [3 * round]);
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_pageable_copy_on_cuda_is_named() -> Outcome {
    alone(|_| {
        let _worker = Worker::on(Device::Cuda(0)).bind()?;
        let (stream, mut host) = (Worker::stream()?, vec![0u8; 1 << 20]);
        let buffer = Buffer::zeroed(&stream, host.len())?;
        // As other code would, straight through the driver.
        let copy = || {
            let (access, to) =
                (Access { reads: &[&buffer], writes: &[] }, host.as_mut_ptr().expose_provenance());
            // SAFETY: both ranges are valid, and the driver is done with pageable memory when it returns.
            Ok(stream
                .launch_cuda(access, |launcher| unsafe { launcher.copy(buffer.address(), to, host.len()) })?)
        };
        let (cause, ms) = main_cause(super::causes::overlapping(copy))?;
        assert!(cause == Cause::PageableCopy && ms > 10.0);
        Ok(())
    })
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_librarys_own_thread_on_cuda_launches_for_its_caller() -> Outcome {
    alone(|_| {
        let stream = hotloop::Stream::new(Device::Cuda(0))?;
        let elsewhere = || std::thread::scope(|scope| scope.spawn(|| delay(&stream, 1)).join().unwrap());
        let (_, device) = profiled(Profiler::new(), || {
            let _operation = Operation { name: "exchange".into(), ..Operation::default() }.enter();
            let delegation = hooks::delegate(stream.gpu().ok_or("no GPU")?);
            elsewhere()?;
            drop(delegation);
            elsewhere()
        })?;
        let mut rows = Vec::from_iter(device.operations.iter().map(|row| (row.name.as_str(), row.calls)));
        rows.sort_unstable();
        assert_eq!(rows, [("exchange", 1), ("spin", 1)]);
        Ok(())
    })
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn kernels_on_cuda_that_wait_for_one_another_share_no_time() -> Outcome {
    alone(|folder| {
        let _worker = Worker::on(Device::Cuda(0)).sync(false).bind()?;
        let x = Tensor::normal([4096, 4096], 0.0, 1.0)?;
        let mut step = Step::new(|[x]| x.sum_keepdim(0)?.add(x)?.softmax(1)?.sum());
        let replay = |_| Ok(step.run([&x]).map(drop)?);
        let (profile, device) = profiled(Profiler::new().skip(2).take(4), || (0..7).try_for_each(replay))?;
        let trace = Trace::of(&profile, folder)?;
        assert!(trace.with(&[("cat", "kernel")]).len() >= 4 * 3);
        for name in device.operations.iter().map(|row| &row.name) {
            let rows = device.operations.iter().filter(|row| row.name == *name);
            let slices = [
                trace.with(&[("cat", "kernel"), ("name", name)]),
                trace.with(&[("cat", "copy"), ("name", name)]),
            ];
            let whole_us: f64 = slices.concat().iter().filter_map(|slice| slice["dur"].as_f64()).sum();
            let own_us: f64 = rows.map(|row| 1e3 * row.time_ms).sum();
            assert!(
                own_us > 0.0 && (own_us - whole_us).abs() < 0.1,
                "{name} has {own_us} of its {whole_us} us"
            );
        }
        Ok(())
    })
}
