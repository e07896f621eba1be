"""Compiles the kernels to CUBINs with NVRTC alone, and caches them on disk. It needs no GPU."""

import ctypes
import functools
import hashlib
import os
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIBRARY = HERE.parents[1] / "kernels/src/cuda"
CACHE = Path(tempfile.gettempdir()) / "hotloop-gemm"

BASICS = [LIBRARY / "prelude.cu", LIBRARY / "tile.cuh"]
# What goes before a kernel's generated text and its own file.
HEADERS = {
    "gemm": [*BASICS, LIBRARY / "hopper.cuh", HERE / "cluster.cuh", HERE / "epilogue.cuh"],
    "separate_epilogue": [*BASICS, HERE / "epilogue.cuh"],
    "finish_sums": BASICS,
}
OPTIONS = ["--gpu-architecture=sm_90a", "--std=c++17", "-default-device", "--ptxas-options=-v"]


@functools.cache
def nvrtc() -> ctypes.CDLL:
    """From HOTLOOP_CUDA_PATH if that is set, or else from pip's packages or the system."""
    folders = [Path(site, "nvidia", package, "lib") for site in sys.path for package in ["cu13", "cuda_nvrtc"]]
    if chosen := os.environ.get("HOTLOOP_CUDA_PATH"):
        folders = list(map(Path, chosen.split(":")))
    for folder in folders:
        if found := sorted(folder.glob("libnvrtc.so.*")):
            return [ctypes.CDLL(str(path)) for path in [*folder.glob("libnvrtc-builtins.so.*"), found[0]]][-1]
    return ctypes.CDLL("libnvrtc.so")


def output_of(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    nvrtc()[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    space = ctypes.create_string_buffer(size.value)
    nvrtc()[f"nvrtcGet{kind}"](program, space)
    return space.raw


@dataclass(frozen=True)
class Kernel:
    """One variant of the kernel in `<name>.cu`."""

    name: str
    defines: tuple[tuple[str, int], ...] = ()
    generated: str = ""

    def __getitem__(self, define: str) -> int:
        return dict(self.defines)[define]

    def source(self) -> str:
        files = [(path.name, path.read_text()) for path in [*HEADERS[self.name], HERE / f"{self.name}.cu"]]
        files.insert(-1, ("generated", self.generated))
        lines = [f"#define {name} {int(value)}" for name, value in self.defines or [("F16", 0)]]
        return "\n".join(lines + [f'#line 1 "{name}"\n{text}' for name, text in files])

    @functools.cache  # noqa: B019
    def build(self) -> Path:
        """The CUBIN's path. The compiler's report lies beside it, with the suffix `.log`."""
        source, major, minor = self.source(), ctypes.c_int(), ctypes.c_int()
        nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        # The library's expressions never become fused multiply-adds, so by default these epilogues do not either.
        options = [*OPTIONS, f"--fmad={'true' if dict(self.defines).get('FMA') else 'false'}"]
        digest = hashlib.sha256(f"{major.value}.{minor.value} {options} {source}".encode()).hexdigest()
        path = CACHE / f"{self.name}-{digest[:16]}.cubin"
        if path.exists():
            return path
        program, start = ctypes.c_void_p(), time.thread_time()
        nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
        status = nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options)))
        log, cubin = output_of(program, "ProgramLog").rstrip(b"\0").decode(), output_of(program, "CUBIN")
        nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
        if status:
            raise RuntimeError(f"{self.name} does not compile with {dict(self.defines)}:\n{log}")
        CACHE.mkdir(exist_ok=True)
        path.with_suffix(".log").write_text(f"{log}\nbuilt in {time.thread_time() - start:.2f} s\n")
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(cubin)
        return unfinished.replace(path)

    def report(self) -> str:
        """The time to compile, and whatever ptxas said that costs speed."""
        log = self.build().with_suffix(".log").read_text()
        return ", ".join(re.findall(r"[1-9]\d* bytes (?:spill stores|stack frame)|warning.*|Potential Perf.*|built in.*", log))
