//! What is known of each of NVIDIA's libraries: its files, its use, and how to install it.

use std::str::FromStr;

use super::fit::Machine;
use super::version::{Query, Version};
use crate::{Error, Result, error};

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Library {
    /// The driver's own library, `libcuda`. Its version is the newest CUDA that it supports.
    Driver,
    /// The CUDA runtime.
    Cudart,
    /// The run-time compiler.
    Nvrtc,
    /// Matmuls through the BLAS interface.
    Cublas,
    /// Matmuls.
    CublasLt,
    /// Convolutions and recurrent layers.
    Cudnn,
    /// Fourier transforms.
    Cufft,
    /// Factorisations and solvers.
    Cusolver,
    /// Sparse matrices.
    Cusparse,
    /// Matmuls with 2:4 sparse matrices.
    CusparseLt,
    /// Random numbers. Hotloop draws the same sequence without it.
    Curand,
    /// Traces of a GPU's activity.
    Cupti,
    /// Collectives between GPUs.
    Nccl,
}

pub(super) struct Entry {
    pub name: &'static str,
    pub needed_for: &'static str,
    pub minimum: Version,
    pub version: Query,
    /// File names, best first, each with the oldest major version of CUDA whose driver runs it.
    pub files: &'static [(&'static str, u32)],
    /// The file of the release before those, which is opened only to say that it is too old.
    pub outdated: Option<&'static str>,
    /// Patterns of files in the same folder to open first. `{}` is the version that ends the file's name.
    pub siblings: &'static [&'static str],
    /// The PyPI packages for CUDA 12 and 13.
    pub packages: [&'static str; 2],
}

/// The use of a library that Hotloop reports on but never calls.
const NEIGHBOURS: &str = "other CUDA code in the process";

const CUBLAS_LT: Entry = Entry {
    name: "cuBLASLt",
    needed_for: "matmuls on a GPU",
    minimum: Version::new(12, 1, 0),
    version: Query::Property("cublasLtGetProperty"),
    files: &[("libcublasLt.so.13", 13), ("libcublasLt.so.12", 12)],
    outdated: Some("libcublasLt.so.11"),
    siblings: &[],
    packages: ["nvidia-cublas-cu12", "nvidia-cublas"],
};

impl Library {
    /// Every library that Hotloop knows, the driver first.
    pub const ALL: &[Library] = {
        use Library::*;
        &[
            Driver, Cudart, Nvrtc, Cublas, CublasLt, Cudnn, Cufft, Cusolver, Cusparse, CusparseLt, Curand,
            Cupti, Nccl,
        ]
    };

