"""Launches the kernels on PyTorch's tensors and current stream, through the CUDA driver. Arguments mirror the .cu files."""

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass

import torch
from epilogues import SUMS
from gemm_build import Kernel
from gemm_plan import PROCESSORS, STEP, TILE_ROWS, Case, divide_up, gemm_kernel, plan, separate_kernel
from torch import Tensor

MOST_OPERANDS, MOST_CONSTANTS = 12, 8

Step = Callable[[], object]


@dataclass
class Pair:
    """`a` is M x K, and each of `b` is K x N. A gated epilogue has two, and the others one."""

    a: Tensor
    b: list[Tensor]


@dataclass
class Tensors:
    """The pairs of factors, and the epilogue's operands by name."""

    pairs: list[Pair]
    operands: dict[str, Tensor]


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    status = driver()[name](*arguments)
    if status != 0:
        raise RuntimeError(f"{name}: CUDA error {status}")


@functools.cache
def load(kernel: Kernel) -> tuple[c_void_p, int]:
    """The function, and its dynamic shared memory in bytes."""
    module, function, symbol, size = c_void_p(), c_void_p(), c_uint64(), c_uint()
    call("cuModuleLoadData", byref(module), kernel.build().read_bytes())
    call("cuModuleGetFunction", byref(function), module, kernel.name.encode())
    call("cuModuleGetGlobal_v2", byref(symbol), None, module, b"shared_bytes")
    call("cuMemcpyDtoH_v2", byref(size), symbol, c_uint64(4))
    most_dynamic_shared = 8
    call("cuFuncSetAttribute", function, most_dynamic_shared, size)
    return function, size.value


def launcher(kernel: Kernel, blocks: int, threads: int, arguments: bytes, cluster: int = 1, pdl: bool = True) -> Step:
    function, shared_bytes = load(kernel)
    cluster_dimension, programmatic_serialization = 4, 6
    settings = [(programmatic_serialization, pdl, 0, 0)] + [(cluster_dimension, cluster, 1, 1)] * (cluster > 1)
    attributes = ctypes.create_string_buffer(b"".join(struct.pack("Q3I52x", *setting) for setting in settings))
    # The struct's size is rounded up to its alignment.
    packed = ctypes.create_string_buffer(arguments, len(arguments) + 64)

    def launch() -> None:
        places = (torch.cuda.current_stream().cuda_stream, ctypes.addressof(attributes))
        config = struct.pack("7I2QI4x", blocks, 1, 1, threads, 1, 1, shared_bytes, *places, len(settings))
        call("cuLaunchKernelEx", config, function, (c_void_p * 1)(ctypes.addressof(packed)), None)

    return launch


