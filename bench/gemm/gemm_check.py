"""Random operands for a case, and its comparison with PyTorch in f64."""

import math
import zlib
from collections.abc import Callable

import torch
from epilogues import INPUTS, SUMS
from gemm_launch import Gemm, Pair, Tensors
from gemm_plan import Case
from torch import Tensor
from torch.nn import functional

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "flag": torch.uint8, "i64": torch.int64}
# The largest ||error|| / ||reference||, by the narrowest type on a result's way.
LIMITS = {torch.bfloat16: 4.4e-3, torch.float16: 5.5e-4, torch.float32: 1e-4}
# Fills what lies around a tensor, and outputs before a run. In every floating type it is NaN.
POISON = 0xFF


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def gradients(function: Callable[..., Tensor], d_out: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, d_out)


def mixed(product: Tensor, scale: Tensor, label: Tensor, bias: Tensor, keep: Tensor) -> list[Tensor]:
    out = (product * scale + bias) * keep * 1.25 - (label == torch.arange(product.shape[1], device=DEVICE)).double()
    return [out, (bias * scale > 0).double(), out, out * out, out]


# From the products and inputs to the outputs, in the order of epilogues.py, and before any sum.
REFERENCES: dict[str, Callable[..., list[Tensor]]] = {
    "none": lambda product: [product],
    "f32": lambda product: [product],
    "accumulate": lambda product, old: [product + old],
    "bias": lambda product, bias: [product + bias],
    "residual": lambda product, bias, residual: [product + bias + residual],
    "residual_f32": lambda product, bias, residual: [product + bias + residual],
    "gelu": lambda product, bias: [gelu(product + bias), product + bias],
    "gelu_gradient": lambda product, x: 2 * [*gradients(gelu, product, x)],
    "gelu_slope": lambda product, bias: [gelu(product + bias), *gradients(gelu, torch.ones_like(product), product + bias)],
    "times_slope": lambda product, slope: 2 * [product * slope],
    "swiglu_only": lambda gate, up: [swiglu(gate, up)],
    "swiglu": lambda gate, up: [swiglu(gate, up), gate, up],
    "swiglu_gradient": lambda product, gate, up: [*gradients(swiglu, product, gate, up)],
    "row_dots": lambda product, other: [product, product * other],
    "mixed": mixed,
    "mixed_wide": mixed,
}


class RandomTensors(Tensors):
    """With `margins`, each tensor lies in a larger one that is full of POISON."""

    def __init__(self, case: Case, margins: bool) -> None:
        super().__init__([], {})
        self.margins = margins
        self.surroundings: list[tuple[Tensor, Tensor]] = []
        (rows, columns, inner), half = case.sizes, DTYPES[case.half]
        for size in filter(None, [inner, case.rank]):
            a = self.matrix(rows, size, half, case.gemm == "weight").normal_()
            b = [self.matrix(size, columns, half, case.gemm == "forward").normal_(std=size**-0.5) for _ in case.epilogue.products]
            self.pairs.append(Pair(a, b))
        for operand in case.epilogue.operands:
            dtype = DTYPES.get(operand.dtype, half)
            length = {"PerColumn": columns, "ColumnSum": columns, "PerRow": rows, "RowSum": rows}.get(operand.kind)
            tensor = self.matrix(1, length, dtype)[0] if length else self.matrix(rows, columns, dtype)
            if operand.kind in INPUTS:
                tensor.normal_() if dtype.is_floating_point else tensor.random_(2 if operand.dtype == "flag" else columns)
            self.operands[operand.name] = tensor
        if case.epilogue.in_place:
            source, target = case.epilogue.in_place
            self.operands[target] = self.operands[source]

    def matrix(self, rows: int, columns: int, dtype: torch.dtype, column_major: bool = False) -> Tensor:
        if column_major:
            return self.matrix(columns, rows, dtype).T
        if not self.margins:
            return torch.empty(rows, columns + -columns % 8, dtype=dtype, device=DEVICE)[:, :columns]
        whole = torch.empty(rows + 2, columns + -columns % 16 + 32, dtype=dtype, device=DEVICE)
        whole.view(torch.uint8).fill_(POISON)
        self.surroundings.append((whole, whole[1:-1, 16 : 16 + columns]))
        return self.surroundings[-1][1]

    def margins_are_intact(self) -> bool:
        """Spoils the tensors."""
        for _, inner in self.surroundings:
            inner.view(torch.uint8).fill_(POISON)
        return all(bool((whole.view(torch.uint8) == POISON).all()) for whole, _ in self.surroundings)


def reference(case: Case, tensors: Tensors) -> dict[str, Tensor]:
    epilogue = case.epilogue
    values = [sum(pair.a.double() @ pair.b[i].double() for pair in tensors.pairs) for i in range(len(epilogue.products))]
    for operand in epilogue.operands:
        if operand.kind in INPUTS:
            tensor = tensors.operands[operand.name].double()
            values.append(tensor[:, None] if operand.kind == "PerRow" else tensor)
    outputs = [operand for operand in epilogue.operands if operand.kind not in INPUTS]
    results = zip(outputs, REFERENCES[case.fuse](*values), strict=True)
    return {each.name: value.sum(SUMS.index(each.kind)) if each.kind in SUMS else value for each, value in results}


def check(case: Case) -> tuple[bool, str]:
    """Runs on three grids, which must agree in every bit, and gives the errors against f64 in thousandths. NaN fails."""
    torch.manual_seed(zlib.crc32(str(case).encode()))
    tensors = RandomTensors(case, margins=True)
    expected = reference(case, tensors)
    # Poison, or for an output that is also an input, its first values.
    initial = {name: tensors.operands[name].clone() for name in expected}
    runs, faults = [], []
    for clusters in [None, 7, 1 if math.prod(case.layer) < 1 << 32 else 41]:
        gemm = Gemm(case, tensors, clusters)
        for name, values in initial.items():
            tensors.operands[name].copy_(values)
        for scratch in gemm.workspace:
            scratch.fill_(math.nan)
        gemm()
        runs.append({name: tensors.operands[name].clone() for name in expected})
        faults += ["a counter is not back at zero"] * bool(gemm.arrivals.any())
    faults += ["a margin was written"] * (not tensors.margins_are_intact())
    report = []
    for name, wanted in expected.items():
        got = runs[0][name]
        limit = max(LIMITS.get(got.dtype, 0), LIMITS[torch.float32 if case.epilogue.wide else DTYPES[case.half]])
        errors, typical = (got.double() - wanted).abs(), wanted.square().mean().sqrt().clamp(min=0.1)
        error, worst = errors.square().mean().sqrt() / typical, (errors / (wanted.abs() + typical)).max()
        report.append(f"{name} {1000 * error:.3f}")
        faults += [f"{name} is wrong, by up to {worst:.2g}"] * (not (error <= limit and worst <= 16 * limit))
        faults += [f"{name} does not repeat"] * (not all(torch.equal(got, run[name]) for run in runs[1:]))
    return not faults, "; ".join([" ".join(report), *faults])


def launch_once(case: Case) -> tuple[bool, str]:
    """For a sanitizer or a profiler. A small grid gives each block several tiles."""
    Gemm(case, RandomTensors(case, margins=False), case.tuned("GRID", 0))()
    torch.cuda.synchronize()
    return True, "ran"
