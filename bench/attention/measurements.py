"""Checks and times one case on the GPU, with these kernels or with PyTorch's."""

import statistics
from collections.abc import Callable, Sequence
from time import sleep

import torch
from cuda_launch import Attention, Inputs
from f64_reference import UNATTENDED, random_inputs, reference
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from variants import Case

ROUNDS = 5
# Timed calls go round this many sets of inputs, so that none finds its data in the L2 cache.
INPUT_SETS = 4
# The reference of a longer causal case covers only its last queries and keys.
LONGEST_REFERENCE, TAIL = 8192, 256

Step = Callable[[], object]


def run(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


class Peer:
    """PyTorch's attention, with the causal mask, dropout and (in FlexAttention) documents of one length."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case, self.d_out = case, inputs.d_out
        self.leaves = [each.detach().requires_grad_() for each in (inputs.q, inputs.k, inputs.v)]
        self.results: dict[str, Tensor] = {}
        self.prepare: list[Step] = []
        self.forward, self.backward = [self.attend], [self.differentiate]
        if case.engine == "flex":
            from torch.nn.attention.flex_attention import create_block_mask, flex_attention

            def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return (query >= key) & (query // case.documents == key // case.documents)

            self.flex, self.blocks = (
                torch.compile(flex_attention),
                create_block_mask(visible, None, None, case.queries, case.keys),
            )

    def attend(self) -> None:
        case = self.case
        shared = {"scale": case.softmax_scale, "enable_gqa": case.heads != case.key_heads}
        if case.engine == "flex":
            self.results["out"] = self.flex(*self.leaves, block_mask=self.blocks, **shared)
            return
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if case.engine == "cudnn" else SDPBackend.FLASH_ATTENTION):
            out = functional.scaled_dot_product_attention(*self.leaves, dropout_p=case.dropout, is_causal=case.causal, **shared)
        self.results["out"] = out

    def differentiate(self) -> None:
        self.results |= zip(["dq", "dk", "dv"], torch.autograd.grad(self.results["out"], self.leaves, self.d_out), strict=True)


def engine(case: Case, inputs: Inputs) -> Attention | Peer:
    return Peer(case, inputs) if case.is_peer else Attention(case, inputs)


def results_of(attention: Attention | Peer) -> dict[str, Tensor]:
    if isinstance(attention, Attention):
        for tensor in [*attention.results.values(), *attention.workspace]:
            tensor.fill_(torch.nan)
    run([*attention.prepare, *attention.forward, *attention.backward])
    return {name: tensor.detach().clone() for name, tensor in attention.results.items()}


def launch_only(case: Case) -> tuple[bool, str]:
    """For a profiler or a sanitizer."""
    attention = engine(case, random_inputs(case))
    run([*attention.prepare, *attention.forward, *attention.backward])
    torch.cuda.synchronize()
    return True, "ran"


def check(case: Case) -> tuple[bool, str]:
    """Gives each result's ||error|| / ||reference||, in thousandths. NaN fails."""
    inputs = random_inputs(case)
    attention = engine(case, inputs)
    results, *repeats = (results_of(attention) for _ in range(3))
    faults = [f"{name} does not repeat" for name in results if not all(torch.equal(results[name], r[name]) for r in repeats)]
    first = case.queries - TAIL if case.queries > LONGEST_REFERENCE and case.causal else 0
    expected = reference(case, inputs, first)
    unattended = expected["stats"] == UNATTENDED
    if any(results[name][:, :, first:][unattended].any() for name in ["out", "dq"] if name in results):
        faults.append("a masked row is not zero")
    # A shift puts one large column in Q and K, which magnifies the rounding of dS.
    limit = (5e-4 if case.f16 else 4e-3) * (8 if case.shift else 1)
    report = []
    for name, result in results.items():
        got, wanted = result[:, :, first:].double(), expected[name][:, :, first if name in ("dk", "dv") else 0 :]
        if name == "stats":
            if not torch.equal(got > UNATTENDED / 2, unattended):
                faults.append("the wrong rows are unattended")
            got, wanted = got[~unattended], wanted[~unattended]
        error = ((got - wanted).norm() / wanted.norm().clamp(min=1e-2)).item()
        report.append(f"{name} {1000 * error:.2f}")
        if not error <= limit:
            faults.append(f"{name} is wrong")
    return case.is_peer or not faults, " ".join(report) + "".join(f"; {fault}" for fault in faults)


def microseconds(steps: Sequence[Step]) -> float:
    """The median time of a graph of the steps, for each set of inputs."""
    run(steps)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run(steps)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = list(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    # These kernels reach the card's power limit. Without a rest, each case would slow the next.
    sleep(4 * sum(milliseconds) / 1000)
    return statistics.median(milliseconds) * 1000 / INPUT_SETS


def time(case: Case) -> tuple[bool, str]:
    """Times the forward pass, and then both passes in turn. The backward pass gets the difference."""
    with torch.cuda.stream(torch.cuda.Stream()):
        sets = [engine(case, random_inputs(case)) for _ in range(INPUT_SETS)]
        run([step for each in sets for step in each.prepare])
        forward = microseconds([step for each in sets for step in each.forward])
        if case.engine == "decode" or case.tuning.get("FORWARD_ONLY"):
            return True, f"{forward:.1f} us"
        both = microseconds([step for each in sets for step in [*each.forward, *each.backward]])
    return True, f"{forward:.1f} + {both - forward:.1f} = {both:.1f} us"
