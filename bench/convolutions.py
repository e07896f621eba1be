"""cuDNN's convolutions through PyTorch, by the method of bench/gemm.rs. Prints one JSON line for each case."""

import json
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

# The batch, the side, the channels, the kernel, the stride, and the filters, or 0 for a depthwise convolution.
CASES = [
    (64, 56, 96, 7, 1, 0),
    (64, 14, 384, 7, 1, 0),
    (64, 28, 240, 5, 1, 0),
    (64, 112, 32, 3, 1, 0),
    (64, 224, 3, 7, 2, 64),
    (256, 32, 3, 3, 1, 64),
    (256, 32, 64, 3, 1, 64),
    (64, 56, 64, 3, 1, 64),
    (256, 8, 256, 3, 1, 256),
]
# A graph goes round enough sets of operands to overflow the L2 cache.
BYTES = 200 << 20
BURSTS, BURST_SECONDS = 5, 4e-3


def microseconds(call: Callable[..., object], sets: list[list[Tensor]]) -> float:
    # cuDNN times its algorithms in the first call.
    call(*sets[0])
    graph, bursts = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for operands in sets:
            call(*operands)

    def seconds(replays: int) -> float:
        start = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    for _ in range(BURSTS):
        replays = math.ceil(BURST_SECONDS / min(seconds(1), seconds(1)))
        burst = seconds(replays)
        bursts.append(burst / (replays * len(sets)))
        time.sleep(2 * burst)
    return round(1e6 * statistics.median(bursts), 1)


def measure(batch: int, side: int, channels: int, kernel: int, stride: int, filters: int) -> dict[str, float]:
    groups, filters, out = 1 if filters else channels, filters or channels, math.ceil(side / stride)
    shapes = [(batch, side, side, channels), (filters, kernel, kernel, channels // groups), (batch, out, out, filters)]
    count = max(2, math.ceil(BYTES / (2 * sum(map(math.prod, shapes)))))
    sets = [[torch.randn(shape, device="cuda").bfloat16().permute(0, 3, 1, 2) for shape in shapes] for _ in range(count)]
    options = [stride] * 2, [kernel // 2] * 2, [1, 1], False, [0, 0], groups

    def gradient(*wanted: bool) -> float:
        backward = torch.ops.aten.convolution_backward
        return microseconds(lambda x, weight, d_out: backward(d_out, x, weight, None, *options, [*wanted, False]), sets)

    return {
        "forward_us": microseconds(lambda x, weight, _: torch.convolution(x, weight, None, *options), sets),
        "input_gradient_us": gradient(True, False),
        "weight_gradient_us": gradient(False, True),
    }


def main() -> None:
    torch.backends.cudnn.benchmark = True
    for case in CASES:
        print(json.dumps({"case": case, **measure(*case)}), flush=True)


if __name__ == "__main__":
    main()
