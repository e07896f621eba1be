"""Launches the kernels on PyTorch's tensors and current stream, through the CUDA driver. The structs mirror the .cu files."""

import ctypes
import functools
import math
from ctypes import c_float, c_int, c_int64, c_uint, c_uint64, c_void_p
from dataclasses import dataclass

import torch
from nvrtc_build import Kernel
from torch import Tensor
from variants import Case, kernels

TERMS_TILE = 64
UNLIMITED = 1 << 30
# What a section of heads may take of the L2 cache.
SECTION_BYTES = 16 << 20


class Strided(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("strides", c_int64 * 3)]


class Problem(ctypes.Structure):
    _fields_ = [
        *((name, Strided) for name in ["q", "k", "v", "out", "d_out", "dq", "dk", "dv", "mask", "bias"]),
        *((name, c_void_p) for name in ["stats", "terms", "padding", "real_keys", "documents", "offsets", "generator"]),
        *(
            (name, c_int)
            for name in ["batch", "heads", "key_heads", "queries", "keys", "size", "group", "parts", "padded_queries"]
        ),
        *((name, c_int) for name in ["offset_stride", "before", "after", "drop_below"]),
        *((name, c_float) for name in ["keep_scale", "scale", "cap"]),
    ]


class Schedule(ctypes.Structure):
    _fields_ = [("tickets", c_void_p), ("heads", c_uint), ("tiles", c_uint), ("section", c_uint)]


class LaunchAttribute(ctypes.Structure):
    _fields_ = [("id", c_int64), ("value", c_int * 16)]


class LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    ]


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if status := getattr(driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {status}")


@functools.cache
def load(kernel: Kernel) -> tuple[c_void_p, int]:
    """The kernel's function, and the bytes of shared memory that it needs."""
    module, function, address, shared_bytes = c_void_p(), c_void_p(), c_uint64(), c_uint()
    call("cuModuleLoadData", ctypes.byref(module), kernel.build().read_bytes())
    call("cuModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
    call("cuModuleGetGlobal_v2", ctypes.byref(address), None, module, b"shared_bytes")
    call("cuMemcpyDtoH_v2", ctypes.byref(shared_bytes), address, ctypes.c_size_t(4))
    max_dynamic_shared_size = 8
    call("cuFuncSetAttribute", function, max_dynamic_shared_size, shared_bytes)
    return function, shared_bytes.value


class Launch:
    """A kernel with its grid, and the fields of its `Arguments` in order. Those must need no padding between them."""

    def __init__(self, kernel: Kernel, blocks: int, threads: int, *fields: object) -> None:
        self.name, self.blocks, self.threads = kernel.name, blocks, threads
        self.function, self.shared_bytes = load(kernel)
        packed = b"".join(bytes(field) for field in fields)  # type: ignore[call-overload]
        self.arguments = ctypes.create_string_buffer(packed, len(packed) + 64)

    def __call__(self) -> None:
        programmatic_stream_serialization = LaunchAttribute(6, (1,))
        attributes = ctypes.pointer(programmatic_stream_serialization)
        stream, is_hopper = torch.cuda.current_stream().cuda_stream, torch.cuda.get_device_capability() >= (9, 0)
        config = LaunchConfig((self.blocks, 1, 1), (self.threads, 1, 1), self.shared_bytes, stream, attributes, is_hopper)
        call("cuLaunchKernelEx", ctypes.byref(config), self.function, (c_void_p * 1)(ctypes.addressof(self.arguments)), None)


def pointer(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def strided(tensor: Tensor | None) -> Strided:
    if tensor is None:
        return Strided()
    return Strided(pointer(tensor), tuple(tensor.stride(axis) if tensor.shape[axis] > 1 else 0 for axis in range(3)))


def tensor_map(tensor: Tensor, rows: int) -> bytes:
    """The TMA descriptor of a [batch, head, position, size] tensor, for boxes of `rows` positions by 64 columns."""
    space = ctypes.create_string_buffer(128 + 64)
    aligned = -ctypes.addressof(space) % 64 + ctypes.addressof(space)
    sizes = (c_uint64 * 4)(*reversed(tensor.shape))
    strides = (c_uint64 * 3)(*(2 * tensor.stride(axis) for axis in (2, 1, 0)))
    box, steps = (c_uint * 4)(64, rows, 1, 1), (c_uint * 4)(1, 1, 1, 1)
    u16, no_interleave, swizzle_128, promote_128, fill_zeros = 1, 0, 3, 2, 0
    layout = (no_interleave, swizzle_128, promote_128, fill_zeros)
    call("cuTensorMapEncodeTiled", c_void_p(aligned), u16, 4, pointer(tensor), sizes, strides, box, steps, *layout)
    return ctypes.string_at(aligned, 128)


def divide_up(count: int, unit: int) -> int:
    return -(-count // unit)


@dataclass
class Inputs:
    """The first four are [batch, head, position, size]. The rest are as in problem.cuh and document_spans.cu."""

    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    offsets: Tensor | None = None
    boundaries: Tensor | None = None
    padding: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    generator: Tensor | None = None


def drop_below(case: Case) -> int:
    return min(round(case.dropout * 65536), 65535)


class Attention:
    """The outputs, workspace and launches for one set of inputs. `prepare` runs once for a batch, and not for each layer."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        major, minor = torch.cuda.get_device_capability()
        self.case, self.inputs = case, inputs
        self.kernels = kernels(case, "sm_90a" if major == 9 else f"sm_{major}{minor}")
        self.processors = torch.cuda.get_device_properties().multi_processor_count
        self.workspace: list[Tensor] = []
        self.tickets = torch.zeros(1, dtype=torch.int32, device="cuda")
        like = {"out": inputs.q} | ({} if case.engine == "decode" else {"dq": inputs.q, "dk": inputs.k, "dv": inputs.v})
        self.results = {name: each.new_empty(each.transpose(1, 2).shape).transpose(1, 2) for name, each in like.items()}
        self.results["stats"] = torch.empty(inputs.q.shape[:3], device="cuda")
        self.parts = self.count_parts()
        # Where the backward kernel writes dK and dV.
        self.key_gradients = [self.results.get("dk"), self.results.get("dv")]
        if self.parts > 1:
            self.workspace.append(inputs.k.new_empty(2, case.batch, case.key_heads * self.parts, case.keys, case.size))
            self.key_gradients = list(self.workspace[-1])
        self.problem = self.describe()
        self.prepare: list[Launch] = []
        self.forward: list[Launch] = []
        self.backward: list[Launch] = []
        if inputs.boundaries is not None:
            self.plan_documents(inputs.boundaries)
        if inputs.padding is not None:
            fields = (pointer(inputs.padding), c_void_p(self.problem.real_keys), c_int(case.keys))
            self.prepare.append(Launch(self.kernels["padding_spans"], case.batch, 32, *fields))
        {"hopper": self.plan_hopper, "ampere": self.plan_ampere, "decode": self.plan_decode}[case.engine]()
        if self.parts > 1:
            blocks = case.batch * divide_up(case.keys * case.key_heads * case.size // 8, 256)
            wholes = (strided(self.results["dk"]), strided(self.results["dv"]))
            self.backward.append(Launch(self.kernels["sum_parts"], blocks, 256, self.problem, *wholes))
        if case.has_bias_gradient and inputs.bias is not None:
            self.plan_bias_gradient(inputs.bias)

    def scratch(self, words: int) -> c_void_p:
        self.workspace.append(torch.empty(words, device="cuda"))
        return pointer(self.workspace[-1])

    def count_parts(self) -> int:
        """How many blocks share a group of query heads in the backward pass."""
        case = self.case
        if case.engine == "decode":
            return 1
        tiles = case.batch * case.key_heads * divide_up(case.keys, 64 if case.head == 256 else 128)
        # Under a causal mask the first key tile is twice as long as the mean, so it takes two waves to even out the
        # blocks. At larger head sizes the Hopper kernel gains from two sections of them, for the L2 cache.
        waves = 1 if not case.causal else 4 if case.head > 64 and case.engine == "hopper" else 2
        wanted = math.ceil(0.9 * waves * self.processors / tiles)
        return min(case.tuned("", "PARTS", wanted), case.heads // case.key_heads)

    def describe(self) -> Problem:
        case, inputs = self.case, self.inputs
        padded_queries = divide_up(case.queries, TERMS_TILE) * TERMS_TILE
        return Problem(
            **{name: strided(getattr(inputs, name)) for name in ["q", "k", "v", "d_out", "mask", "bias"]},
            **{name: strided(self.results.get(name)) for name in ["out", "dq"]},
            dk=strided(self.key_gradients[0]),
            dv=strided(self.key_gradients[1]),
            parts=self.parts,
            **{name: pointer(getattr(inputs, name)) for name in ["padding", "offsets", "generator"]},
            **{name: getattr(case, name) for name in ["batch", "heads", "key_heads", "queries", "keys", "size", "cap"]},
            stats=pointer(self.results["stats"]),
            terms=self.scratch(2 * case.batch * case.heads * padded_queries),
            documents=self.scratch(2 * case.batch * case.keys) if case.documents else None,
            real_keys=self.scratch(4 * case.batch) if case.padding else None,
            group=case.heads // case.key_heads,
            padded_queries=padded_queries,
            offset_stride=1,
            before=case.before if case.before >= 0 else UNLIMITED,
            after=case.after if case.after >= 0 else UNLIMITED,
            drop_below=drop_below(case),
            keep_scale=65536 / (65536 - drop_below(case)),
            scale=case.softmax_scale,
        )

    def schedule(self, kernel: str, heads: int, tiles: int, wanted_section: float) -> Schedule:
        """Sections are made equal, since a short last one would leave its longest tiles running alone."""
        section = divide_up(heads, max(1, round(heads / max(wanted_section, 1))))
        return Schedule(pointer(self.tickets), heads, tiles, self.case.tuned(kernel, "SECTION", section))

    def by_queries(self, kernel: str, tiles: int) -> Schedule:
        """For blocks that own queries, and share K and V through the L2 cache."""
        case = self.case
        bytes_per_head = 4 * case.keys * case.size * case.key_heads / case.heads
        return self.schedule(kernel, case.batch * case.heads, tiles, min(SECTION_BYTES / bytes_per_head, self.processors / 2))

    def section(self, tiles: int) -> float:
        """Two waves of key tiles, so that under a causal mask each block pairs a long one with a short one. Short heads get
        three, as the L2 cache holds them, and a tile then waits less for the one before it."""
        return min(self.processors, (3 if tiles <= 8 else 2) * self.processors / tiles)

    def plan_documents(self, boundaries: Tensor) -> None:
        sizes = (c_int * 3)(*boundaries.shape, self.case.keys)
        blocks = divide_up(self.case.batch * self.case.keys, 256)
        documents = c_void_p(self.problem.documents)
        self.prepare.append(Launch(self.kernels["document_spans"], blocks, 256, pointer(boundaries), documents, sizes))

    def plan_row_terms(self, counters: c_void_p) -> None:
        blocks = self.case.batch * self.case.heads * self.problem.padded_queries // TERMS_TILE
        self.backward.append(Launch(self.kernels["row_terms"], blocks, 4 * TERMS_TILE, self.problem, counters))

    def plan_hopper(self) -> None:
        case, inputs, results = self.case, self.inputs, self.results
        kernel = self.kernels["hopper_forward"]
        query_tile, key_tile = 64 * kernel["GROUPS"], kernel["KEY_TILE"]
        schedule = self.by_queries(kernel.name, divide_up(case.queries, query_tile))
        maps = map(tensor_map, [inputs.q, inputs.k, inputs.v, results["out"]], [query_tile, key_tile, key_tile, 16])
        blocks = min(case.tuned(kernel.name, "GRID", self.processors), schedule.heads * schedule.tiles)
        self.forward.append(Launch(kernel, blocks, 128 * (kernel["GROUPS"] + 1), *maps, self.problem, schedule))

        kernel = self.kernels["hopper_backward"]
        key_tile = kernel["KEY_TILE"]
        shares = case.batch * case.heads * self.problem.padded_queries // TERMS_TILE * case.head // 64
        sums, counters = self.scratch(shares * 64 * 64), self.scratch(shares)
        self.plan_row_terms(counters)
        tiles = divide_up(case.keys, key_tile)
        schedule = self.schedule(kernel.name, case.batch * case.key_heads * self.parts, tiles, self.section(tiles))
        tensors = [inputs.q, inputs.k, inputs.v, inputs.d_out, *self.key_gradients]
        maps = map(tensor_map, tensors, [TERMS_TILE, key_tile, key_tile, TERMS_TILE, 16, 16])
        blocks = min(case.tuned(kernel.name, "GRID", self.processors), schedule.heads * schedule.tiles)
        self.backward.append(Launch(kernel, blocks, 512, *maps, self.problem, schedule, sums, counters))

    def plan_ampere(self) -> None:
        case = self.case
        self.plan_row_terms(c_void_p())
        for name, launches in [("ampere_forward", self.forward), ("ampere_dkv", self.backward), ("ampere_dq", self.backward)]:
            kernel, parts = self.kernels[name], 1
            rows = 16 * kernel["SLABS"] * kernel["WARPS"]
            if name == "ampere_dkv":
                tiles, parts = divide_up(case.keys, rows), 2 if case.head == 256 else 1
                schedule = self.schedule(name, case.batch * case.key_heads * self.parts, tiles, 4 * self.processors / tiles)
            else:
                schedule = self.by_queries(name, divide_up(case.queries, rows))
            launches.append(Launch(kernel, schedule.heads * schedule.tiles * parts, 32 * kernel["WARPS"], self.problem, schedule))

    def plan_decode(self) -> None:
        case, kernel = self.case, self.kernels["ampere_forward"]
        heads, tiles = case.batch * case.key_heads, divide_up(case.queries * self.problem.group, 16 * kernel["WARPS"])
        # As many blocks as are resident at once, unless that leaves a split fewer than 128 keys.
        splits = case.tuned(kernel.name, "SPLITS", max(1, min(6 * self.processors // (heads * tiles), case.keys // 128)))
        rows = case.batch * case.heads * case.queries
        partial = (self.scratch(rows * splits * case.head), self.scratch(rows * splits), c_uint(splits))
        schedule = Schedule(None, heads, tiles, 1)
        self.forward.append(Launch(kernel, heads * tiles * splits, 32 * kernel["WARPS"], self.problem, schedule, *partial))
        self.forward.append(Launch(self.kernels["merge_splits"], rows, 256, self.problem, *partial))

    def plan_bias_gradient(self, bias: Tensor) -> None:
        case, kernel = self.case, self.kernels["bias_gradient"]
        d_bias = self.results["d_bias"] = torch.empty(bias.shape, device="cuda")
        tiles = divide_up(bias.shape[2], 16 * kernel["WARPS"]) * divide_up(case.keys, kernel["KEY_TILE"])
        blocks, sizes = bias.shape[0] * bias.shape[1] * tiles, (c_int * 3)(*bias.shape[:3])
        self.backward.append(Launch(kernel, blocks, 32 * kernel["WARPS"], self.problem, pointer(d_bias), sizes))
