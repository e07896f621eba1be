"""PyTorch's tensors as Hotloop's, with no copy."""

import ctypes
from typing import NamedTuple

import torch

from ._errors import Lacking
from ._native import Memory, Stream, Tensor

NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.uint16: "u16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
}


def gpu_of(device: torch.device) -> int | None:
    """The device as `_native` names it: a GPU's index, or None for the CPU."""
    return device.index if device.type == "cuda" else None


def current_stream(device: torch.device) -> int:
    """The handle of PyTorch's current stream, or 0 on the CPU."""
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


class Meta(NamedTuple):
    """A tensor without its elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Meta":
        return Meta(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def span(self) -> int:
        """The elements from the first to the last."""
        return 0 if 0 in self.shape else 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The stride and the size of each axis that has several positions."""
        return [(step, size) for step, size in zip(self.strides, self.shape, strict=True) if size != 1]

    def is_packed(self, in_any_order: bool) -> bool:
        expected = 1
        for step, size in sorted(self.axes) if in_any_order else reversed(self.axes):
            if step != expected:
                return 0 in self.shape
            expected *= size
        return True


def name_of(dtype: torch.dtype) -> str:
    if dtype not in NAMES:
        raise Lacking(f"the type {dtype}")
    return NAMES[dtype]


def memory(stream: Stream, tensor: torch.Tensor, *, dense: bool = False) -> Memory:
    strides = None if dense else tensor.stride()
    return Memory(stream, tensor.untyped_storage(), tensor.data_ptr(), name_of(tensor.dtype), tensor.shape, strides)


def can_be_state(stream: Stream, tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % stream.alignment == 0 and Meta.of(tensor).is_packed(in_any_order=True)


def upload(constant: torch.Tensor) -> Tensor:
    """A copy of a constant. What it repeats along an axis is stored once."""
    shape = constant.shape
    constant = constant.float() if constant.dtype == torch.float64 else constant
    if constant.numel() == 0:
        return Tensor.full(shape, 0, name_of(constant.dtype))
    for axis in range(constant.ndim):
        first = constant.narrow(axis, 0, 1)
        if constant.stride(axis) == 0 or torch.equal(constant, first.expand_as(constant)):
            constant = first
    if constant.numel() == 1:
        return Tensor.full([], constant.item(), name_of(constant.dtype)).broadcast_to(shape)
    constant = constant.contiguous()
    data = ctypes.string_at(constant.data_ptr(), constant.nbytes)
    return Tensor.from_bytes(data, name_of(constant.dtype), constant.shape).broadcast_to(shape)
