"""Times variants of a case in turn with what they replace, on the same tensors."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial

import torch
from cublas_epilogues import COUNTERPARTS, fused_matmul
from gemm_check import RandomTensors
from gemm_launch import Gemm, SeparateEpilogue, Step, Tensors
from gemm_plan import Case
from torch import Tensor

# Timed calls go round sets of tensors that take this much in all, so that none finds its data in the L2 cache.
ROTATION_BYTES = 200 << 20
BURST_SECONDS, BURST_ROUNDS = 1e-3, 5
# A sustained turn is timed for this long, after as long again.
SUSTAINED_SECONDS = 0.5
# A rough rate, which only decides how many calls to time.
FLOPS = 650e12

Contender = Callable[[Tensors], list[Step]]


@cache
def stream() -> torch.cuda.Stream:
    torch.backends.cuda.preferred_blas_library("cublaslt")
    return torch.cuda.Stream()


def matmuls(tensors: Tensors, products: list[Tensor], accumulate: bool = False) -> list[Step]:
    """cuBLASLt's calls for the products. A second pair is added by a call of its own."""
    steps: list[Step] = []
    for index, pair in enumerate(tensors.pairs):
        for b, out in zip(pair.b, products, strict=True):
            wide = {"out_dtype": out.dtype} if out.dtype != b.dtype else {}
            function = partial(torch.addmm, out) if index or accumulate else torch.mm
            steps.append(partial(function, pair.a, b, out=out, **wide))
    return steps


def baselines(case: Case) -> dict[str, Contender]:
    """`cublas` is the bare matmul, `apart` that and one more kernel, and `cublas_fused` uses cuBLASLt's own epilogue."""
    epilogue = case.epilogue
    if epilogue.direct:
        return {"cublas": lambda tensors: matmuls(tensors, [tensors.operands["out"]], epilogue.direct == 2)}

    def unfused(tensors: Tensors, finish: bool) -> list[Step]:
        a = tensors.pairs[0].a
        products = [a.new_empty(case.sizes[:2], dtype=torch.float32 if epilogue.wide else a.dtype) for _ in epilogue.products]
        return matmuls(tensors, products) + [SeparateEpilogue(case.separate(), tensors, products)] * finish

    found: dict[str, Contender] = {"cublas": partial(unfused, finish=False), "apart": partial(unfused, finish=True)}
    return found | ({"cublas_fused": partial(fused_matmul, case)} if case.fuse in COUNTERPARTS and not case.rank else {})


def capture(calls: list[list[Step]], count: int) -> torch.cuda.CUDAGraph:
    """A graph of `count` calls that go round the list."""
    for step in calls[0]:
        step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for index in range(count):
        for step in calls[index % len(calls)]:
            step()
    graph.capture_end()
    return graph


def replay_seconds(graph: torch.cuda.CUDAGraph, untimed: int, timed: int) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event, replays in zip(events, [untimed, timed], strict=True):
        for _ in range(replays):
            graph.replay()
        event.record()
    torch.cuda.synchronize()
    return events[0].elapsed_time(events[1]) / 1000 / timed


def contenders(variants: list[Case]) -> dict[str, Contender]:
    def ours(variant: Case, tensors: Tensors) -> list[Step]:
        return [Gemm(variant, tensors)]

    return baselines(variants[0].untuned()) | {variant.label: partial(ours, variant) for variant in variants}


def rough_seconds(case: Case) -> float:
    return 2 * math.prod(case.layer) * len(case.epilogue.products) / FLOPS


def bursts(variants: list[Case]) -> dict[str, float]:
    """Microseconds for a call of each variant of one case. Rests keep the card under its power limit."""
    case = variants[0]
    rows, columns, inner = case.sizes
    set_count = max(2, math.ceil(ROTATION_BYTES / (2 * (rows * columns + rows * inner + columns * inner))))
    count = set_count * max(1, round(BURST_SECONDS / (set_count * rough_seconds(case))))
    samples = defaultdict(list)
    with torch.cuda.stream(stream()):
        sets = [RandomTensors(case, margins=False) for _ in range(set_count)]
        calls = {name: [contender(tensors) for tensors in sets] for name, contender in contenders(variants).items()}
        graphs = {name: capture(each, count) for name, each in calls.items() if each[0]}
        for turn in range(BURST_ROUNDS):
            for name in list(graphs)[:: -1 if turn % 2 else 1]:
                seconds = replay_seconds(graphs[name], 1, 1)
                samples[name].append(1e6 * seconds / count)
                time.sleep(4 * seconds)
    return {name: statistics.median(each) for name, each in samples.items()}


def sustained(cases: list[Case]) -> dict[str, list[float]]:
    """Microseconds for one call of every case, in each of two turns that hold the card at its power limit."""
    variants, samples = defaultdict(list), defaultdict(list)
    calls: dict[str, list[Step]] = defaultdict(list)
    for case in cases:
        variants[case.untuned()].append(case)
    replays = math.ceil(SUSTAINED_SECONDS / sum(map(rough_seconds, variants)))
    with torch.cuda.stream(stream()):
        for case, its_variants in variants.items():
            tensors, found = RandomTensors(case, margins=False), contenders(its_variants)
            calls["unfused"] += found.get("apart", found["cublas"])(tensors)
            for variant in its_variants:
                calls[variant.label] += found[variant.label](tensors)
        graphs = {name: capture([steps], 1) for name, steps in calls.items()}
        for name in 2 * list(graphs):
            samples[name].append(1e6 * replay_seconds(graphs[name], replays, replays))
    return samples