def matrix_map(matrix: Tensor, box_rows: int) -> bytes:
    """The TMA descriptor of a row-major matrix, for boxes that are 128 bytes wide."""
    assert matrix.stride(1) == 1, "the layout does not match the kernel's"
    space = ctypes.create_string_buffer(192)
    start = divide_up(ctypes.addressof(space), 64) * 64
    dtype = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}[matrix.dtype]
    sizes, stride = (c_uint64 * 2)(matrix.shape[1], matrix.shape[0]), c_uint64(matrix.stride(0) * matrix.itemsize)
    box, steps = (c_uint * 2)(128 // matrix.itemsize, box_rows), (c_uint * 2)(1, 1)
    interleave, swizzle_128, promote_128, fill_zeros = map(c_int, (0, 3, 2, 0))
    layout = (sizes, byref(stride), box, steps, interleave, swizzle_128, promote_128, fill_zeros)
    call("cuTensorMapEncodeTiled", c_void_p(start), dtype, 2, c_void_p(matrix.data_ptr()), *layout)
    return ctypes.string_at(start, 128)


class Launches:
    """Kernels to run in order, with the workspace that they need."""

    def __init__(self, case: Case, tensors: Tensors) -> None:
        self.case, self.tensors = case, tensors
        self.workspace: list[Tensor] = []
        self.steps: list[Step] = []

    def __call__(self) -> None:
        for step in self.steps:
            step()

    def scratch(self, *shape: int) -> Tensor:
        self.workspace.append(self.tensors.pairs[0].a.new_empty(shape, dtype=torch.float32))
        return self.workspace[-1]

    def describe_epilogue(self, products: list[Tensor]) -> bytes:
        """Makes an `Epilogue`, and adds the launches that finish its sums."""
        (rows, columns, _), epilogue = self.case.sizes, self.case.epilogue
        if columns % 8:
            raise ValueError(f"gemm: the result has {columns} columns, which is no multiple of 8")
        matrices = []
        for operand in epilogue.operands:
            tensor = self.tensors.operands[operand.name]
            if operand.kind in SUMS:
                across = divide_up(columns, 32 if epilogue.wide else 64)
                partials = self.scratch(divide_up(rows, TILE_ROWS) if operand.kind == "ColumnSum" else across, len(tensor))
                arguments = struct.pack("2Q2I", partials.data_ptr(), tensor.data_ptr(), *partials.shape)
                self.steps.append(launcher(Kernel("finish_sums"), divide_up(len(tensor), 32), 512, arguments))
                tensor = partials
            matrices.append(tensor)
        first, last = (
            b"".join(struct.pack("2Q", each.data_ptr(), each.stride(0)) for each in some) for some in (matrices, products)
        )
        constants = b"".join(struct.pack("f4x", constant) for constant in epilogue.constants).ljust(8 * MOST_CONSTANTS, b"\0")
        return first + last.rjust(16 * MOST_OPERANDS - len(first), b"\0") + constants + struct.pack("2I", rows, columns)


class Gemm(Launches):
    def __init__(self, case: Case, tensors: Tensors, clusters: int | None = None) -> None:
        super().__init__(case, tensors)
        kernel, chosen = gemm_kernel(case), plan(case)
        maps = []
        for pair in tensors.pairs:
            maps.append(matrix_map(pair.a.T if kernel["A_MN_MAJOR"] else pair.a, 64))
            maps += [matrix_map(b if kernel["B_MN_MAJOR"] else b.T, 64) for b in pair.b]
        if kernel["DIRECT"]:
            maps.append(matrix_map(tensors.operands["out"], 32))
        shares = chosen.split_tiles * chosen.cluster
        partials = self.scratch(shares, chosen.parts, TILE_ROWS, chosen.tile_columns)
        self.arrivals = partials.new_zeros(shares, dtype=torch.int32)
        tiles = (chosen.tiles_down, chosen.tiles_across, min(case.tuned("BAND", chosen.band), chosen.tiles_across))
        units = (chosen.whole_tiles, chosen.split_tiles, chosen.parts, chosen.units, chosen.steps, chosen.owner_steps)
        first_pair_steps = divide_up(case.sizes[2], STEP)
        rest = struct.pack("2Q10I", partials.data_ptr(), self.arrivals.data_ptr(), *tiles, *units, first_pair_steps)
        arguments = b"".join(maps) + self.describe_epilogue([]) + rest
        blocks = chosen.cluster * min(clusters or PROCESSORS // chosen.cluster, chosen.units)
        self.steps.insert(0, launcher(kernel, blocks, 512, arguments, chosen.cluster, bool(case.tuned("PDL", 1))))


class SeparateEpilogue(Launches):
    def __init__(self, case: Case, tensors: Tensors, products: list[Tensor]) -> None:
        super().__init__(case, tensors)
        rows, columns, _ = case.sizes
        blocks = divide_up(rows, TILE_ROWS) * divide_up(columns, 32 if case.epilogue.wide else 64)
        arguments = self.describe_epilogue(products)
        self.steps.insert(0, launcher(separate_kernel(case), blocks, 128, arguments))
