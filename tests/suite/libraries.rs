//! Finding NVIDIA's libraries, and what is said when they are missing, old or mismatched.

use hotloop_hl::doctor::examine;
use hotloop_hl::library::{Library, Version};
use hotloop_hl::{Buffer, Device, Error, Stream, cuda};

use crate::parallel::stubs::{machine, nvrtc};
use crate::support::child::{Child, in_child};
use crate::support::{Outcome, assert_fails};

/// Gives the child the stub driver, and the folders `a` and `b` to search.
fn stubs(child: &mut Child, driver_settings: &[&str]) -> Outcome {
    child.driver(driver_settings)?;
    child.search(&["a", "b"])
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_with_only_a_versioned_name_is_found_and_a_missing_one_is_explained() -> Outcome {
    in_child(
        |child| stubs(child, &[]).and(child.library("b/libcublas.so.12", "")),
        |folder| {
            assert_eq!(Library::Cublas.load()?.path(), folder.join("b/libcublas.so.12"));
            let searched = format!("{0}/a, {0}/b", folder.display());
            let names = "libcublasLt.so.13, libcublasLt.so.12";
            assert_fails(Library::CublasLt.load(), &["pip install nvidia-cublas ", names, &searched]);
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_in_the_active_python_environment_is_found() -> Outcome {
    const FILE: &str = "env/lib/python3.12/site-packages/nvidia/cusparselt/lib/libcusparseLt.so.0";
    let prepare = |child: &mut Child| {
        let environment = child.folder().join("env");
        child.command.env_remove("HOTLOOP_CUDA_PATH").env("VIRTUAL_ENV", environment);
        child.driver(&[]).and(child.versioned(FILE, "cusparseLt", [0, 10, 0]))
    };
    in_child(prepare, |folder| {
        let loaded = Library::CusparseLt.load()?;
        assert_eq!((loaded.path(), loaded.version()?), (&*folder.join(FILE), Version::new(0, 10, 0)));
        Ok(())
    })
}

/// As in a process that has imported PyTorch, on a machine that has a cuDNN of its own.
#[test]
#[ignore = "needs a C compiler"]
fn stub_that_the_process_has_open_comes_first() -> Outcome {
    let prepare = |child: &mut Child| {
        let theirs = child.folder().join("theirs/libcudnn.so.9");
        child.command.env_remove("HOTLOOP_CUDA_PATH").env("LD_PRELOAD", theirs);
        child.driver(&[])?;
        // `driver` is on `LD_LIBRARY_PATH`.
        for (folder, minor) in [("theirs", 19), ("driver", 14)] {
            child.versioned(&format!("{folder}/libcudnn.so.9"), "cudnn", [9, minor, 0])?;
            child.library(&format!("{folder}/libcudnn_ops.so.9"), "")?;
        }
        Ok(())
    };
    in_child(prepare, |_| {
        assert_eq!(Library::Cudnn.load()?.version()?, Version::new(9, 19, 0));
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        assert!(maps.contains("theirs/libcudnn_ops") && !maps.contains("driver/libcudnn"), "{maps}");
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_that_cudnn_opens_is_the_one_that_we_chose() -> Outcome {
    let prepare = |child: &mut Child| {
        let toolkit = child.folder().join("toolkit");
        child.command.env_remove("HOTLOOP_CUDA_PATH").env("CUDA_HOME", toolkit);
        child.driver(&[])?;
        child.versioned("toolkit/lib/libcublasLt.so.13", "cublasLt", [13, 1, 0])?;
        child.versioned("wheel/libcublasLt.so.13", "cublasLt", [13, 0, 0])?;
        let own = child.folder().join("wheel/libcublasLt.so.13");
        // As the loader does for a library with a run path.
        let start = format!(
            r#"if (!dlopen("libcublasLt.so.13", RTLD_LAZY | RTLD_NOLOAD)) dlopen({own:?}, RTLD_LAZY);"#
        );
        let source =
            format!("#include <dlfcn.h>\n__attribute__((constructor)) void start(void) {{ {start} }}");
        child.library("toolkit/lib/libcudnn.so.9", &source)
    };
    in_child(prepare, |_| {
        Library::Cudnn.load()?;
        assert_eq!(Library::CublasLt.load()?.version()?, Version::new(13, 1, 0));
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_that_is_too_old_is_passed_over_or_named() -> Outcome {
    let prepare = |child: &mut Child| {
        stubs(child, &["VERSION 12040"])?;
        child.versioned("a/libcusparseLt.so.0", "cusparseLt", [0, 6, 3])?;
        child.versioned("b/libcusparseLt.so.0", "cusparseLt", [0, 7, 1])?;
        child.versioned("a/libcudnn.so.8", "cudnn", [8, 9, 7])?;
        child.versioned("a/libcublasLt.so.12", "cublasLt", [12, 0, 2])?;
        child.library("a/libnvrtc.so.13", "")?;
        Ok(std::fs::write(child.folder().join("a/libnccl.so.2"), "not a library")?)
    };
    in_child(prepare, |_| {
        assert_eq!(Library::CusparseLt.load()?.version()?, Version::new(0, 7, 1));
        assert_fails(Library::Cudnn.load(), &["8.9.7, older than the minimum of 9.0.0", "nvidia-cudnn-cu12"]);
        assert_fails(
            Library::CublasLt.load(),
            &["libcublasLt.so.12 is version 12.0.2", "nvidia-cublas-cu12"],
        );
        assert_fails(Library::Nvrtc.load(), &["libnvrtc.so.13 needs a newer driver", "nvrtc-cu12"]);
        assert_fails(Library::Nccl.load(), &["libnccl.so.2 cannot be loaded"]);

        let checkup = examine();
        let cudnn = checkup.libraries.iter().find(|report| report.library == Library::Cudnn).unwrap();
        assert_eq!((cudnn.version, cudnn.error.is_some()), (Some(Version::new(8, 9, 7)), true));
        let problems: Vec<_> = checkup.problems.iter().map(|problem| &problem.message()[..5]).collect();
        assert_eq!(problems, ["NVRTC", "cuBLA"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_that_lacks_a_function_fails_only_when_it_is_called() -> Outcome {
    let prepare = |child: &mut Child| {
        stubs(child, &["VERSION 12040"])?;
        child
            .library("a/libnvrtc.so.12", "int nvrtcVersion(int *a, int *b) { *a = 12; *b = 5; return 0; }")?;
        child.library("a/libcurand.so.10", "")
    };
    in_child(prepare, |_| {
        assert_eq!(Buffer::from_bytes(&Stream::new(Device::Cuda(0))?, &[1, 2])?.len(), 2);
        assert_fails(Device::Cuda(0).start_profiling(), &["driver 12.4.0", "no function cuProfilerStart"]);
        assert_fails(
            cuda::compile("", 90),
            &["NVRTC 12.5.0", "no function nvrtcCreateProgram", "pip install"],
        );
        assert_fails(Library::Curand.load()?.version(), &["no function curandGetProperty"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_siblings_come_from_one_folder() -> Outcome {
    let prepare = |child: &mut Child| {
        stubs(child, &[])?;
        child.versioned("a/libcublas.so.12", "cublas", [12, 4, 0])?;
        child.versioned("b/libcublas.so.12", "cublas", [12, 8, 0])?;
        child.versioned("b/libcublasLt.so.12", "cublasLt", [12, 8, 0])
    };
    in_child(prepare, |folder| {
        assert_eq!(Library::Cublas.load()?.path(), folder.join("b/libcublas.so.12"));
        assert_eq!(Library::CublasLt.load()?.path(), folder.join("b/libcublasLt.so.12"));
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_siblings_that_differ_are_reported() -> Outcome {
    let prepare = |child: &mut Child| {
        stubs(child, &[])?;
        child.versioned("a/libcublas.so.12", "cublas", [12, 4, 0])?;
        child.versioned("b/libcublasLt.so.12", "cublasLt", [12, 8, 0])
    };
    in_child(prepare, |_| {
        assert_fails(Library::Cublas.load(), &["12.4.0, which does not match 12.8.0", "b/libcublasLt.so.12"]);
        Ok(())
    })
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_parts_of_a_recent_cudnn_come_from_its_own_folder() -> Outcome {
    const PARTS: [&str; 2] = ["b/libcudnn_engines_tensor_ir.so.9", "b/libcudnn_ext.so.9"];
    let prepare = |child: &mut Child| {
        stubs(child, &[])?;
        PARTS.iter().try_for_each(|part| child.library(part, ""))?;
        child.versioned("b/libcudnn.so.9", "cudnn", [9, 29, 0])
    };
    in_child(prepare, |_| {
        Library::Cudnn.load()?;
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        assert!(PARTS.iter().all(|part| maps.contains(part)), "{maps}");
        Ok(())
    })
}

/// A driver for CUDA 13 with `cards`; CUDA 13's NVRTC and cuBLASLt in `a`, and CUDA 12.4's in `b` if `has_12`.
fn with_both_toolkits(child: &mut Child, cards: &str, has_12: bool) -> Outcome {
    machine(child, 13000, cards)?;
    nvrtc(child, "a", [13, 0], "75, 80, 90, 120")?;
    child.versioned("a/libcublasLt.so.13", "cublasLt", [13, 0, 0])?;
    child.versioned("a/libcudnn.so.9", "cudnn", [9, 11, 0])?;
    if has_12 {
        nvrtc(child, "b", [12, 4], "61, 70, 75, 80, 90")?;
        child.versioned("b/libcublasLt.so.12", "cublasLt", [12, 4, 0])?;
        child.versioned("b/libcudnn.so.9", "cudnn", [9, 10, 2])?;
    }
    Ok(())
}

/// On a machine with `cards`, NVRTC, cuBLASLt and cuDNN come from the folder `expected`.
fn assert_chosen(cards: &str, has_12: bool, expected: &str) -> Outcome {
    in_child(
        |child| with_both_toolkits(child, cards, has_12),
        |folder| {
            for library in [Library::Nvrtc, Library::CublasLt, Library::Cudnn] {
                assert_eq!(library.load()?.path().parent(), Some(&*folder.join(expected)), "{library:?}");
            }
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_v100_gets_the_libraries_that_support_it() -> Outcome {
    assert_chosen("90, 70", true, "b")
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_v100_does_not_take_cuda_13_from_the_card_beside_it() -> Outcome {
    assert_chosen("90, 70", false, "a")
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_v100_with_only_cuda_13_is_told_what_to_install() -> Outcome {
    in_child(
        |child| with_both_toolkits(child, "70", false),
        |_| {
            let reason = "does not support compute capability 7.0";
            assert_fails(Library::Nvrtc.load(), &["is for CUDA 13", reason, "nvidia-cuda-nvrtc-cu12"]);
            assert_fails(Library::Cudnn.load(), &["is version 9.11.0", reason, "'nvidia-cudnn-cu12<9.11.0'"]);
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_nvrtc_that_is_older_than_the_card_is_passed_over() -> Outcome {
    in_child(
        |child| with_both_toolkits(child, "120", true).and(child.search(&["b", "a"])),
        |_| {
            assert_eq!(Library::Nvrtc.load()?.version()?.major, 13);
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_wheels_for_cuda_13_are_not_taken_for_cuda_12s() -> Outcome {
    let prepare = |child: &mut Child| {
        machine(child, 12080, "80")?;
        child.search(&["site/nvidia/cu13/lib", "site/nvidia/cudnn/lib", "site/nvidia/nccl/lib"])?;
        child.library("site/nvidia/cu13/lib/libcurand.so.10", "")?;
        // NCCL's wheel for CUDA 12 has overwritten the other.
        for (name, file, growth) in [("cudnn", "libcudnn.so.9", 0), ("nccl", "libnccl.so.2", 1)] {
            let (site, file) = (child.folder().join("site"), format!("nvidia/{name}/lib/{file}"));
            child.library(&format!("site/{file}"), "")?;
            let (info, len) =
                (site.join(format!("nvidia_{name}_cu13-1.dist-info")), site.join(&file).metadata()?.len());
            std::fs::create_dir(&info)?;
            std::fs::write(info.join("RECORD"), format!("{file},sha256=x,{}\r\n", len + growth))?;
        }
        Ok(())
    };
    in_child(prepare, |_| {
        assert_fails(Library::Cudnn.load(), &["libcudnn.so.9 needs a newer driver", "nvidia-cudnn-cu12"]);
        assert_fails(Library::Curand.load(), &["libcurand.so.10 needs a newer driver"]);
        Ok(Library::Nccl.load().map(drop)?)
    })
}

/// With `cards`, of which the first is too old, the best device is `best`.
fn assert_old_card_is_passed_over(cards: &str, best: Device) -> Outcome {
    in_child(
        |child| with_both_toolkits(child, cards, true),
        |_| {
            assert_eq!((Device::best(), Library::Nvrtc.load()?.version()?.major), (best, 13));
            let (checkup, is_about_age) =
                (examine(), |error: &Error| error.message().contains("7.0 or later"));
            assert!(checkup.devices[1].error.as_ref().is_some_and(is_about_age));
            assert_eq!(checkup.problems.iter().any(is_about_age), best == Device::CPU);
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_card_that_is_too_old_leaves_the_work_to_the_next() -> Outcome {
    assert_old_card_is_passed_over("61, 80", Device::Cuda(1))
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_card_that_is_too_old_and_alone_leaves_the_work_to_the_cpu() -> Outcome {
    assert_old_card_is_passed_over("61", Device::CPU)
}

/// With a driver that does not start, the CPU is chosen, and the reason is given wherever a GPU is asked for.
fn assert_no_gpu(setting: &str, reason: &str, is_problem: bool) -> Outcome {
    in_child(
        |child| stubs(child, &[setting]),
        |_| {
            assert_eq!((Device::best(), Device::table()?), (Device::CPU, &[Device::CPU][..]));
            assert_fails(Stream::new(Device::Cuda(0)), &[reason]);
            let checkup = examine();
            assert!(checkup.no_gpu.is_some_and(|error| error.message().contains(reason)));
            assert_eq!(checkup.problems.len(), usize::from(is_problem));
            Ok(())
        },
    )
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_driver_that_is_too_old_is_a_problem() -> Outcome {
    assert_no_gpu("VERSION 11080", "CUDA 11.8.0, older than the minimum of 12.1.0", true)
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_driver_that_does_not_start_is_a_problem() -> Outcome {
    assert_no_gpu("INIT_STATUS 803", "the stub refuses (status 803)", true)
}

#[test]
#[ignore = "needs a C compiler"]
fn stub_driver_with_no_gpu_is_healthy() -> Outcome {
    assert_no_gpu("INIT_STATUS 100", "sees no GPU", false)
}
