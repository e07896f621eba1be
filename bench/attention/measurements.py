"""Checks and times one case on the GPU, with these kernels or with PyTorch's."""

import statistics
import zlib
from collections.abc import Callable, Sequence
from time import sleep

import torch
from cuda_launch import Attention, Inputs
from f64_reference import UNATTENDED, random_inputs, reference
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from variants import Case

ROUNDS = 3
# Timed calls go round this many sets of inputs, so that none finds its data in the L2 cache.
INPUT_SETS = 4
# The reference of a longer causal case covers only its last queries and keys.
LONGEST_REFERENCE, TAIL = 8192, 256

Step = Callable[[], object]


def run(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


class Peer:
    """PyTorch's attention, with a causal mask and dropout but no other feature."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case, self.d_out = case, inputs.d_out
        self.leaves = [each.detach().requires_grad_() for each in (inputs.q, inputs.k, inputs.v)]
        self.results: dict[str, Tensor] = {}
        self.prepare: list[Step] = []
        self.forward, self.backward = [self.attend], [self.differentiate]

    def attend(self) -> None:
        case = self.case
        shared = {"scale": case.softmax_scale, "enable_gqa": case.heads != case.key_heads}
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


def errors(results: dict[str, Tensor], expected: dict[str, Tensor], first: int) -> dict[str, float]:
    """Each result's ||error|| / ||reference||, from position `first` on."""
    found = {}
    for name, result in results.items():
        got, wanted = result[:, :, first:].double(), expected[name][:, :, first if name in ("dk", "dv") else 0 :]
        if name == "stats":
            got, wanted = (each.masked_fill(each > UNATTENDED / 2, -1) for each in (got, wanted))
        found[name] = ((got - wanted).norm() / wanted.norm().clamp(min=0.1)).item()
    return found


def check(case: Case) -> tuple[bool, str]:
    """Compares three runs with each other and with f64, and gives the errors in thousandths. NaN fails."""
    torch.manual_seed(zlib.crc32(case.text.encode()))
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
    limit = (5.5e-4 if case.f16 else 4.4e-3) * (4 if case.shift else 1)
    found = errors(results, expected, first)
    report = " ".join(f"{name} {1000 * error:.2f}" for name, error in found.items())
    if not all(error <= limit for error in found.values()):
        # Where a query sees only a few keys, dP - D nearly cancels, and the rounding of O outweighs all the rest.
        found = errors(results, reference(case, inputs, first, results["out"]), first)
        report += f"; at most {1000 * max(found.values()):.2f} given the stored O"
    faults += [f"{name} is wrong" for name, error in found.items() if not error <= limit]
    return case.is_peer or not faults, "; ".join([report, *faults])


def microseconds(steps: Sequence[Step], rounds: int) -> float:
    """The median time of a graph of the steps, for each set of inputs."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run(steps)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = list(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    # These kernels reach the card's power limit. Without a rest, each case would slow the next.
    sleep(min(0.5, 8 * sum(milliseconds) / 1000))
    return statistics.median(milliseconds) * 1000 / INPUT_SETS


def time(case: Case) -> tuple[bool, str]:
    """Times the forward pass, and then both passes in turn. The backward pass gets the difference."""
    with torch.cuda.stream(torch.cuda.Stream()):
        sets = [engine(case, random_inputs(case)) for _ in range(INPUT_SETS)]
        rounds = case.tuned("", "ROUNDS", ROUNDS)
        run([step for each in sets for step in [*each.prepare, *each.forward, *each.backward]])
        forward = microseconds([step for each in sets for step in each.forward], rounds)
        if case.engine == "decode":
            return True, f"{forward:.1f} us"
        both = microseconds([step for each in sets for step in [*each.forward, *each.backward]], rounds)
    return True, f"{forward:.1f} + {both - forward:.1f} = {both:.1f} us"
