"""Compiles the kernels to CUBINs with NVRTC alone, and caches them on disk. It needs no GPU."""

import ctypes
import functools
import hashlib
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / "hotloop-attention"

SCORES = ["schedule.cuh", "dropout.cuh", "scores.cuh", "softmax.cuh"]
# The headers that go before a kernel's file, after tile.cuh and problem.cuh.
HEADERS = {
    "hopper_forward": ["hopper.cuh", *SCORES],
    "hopper_backward": ["hopper.cuh", *SCORES],
    "ampere_forward": ["ampere.cuh", *SCORES],
    "ampere_dq": ["ampere.cuh", *SCORES],
    "ampere_dkv": ["ampere.cuh", *SCORES],
    "bias_gradient": ["ampere.cuh", *SCORES],
}


@functools.cache
def nvrtc() -> ctypes.CDLL:
    """NVRTC from HOTLOOP_CUDA_PATH if that is set, or else from pip's packages or the system."""
    chosen = os.environ.get("HOTLOOP_CUDA_PATH")
    folders = (
        chosen.split(":") if chosen else [f"{site}/nvidia/{name}/lib" for site in sys.path for name in ["cu13", "cuda_nvrtc"]]
    )
    for folder in folders:
        for library in sorted(Path(folder).glob("libnvrtc.so.*")):
            for builtins in Path(folder).glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(library))
    return ctypes.CDLL("libnvrtc.so")


def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


def fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(nvrtc(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


@dataclass(frozen=True)
class Kernel:
    """One variant of the kernel in `<name>.cu`."""

    name: str
    architecture: str
    defines: tuple[tuple[str, int], ...]

    def __getitem__(self, define: str) -> int:
        return dict(self.defines)[define]

    def source(self) -> str:
        files = ["tile.cuh", "problem.cuh", *HEADERS.get(self.name, []), f"{self.name}.cu"]
        defines = "".join(f"#define {name} {value}\n" for name, value in self.defines)
        return defines + "".join(f'#line 1 "{file}"\n{(HERE / file).read_text()}' for file in files)

    def build(self) -> Path:
        """The CUBIN's path. The compiler's report lies beside it, with the suffix `.log`."""
        source = self.source()
        options = [f"--gpu-architecture={self.architecture}", "--std=c++17", "--ptxas-options=-v", "-default-device", "-lineinfo"]
        digest = hashlib.sha256(f"{version()} {options} {source}".encode()).hexdigest()[:16]
        path = CACHE / f"{self.name}-{digest}.cubin"
        if path.exists():
            return path
        program = ctypes.c_void_p()
        nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), f"{self.name}.cu".encode(), 0, None, None)
        failed = nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))
        log, cubin = fetch(program, "ProgramLog").rstrip(b"\0").decode(), fetch(program, "CUBIN")
        nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
        if failed:
            raise RuntimeError(f"{self.name} does not compile with {dict(self.defines)}:\n{log}")
        CACHE.mkdir(exist_ok=True)
        path.with_suffix(".log").write_text(log)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(cubin)
        return partial.replace(path)
