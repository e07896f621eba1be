//! When an operation may take a slower path: never for a lack of memory, and never on a strict worker.

use std::process::Command;

use hotloop::{ConvOptions, DType, Device, ErrorKind, Result, Tensor, Worker};
use hotloop_hl::library::Library;
use hotloop_hl::{Buffer, Error};

use crate::support::child::{Child, in_child};
use crate::support::{Outcome, assert_fails, on_cpu, on_gpu, with_fallbacks};

/// A cuDNN that runs out of memory in its first plan, and refuses all later ones.
const CUDNN: &str = "
    int cudnnGetProperty(int which, int *part) { *part = (int[]){9, 14, 0}[which]; return 0; }
    int cudnnCreate() { return 0; }
    int cudnnBackendCreateDescriptor() { static int calls; return calls++ ? 3000 : 4004; }";

fn stubs(child: &mut Child) -> Outcome {
    child.driver(&[])?;
    child.library("a/libcudnn.so.9", CUDNN)?;
    child.search(&["a"])
}

/// Made without a kernel, which the stub driver cannot run.
fn zeros(shape: [usize; 4]) -> Result<Tensor> {
    Tensor::from_slice(&vec![hotloop::bf16::ZERO; shape.iter().product()], shape)
}

#[track_caller]
fn assert_out_of_memory<T>(result: Result<T>) {
    let error = result.err().expect("expected an error");
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
}

#[test]
fn strictness_reaches_later_workers_and_the_threads_that_prepare_a_step() {
    on_cpu(|device| {
        let ask = |kind| {
            let stream = Worker::stream()?;
            std::thread::spawn(move || stream.allow_fallback(&Error::new(kind, "no plan"))).join().unwrap()
        };
        let _later = Worker::on(device).bind()?;
        assert_fails(ask(ErrorKind::Unavailable), &["a strict worker takes no fallback: no plan"]);
        let _lenient = with_fallbacks()?;
        assert_out_of_memory(ask(ErrorKind::OutOfMemory));
        Ok(ask(ErrorKind::Unavailable)?)
    });
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_that_lacks_memory_for_a_convolution_is_asked_again() -> Outcome {
    in_child(stubs, |_| {
        let _strict = Worker::on(Device::Cuda(0)).strict(true).bind()?;
        let images = zeros([2, 3, 3, 4])?.permute([0, 3, 1, 2])?;
        let convolve = || images.conv2d(&images, None, ConvOptions::new());
        assert_out_of_memory(convolve());
        assert_fails(convolve(), &["conv2d: a strict worker", "cuDNN refuses", "status 3000"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler and prlimit"]
fn stub_that_does_not_fit_in_memory_is_loaded_later() -> Outcome {
    let prepare = |child: &mut Child| {
        child.library("a/libcudnn.so.9", &format!("{CUDNN} char kernels[80 << 20] = {{1}};"))?;
        child.driver(&[]).and(child.search(&["a"]))
    };
    let limit = |bytes: &str| -> Outcome {
        let arguments = [format!("--pid={}", std::process::id()), format!("--as={bytes}:")];
        assert!(Command::new("prlimit").args(arguments).status()?.success());
        Ok(())
    };
    in_child(prepare, |_| {
        let status = std::fs::read_to_string("/proc/self/status")?;
        let kib = status.split_whitespace().skip_while(|word| *word != "VmSize:").nth(1).ok_or("no size")?;
        limit(&(kib.parse::<usize>()? * 1024 + (40 << 20)).to_string())?;
        assert_out_of_memory(Library::Cudnn.load());
        limit("unlimited")?;
        assert_eq!(Library::Cudnn.load()?.version()?.major, 9);
        Ok(())
    })
}

/// With the real libraries, which do not always say that it is memory that they lack.
#[test]
#[ignore = "needs an NVIDIA GPU and cuDNN"]
fn planning_on_a_full_gpu_fails_or_gives_the_same_bits_alone() {
    on_gpu(true, |device| {
        let x = Tensor::normal([2, 24, 24, 24], 0.0, 1.0)?.cast(DType::Bf16)?.permute([0, 3, 1, 2])?;
        let convolve = || x.conv2d(&x.slice(2, ..5)?.slice(3, ..5)?, None, ConvOptions::new())?.to_bytes();
        let (lenient, stream, mut hoard) = (with_fallbacks()?, Worker::stream()?, Vec::new());
        // The pool keeps room for the tensors, so it is the libraries that go short.
        let room = Vec::from_iter((0..8).map(|_| Buffer::zeroed(&stream, 4 << 20)));
        for len in [1 << 30, 64 << 20, 2 << 20] {
            hoard.extend(std::iter::from_fn(|| Buffer::zeroed(&stream, len).ok()));
        }
        drop(room);
        let when_full = convolve();
        drop((hoard, lenient));
        device.release_cached_memory()?;
        println!("on a full GPU: {:?}", when_full.as_ref().err());
        let later = convolve()?;
        match when_full {
            Ok(bytes) => assert!(bytes == later),
            failed => assert_out_of_memory(failed),
        }
        Ok(())
    });
}
