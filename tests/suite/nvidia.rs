//! The rules of NVIDIA's libraries: their threads, captures, grids, and the cards that kernels compile for.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use hotloop::sparse::{Pruning, SparseMatrix};
use hotloop::{
    AdamW, Attention, BatchNorm2d, ConvOptions, DType, Params, Precision, Result, Step, Tensor, Worker,
};
use hotloop_hl::cuda::{Graph, Launcher, compile};
use hotloop_hl::{Access, Buffer, Stream, error};

use crate::support::buffers::holds_only;
use crate::support::check::with_slope;
use crate::support::{Outcome, assert_fails, on_cpu, on_gpu};

#[track_caller]
fn assert_all(tensor: &Tensor, expected: f32) {
    let ends = [tensor.min(), tensor.max()].map(|end| end.unwrap().item::<f32>().unwrap());
    assert_eq!(ends, [expected; 2], "{tensor:?}");
}

/// Captures a fill of ones that goes on with `rest`, and replays it.
fn capture_fill(stream: &Stream, rest: impl FnOnce() -> Result<()>) -> Outcome<bool> {
    let (gpu, buffer) = (stream.gpu().ok_or("no GPU")?, Buffer::zeroed(stream, 8)?);
    // SAFETY: the range is the buffer's, which the replay's access names.
    let fill = |launcher: &Launcher| unsafe { launcher.fill_bytes(buffer.address(), 8, 1) };
    let mut graph = Graph::capture(gpu, |launcher| fill(launcher).and_then(|()| rest()))?;
    // SAFETY: as above.
    stream.launch_cuda(Access { reads: &[], writes: &[&buffer] }, |launcher| unsafe {
        graph.launch(launcher)
    })?;
    holds_only(stream, &buffer, 1)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_capture_that_fails_or_panics_is_ended_on_cuda() {
    on_gpu(false, |device| {
        let stream = Worker::stream()?;
        let failure = capture_fill(&stream, || Err(error!(Invalid, "on purpose"))).unwrap_err();
        assert!(failure.to_string().contains("on purpose"), "{failure}");
        assert!(catch_unwind(AssertUnwindSafe(|| capture_fill(&stream, || panic!("on purpose")))).is_err());
        // The driver refuses this while any capture is open.
        device.synchronize()?;
        assert!(capture_fill(&stream, || Ok(()))?);
        Ok(())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU and cuDNN"]
fn short_lived_workers_use_cudnn_beside_captures_and_keep_memory_flat_on_cuda_alone() {
    on_gpu(true, |device| {
        let (images, weight) =
            (Tensor::ones([2, 16, 6, 6], DType::Bf16)?, Tensor::ones([16, 16, 3, 3], DType::Bf16)?);
        let heads = Tensor::ones([1, 2, 64, 16], DType::Bf16)?;
        let round = || -> Outcome {
            let _worker = Worker::on(device).bind()?;
            assert_all(&Attention::new().forward(&heads, &heads, &heads)?, 1.0);
            assert_all(&images.conv2d(&weight, None, ConvOptions::new())?, 144.0);
            Ok(())
        };
        let rounds = || -> Outcome<usize> {
            (0..40).try_for_each(|_| round())?;
            let before = device.memory()?.free.ok_or("no count")?;
            (0..200).try_for_each(|_| round())?;
            Ok(before.saturating_sub(device.memory()?.free.ok_or("no count")?))
        };
        round()?;
        let lost = thread::scope(|scope| -> Outcome<usize> {
            let (workers, stream) = (scope.spawn(rounds), Worker::stream()?);
            let pause = || {
                thread::sleep(Duration::from_millis(2));
                Ok(())
            };
            while !workers.is_finished() {
                assert!(capture_fill(&stream, pause)?);
            }
            workers.join().unwrap()
        })?;
        assert!(lost <= 4 << 20, "the device lost {lost} bytes");
        Ok(())
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU and cuSPARSELt"]
fn threads_make_share_and_drop_sparse_plans_on_cuda() {
    on_gpu(false, |device| {
        let work = |thread: usize| -> Outcome {
            let _worker = Worker::on(device).bind()?;
            for round in 0..12 {
                let ones = Tensor::ones([32 * (1 + (thread + round) % 6), 64], DType::Bf16)?;
                let sparse = SparseMatrix::compress(&SparseMatrix::prune(&ones, Pruning::Tile)?)?;
                let bias = Tensor::ones(&ones.shape()[..1], DType::Bf16)?.mul(thread as f64)?;
                let mut step = Step::new(|[x]| sparse.linear(x, Some(&bias)));
                let x = Tensor::ones([16, 64], DType::Bf16)?;
                for product in [sparse.linear(&x, Some(&bias))?, step.run([&x])?] {
                    assert_all(&product, 32.0 + thread as f32);
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..8).map(|thread| scope.spawn(move || work(thread))));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })
    });
}

/// Two of a grid's axes hold at most 65,535 blocks, and a library chooses what goes on them.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn sizes_past_a_grids_axis_work_in_the_libraries_on_cuda() {
    on_gpu(false, |_| {
        const MANY: usize = 65_600;
        let ones = |shape: &[usize]| Tensor::ones(shape, DType::Bf16);
        let (tall, square) = (ones(&[MANY * 256, 16])?, ones(&[16, 16])?);
        assert_all(&tall.matmul(&square)?, 16.0);
        assert_all(&square.matmul(&tall.t()?)?, 16.0);

        let weight = ones(&[16, 16, 2, 2])?;
        let convolve = |x: &Tensor| x.conv2d(&weight, None, ConvOptions::new());
        let [output, gradient] = with_slope(&ones(&[MANY, 16, 2, 2])?, convolve)?;
        assert_all(&output, 64.0);
        assert_all(&gradient, 16.0);

        for shape in [[MANY, 1, 2, 8], [1, MANY, 2, 8]] {
            let zeros = Tensor::zeros(shape, DType::Bf16)?;
            for result in
                with_slope(&ones(&shape)?, |values| Attention::new().forward(&zeros, &zeros, values))?
            {
                assert_all(&result, 1.0);
            }
        }
        Ok(())
    });
}

/// Compiles a training step that has a kernel of most families.
fn compile_training(architecture: u32) -> Result<()> {
    let params = Params::new(Precision::Bf16);
    let weight = params.param("weight", || Tensor::ones([8, 1, 3, 3], DType::F32))?;
    let (norm, adamw) = (BatchNorm2d::new(params.at("norm"), 8)?, AdamW::new(&params).clip_norm(1.0));
    let mut step = Step::new(|[images, labels]| {
        let features = norm.forward(&images.conv2d(&weight.value()?, None, ConvOptions::new())?)?;
        let rows = features.avg_pool2d(2)?.flatten(1)?.layer_norm(None, None, 1e-5)?.softmax(1)?;
        let logits = rows.gather_rows(labels)?.dropout(0.5)?.cumsum(1)?;
        adamw.update(logits.cross_entropy(labels)?.backward()?)?;
        Ok(logits.top_k(1, 2)?.1)
    });
    step.compile_for([Tensor::ones([4, 1, 6, 6], DType::Bf16)?, Tensor::ones([4], DType::I64)?], architecture)
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_for_a_card_with_no_bf16() {
    on_cpu(|_| Ok(compile_training(75)?));
}

#[test]
fn a_card_that_is_too_old_is_named() {
    on_cpu(|_| {
        assert_fails(compile_training(61), &["compute capability 7.0", "6.1"]);
        Ok(())
    });
}

/// A driver refuses PTX from a compiler that is newer than itself, but takes its machine code.
#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_gives_machine_code_and_not_ptx() -> Outcome {
    assert!(compile(r#"extern "C" __global__ void nothing() {}"#, 80)?.starts_with(b"\x7FELF"));
    Ok(())
}
