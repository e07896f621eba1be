//! What is known of each of NVIDIA's libraries: its files, its use, and how to install it.

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Library {
    /// The driver's own library, `libcuda`.
    Driver,
    /// The run-time compiler.
    Nvrtc,
    /// Matrix products.
    CublasLt,
    /// Convolutions, recurrent layers and attention.
    Cudnn,
    /// Random numbers. Hotloop draws the same sequence without it.
    Curand,
}

pub(super) struct Entry {
    pub name: &'static str,
    pub needed_for: &'static str,
    /// File names, best first, each with the oldest major version of CUDA whose driver runs it.
    pub files: &'static [(&'static str, u32)],
    /// Patterns of files in the same folder to open first. `{}` is the version that ends the file's name.
    pub siblings: &'static [&'static str],
    /// The PyPI packages for CUDA 12 and 13.
    pub packages: [&'static str; 2],
}

impl Entry {
    pub fn install_command(&self, cuda_major: u32) -> String {
        format!("pip install {}", self.packages[usize::from(cuda_major >= 13)])
    }
}

impl Library {
    /// The name that NVIDIA uses.
    pub fn name(self) -> &'static str {
        self.entry().name
    }

    pub(super) fn entry(self) -> &'static Entry {
        match self {
            Library::Driver => &Entry {
                name: "the NVIDIA driver",
                needed_for: "all work on a GPU",
                files: &[("libcuda.so.1", 0)],
                siblings: &[],
                packages: ["", ""],
            },
            Library::Nvrtc => &Entry {
                name: "NVRTC",
                needed_for: "compiling GPU kernels",
                files: &[("libnvrtc.so.13", 13), ("libnvrtc.so.12", 12)],
                siblings: &["libnvrtc-builtins.so.{}.*"],
                packages: ["nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"],
            },
            Library::CublasLt => &Entry {
                name: "cuBLASLt",
                needed_for: "matrix products on a GPU",
                files: &[("libcublasLt.so.13", 13), ("libcublasLt.so.12", 12)],
                siblings: &[],
                packages: ["nvidia-cublas-cu12", "nvidia-cublas"],
            },
            Library::Cudnn => &Entry {
                name: "cuDNN",
                needed_for: "fast convolutions, recurrent layers and attention on a GPU",
                files: &[("libcudnn.so.9", 12)],
                siblings: &["libcudnn_graph.so.{}"],
                packages: ["nvidia-cudnn-cu12", "nvidia-cudnn-cu13"],
            },
            Library::Curand => &Entry {
                name: "cuRAND",
                needed_for: "checking the random number generator",
                files: &[("libcurand.so.10", 12)],
                siblings: &[],
                packages: ["nvidia-curand-cu12", "nvidia-curand"],
            },
        }
    }
}
