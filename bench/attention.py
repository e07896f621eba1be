"""PyTorch's attention kernels on the shapes of bench/attention.rs. Prints one JSON line for each case.

python3 bench/attention.py times           # cuDNN, FlashAttention-2 and FlexAttention
python3 bench/attention.py errors FOLDER   # cuDNN's against f64, beside those of the results that attention.rs wrote there
"""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

# The batch, heads, key heads, length and size.
Sizes = tuple[int, int, int, int, int]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Each with whether its mask is causal.
SHAPES: list[tuple[Sizes, bool]] = [
    ((16, 12, 12, 1024, 64), True),
    ((4, 32, 8, 2048, 64), True),
    ((2, 32, 8, 2048, 128), True),
    ((1, 32, 8, 8192, 128), True),
    ((64, 12, 12, 197, 64), False),
    ((64, 6, 6, 256, 64), True),
]
SETS, REPLAYS, DOCUMENT = 4, 3, 700


def library(backend: SDPBackend, causal: bool, dropout: float = 0.0) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, None, dropout, causal, enable_gqa=q.shape != k.shape)

    return attend


def packed_documents(length: int) -> Attend:
    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key // DOCUMENT == query // DOCUMENT)

    mask = flex_attention.create_block_mask(sees, None, None, length, length)
    flex = torch.compile(flex_attention.flex_attention)
    return lambda q, k, v: flex(q, k, v, block_mask=mask, enable_gqa=True)


def operands(sizes: Sizes) -> list[Tensor]:
    batch, heads, key_heads, length, size = sizes
    projection, d_out = (
        torch.randn(batch, length, count, size, device="cuda", dtype=torch.bfloat16).transpose(1, 2)
        for count in (heads + 2 * key_heads, heads)
    )
    return [*projection.split([heads, key_heads, key_heads], 1), d_out]


def passes(attend: Attend, inputs: Sequence[Tensor], backward: bool = True) -> list[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs[:3]]
    out = attend(*leaves)
    return [out.detach(), *(torch.autograd.grad(out, leaves, inputs[3]) if backward else [])]


def microseconds(attend: Attend, sets: list[list[Tensor]], backward: bool) -> float:
    """The median of three short bursts, for each call."""
    passes(attend, sets[0], backward)
    graph, bursts = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for inputs in sets:
            passes(attend, inputs, backward)
    for _ in range(3):
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPLAYS):
            graph.replay()
        torch.cuda.synchronize()
        bursts.append(time.perf_counter() - start)
        time.sleep(4 * bursts[-1])
    return round(statistics.median(bursts) * 1e6 / (SETS * REPLAYS), 1)


def print_times() -> None:
    cudnn, flash = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
    cases = [("cudnn", sizes, library(cudnn, causal)) for sizes, causal in SHAPES]
    cases += [("flash", sizes, library(flash, causal)) for sizes, causal in SHAPES]
    cases += [("cudnn dropout", sizes, library(cudnn, causal, 0.1)) for sizes, causal in (SHAPES[0], *SHAPES[4:])]
    for name, sizes, attend in [*cases, ("flex documents", SHAPES[3][0], packed_documents(SHAPES[3][0][3]))]:
        sets = [operands(sizes) for _ in range(SETS)]
        forward, both = (microseconds(attend, sets, backward) for backward in (False, True))
        print(json.dumps({"case": name, "shape": sizes, "forward_us": forward, "both_us": both}), flush=True)


def in_f64(inputs: Sequence[Tensor], causal: bool) -> list[Tensor]:
    """A key head at a time, so that the scores fit."""
    key_heads, attend = inputs[1].shape[1], library(SDPBackend.MATH, causal)
    groups = zip(*(each.double().chunk(key_heads, 1) for each in inputs), strict=True)
    return [torch.cat(parts, 1) for parts in zip(*(passes(attend, group) for group in groups), strict=True)]


def print_errors(folder: Path) -> None:
    """||error|| / ||f64 result|| in thousandths, for the result, dQ, dK and dV."""
    for name in ("hopper", "ampere"):
        for index, ((batch, heads, key_heads, length, size), causal) in enumerate(SHAPES):
            shapes = [
                (batch, count, length, size) for count in (heads, key_heads, key_heads, heads, heads, heads, key_heads, key_heads)
            ]
            lengths = [math.prod(shape) for shape in shapes]
            stored = torch.from_file(str(folder / f"{name}-{index}.bf16"), size=sum(lengths), dtype=torch.bfloat16).cuda()
            tensors = [part.view(shape) for part, shape in zip(stored.split(lengths), shapes, strict=True)]
            expected, cudnn = in_f64(tensors[:4], causal), passes(library(SDPBackend.CUDNN_ATTENTION, causal), tensors[:4])
            errors = {
                kernel: [
                    round(1000 * ((own - exact).norm() / exact.norm()).item(), 2)
                    for own, exact in zip(results, expected, strict=True)
                ]
                for kernel, results in [(name, tensors[4:]), ("cudnn", cudnn)]
            }
            print(json.dumps({"shape": SHAPES[index][0], **errors}), flush=True)


if __name__ == "__main__":
    with torch.cuda.stream(torch.cuda.Stream()):
        match sys.argv[1:]:
            case ["times"]:
                print_times()
            case ["errors", folder]:
                print_errors(Path(folder))
            case _:
                sys.exit(__doc__)
