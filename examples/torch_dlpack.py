"""PyTorch and Hotloop, loaded through its C ABI, compute on each other's tensors in one process, with no copy.

    cargo build && python3 examples/torch_dlpack.py [target/debug/libhotloop.so [cpu|cuda]]

On a GPU, each producer is held up before it writes, so that a missing wait between the streams gives a wrong result.
"""

import contextlib
import ctypes
import os
import sys
import weakref
from ctypes import byref, c_char_p, c_double, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any

import torch

LIBRARY = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).resolve().parents[1] / "target/debug/libhotloop.so"
DEVICE = sys.argv[2] if len(sys.argv) > 2 else "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
os.environ["HOTLOOP_DEVICES"] = DEVICE
hotloop = ctypes.CDLL(str(LIBRARY))
hotloop.hotloop_last_error.restype = c_char_p
python = ctypes.pythonapi
python.PyCapsule_GetPointer.restype = c_void_p
python.PyCapsule_New.restype = py_object
FRESH, USED = c_char_p(b"dltensor_versioned"), c_char_p(b"used_dltensor_versioned")


def call(name: str, *arguments: Any) -> None:
    if getattr(hotloop, f"hotloop_{name}")(*arguments):
        raise RuntimeError(hotloop.hotloop_last_error().decode())


def ask(name: str, *arguments: Any) -> c_void_p:
    result = c_void_p()
    call(name, *arguments, byref(result))
    return result


def apply(name: str, tensors: list[c_void_p], *numbers: float) -> c_void_p:
    arrays = (c_void_p * len(tensors))(*tensors), (c_double * len(numbers))(*numbers)
    return ask("apply", name.encode(), arrays[0], c_size_t(len(tensors)), arrays[1], c_size_t(len(numbers)))


def torch_stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream if ON_GPU else None)


def from_torch(tensor: torch.Tensor) -> c_void_p:
    # -1 tells PyTorch to leave the order of the streams to Hotloop.
    capsule = py_object(tensor.__dlpack__(max_version=(1, 0), stream=-1 if ON_GPU else None))
    result = ask("tensor_from_dlpack", c_void_p(python.PyCapsule_GetPointer(capsule, FRESH)), torch_stream())
    python.PyCapsule_SetName(capsule, USED)
    return result


def to_torch(tensor: c_void_p) -> torch.Tensor:
    return torch.from_dlpack(python.PyCapsule_New(ask("tensor_to_dlpack", tensor, torch_stream()), FRESH, None))


def hold_up(native: c_void_p) -> None:
    """Keeps a stream busy for about a tenth of a second."""
    if ON_GPU:
        with torch.cuda.stream(torch.cuda.ExternalStream(native.value) if native.value else torch.cuda.default_stream()):
            torch.cuda._sleep(200_000_000)


def exchange(stream: c_void_p, seed: int) -> None:
    own = ask("stream_native", stream)
    values = (torch.arange(64 * 65, device=DEVICE).view(64, 65) + seed) % 7

    # Hotloop computes on a strided, unaligned view of PyTorch's tensor.
    theirs = torch.zeros(64, 65, device=DEVICE)
    hold_up(torch_stream())
    theirs.copy_(values)
    x = from_torch(theirs[:, 1:].t())
    assert ask("tensor_data", x).value == theirs.data_ptr() + 4
    product = apply("matmul", [x, x])
    storage = weakref.ref(theirs.untyped_storage())
    del theirs

    # PyTorch computes on Hotloop's, and lets go of it while that is queued. Hotloop then wants memory of that size.
    hold_up(own)
    y = apply("add", [product], 1)
    lent = to_torch(y)
    assert lent.data_ptr() == ask("tensor_data", y).value
    early = lent * 2
    hold_up(torch_stream())
    late = lent * 2
    call("release", y)
    del lent
    others = [apply("mul", [product], -1) for _ in range(4)]
    assert seed == 0 or not ON_GPU or not torch.cuda.current_stream().query(), "a call has waited on the host"

    matrix = values[:, 1:].t().cpu().double()
    for result in early, late:
        assert torch.equal(result.cpu().double(), (matrix @ matrix + 1) * 2)
    assert storage() is not None
    for handle in [x, product, *others]:
        call("release", handle)
    call("stream_synchronize", stream)
    assert storage() is None, "PyTorch's memory was not given back"


def main() -> None:
    call("worker_set_sync_flag", False)
    stream = ask("worker_stream")
    # The first round compiles the kernels, which takes longer than the streams are held up.
    for seed in range(3):
        with torch.cuda.stream(torch.cuda.Stream()) if ON_GPU and seed == 2 else contextlib.nullcontext():
            exchange(stream, seed)
    for name in ["bool", "uint8", "int8", "uint16", "int32", "int64", "float16", "bfloat16", "float32"]:
        for shape in (), (0, 3), (2, 3):
            tensor = torch.ones(shape, device=DEVICE).to(getattr(torch, name))
            handle = from_torch(tensor)
            back = to_torch(handle)
            assert (back.dtype, back.tolist()) == (tensor.dtype, tensor.tolist())
            call("release", handle)
    try:
        from_torch(torch.ones(2, dtype=torch.float64, device=DEVICE))
    except RuntimeError as error:
        assert "64 bits" in str(error)
    else:
        raise AssertionError("f64 was accepted")
    print(f"PyTorch {torch.__version__} and Hotloop share tensors on {DEVICE}")


if __name__ == "__main__":
    main()