    /// The name that NVIDIA uses, or `driver`.
    pub fn name(self) -> &'static str {
        self.entry().name
    }

    /// What does not work without it.
    pub fn needed_for(self) -> &'static str {
        self.entry().needed_for
    }

    /// The oldest version that Hotloop accepts.
    pub fn minimum(self) -> Version {
        self.entry().minimum
    }

    /// Whether training on a GPU is impossible without it.
    pub fn is_required(self) -> bool {
        matches!(self, Library::Driver | Library::Nvrtc | Library::CublasLt)
    }

    /// The command that installs a version which suits this machine's driver and cards.
    pub fn install_command(self) -> String {
        if self == Library::Driver {
            return "sudo apt install nvidia-driver (on Ubuntu: sudo ubuntu-drivers install)".to_owned();
        }
        // Without the flag, pip leaves a version that is too old in place.
        format!("pip install {} --upgrade", Machine::this().package(self))
    }

    pub(super) fn entry(self) -> Entry {
        match self {
            Library::Driver => Entry {
                name: "driver",
                needed_for: "all work on a GPU",
                // Kernel parameters past 4 KiB, which the optimizer's table needs, came with CUDA 12.1.
                minimum: Version::new(12, 1, 0),
                version: Query::Packed("cuDriverGetVersion", Version::of_cuda),
                files: &[("libcuda.so.1", 0)],
                outdated: None,
                siblings: &[],
                packages: ["", ""],
            },
            Library::Cudart => Entry {
                name: "CUDA runtime",
                needed_for: NEIGHBOURS,
                minimum: Version::new(12, 1, 0),
                version: Query::Packed("cudaRuntimeGetVersion", Version::of_cuda),
                files: &[("libcudart.so.13", 13), ("libcudart.so.12", 12)],
                outdated: Some("libcudart.so.11.0"),
                siblings: &[],
                packages: ["nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime"],
            },
            Library::Nvrtc => Entry {
                name: "NVRTC",
                needed_for: "compiling GPU kernels",
                minimum: Version::new(12, 1, 0),
                version: Query::Pair("nvrtcVersion"),
                files: &[("libnvrtc.so.13", 13), ("libnvrtc.so.12", 12)],
                outdated: Some("libnvrtc.so.11.2"),
                siblings: &["libnvrtc-builtins.so.{}.*"],
                packages: ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"],
            },
            Library::Cublas => Entry {
                name: "cuBLAS",
                needed_for: NEIGHBOURS,
                version: Query::Property("cublasGetProperty"),
                files: &[("libcublas.so.13", 13), ("libcublas.so.12", 12)],
                outdated: Some("libcublas.so.11"),
                siblings: &["libcublasLt.so.{}"],
                ..CUBLAS_LT
            },
            Library::CublasLt => CUBLAS_LT,
            Library::Cudnn => Entry {
                name: "cuDNN",
                needed_for: "fast convolutions and recurrent layers on a GPU",
                minimum: Version::new(9, 0, 0),
                version: Query::Property("cudnnGetProperty"),
                files: &[("libcudnn.so.9", 12)],
                outdated: Some("libcudnn.so.8"),
                // Each after the parts that it needs.
                siblings: &[
                    "libcudnn_graph.so.{}",
                    "libcudnn_ops.so.{}",
                    "libcudnn_cnn.so.{}",
                    "libcudnn_adv.so.{}",
                    "libcudnn_heuristic.so.{}",
                    "libcudnn_engines_precompiled.so.{}",
                    "libcudnn_engines_runtime_compiled.so.{}",
                    "libcudnn_engines_tensor_ir.so.{}",
                    "libcudnn_ext.so.{}",
                ],
                packages: ["nvidia-cudnn-cu12", "nvidia-cudnn-cu13"],
            },
            Library::Cufft => Entry {
                name: "cuFFT",
                needed_for: NEIGHBOURS,
                minimum: Version::new(11, 0, 0),
                version: Query::Property("cufftGetProperty"),
                files: &[("libcufft.so.12", 13), ("libcufft.so.11", 12)],
                outdated: Some("libcufft.so.10"),
                siblings: &[],
                packages: ["nvidia-cufft-cu12", "nvidia-cufft"],
            },
            Library::Cusolver => Entry {
                name: "cuSOLVER",
                needed_for: NEIGHBOURS,
                minimum: Version::new(11, 4, 4),
                version: Query::Property("cusolverGetProperty"),
                files: &[("libcusolver.so.12", 13), ("libcusolver.so.11", 12)],
                outdated: Some("libcusolver.so.10"),
                siblings: &[],
                packages: ["nvidia-cusolver-cu12", "nvidia-cusolver"],
            },
            Library::Cusparse => Entry {
                name: "cuSPARSE",
                needed_for: NEIGHBOURS,
                minimum: Version::new(12, 0, 0),
                version: Query::Property("cusparseGetProperty"),
                files: &[("libcusparse.so.12", 12)],
                outdated: Some("libcusparse.so.11"),
                siblings: &[],
                packages: ["nvidia-cusparse-cu12", "nvidia-cusparse"],
            },
            Library::CusparseLt => Entry {
                name: "cuSPARSELt",
                needed_for: "2:4 sparse matmuls on a GPU",
                minimum: Version::new(0, 7, 0),
                version: Query::Property("cusparseLtGetProperty"),
                files: &[("libcusparseLt.so.0", 12)],
                outdated: None,
                siblings: &[],
                packages: ["nvidia-cusparselt-cu12", "nvidia-cusparselt-cu13"],
            },
            Library::Curand => Entry {
                name: "cuRAND",
                needed_for: "checking the random number generator",
                minimum: Version::new(10, 3, 0),
                version: Query::Property("curandGetProperty"),
                files: &[("libcurand.so.10", 12)],
                outdated: None,
                siblings: &[],
                packages: ["nvidia-curand-cu12", "nvidia-curand"],
            },
            Library::Cupti => Entry {
                name: "CUPTI",
                needed_for: "tracing kernels on a GPU",
                minimum: Version::new(12, 0, 0),
                version: Query::Packed("cuptiGetVersion", Version::of_cupti),
                files: &[("libcupti.so.13", 13), ("libcupti.so.12", 12)],
                outdated: Some("libcupti.so.11.8"),
                siblings: &[],
                packages: ["nvidia-cuda-cupti-cu12", "nvidia-cuda-cupti"],
            },
            Library::Nccl => Entry {
                name: "NCCL",
                needed_for: "collectives between GPUs",
                minimum: Version::new(2, 18, 0),
                version: Query::Packed("ncclGetVersion", Version::of_nccl),
                files: &[("libnccl.so.2", 12)],
                outdated: None,
                siblings: &[],
                packages: ["nvidia-nccl-cu12", "nvidia-nccl-cu13"],
            },
        }
    }
}

impl FromStr for Library {
    type Err = Error;

    /// Reads a [`name`](Library::name), in any case.
    fn from_str(text: &str) -> Result<Self> {
        let all = Library::ALL.iter().copied();
        all.clone().find(|library| library.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names: Vec<_> = all.map(Library::name).collect();
            error!(Invalid, "{text:?} is not a library: expected one of {}", names.join(", "))
        })
    }
}
