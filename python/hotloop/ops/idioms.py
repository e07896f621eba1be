"""What models spell out in several calls, and Hotloop has as one: activations, RMS norm, RoPE, attention and shifted windows.

Each is found at its last call, from the arithmetic alone. It gives the same values with fewer roundings, and a gradient that keeps
less and fuses further.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .._alias import Value, tensor_of
from .._native import Tensor
from .._origins import Origin
from .attention import Masks, attend, by_rows
from .residual import for_norm, residual
from .table import FLOATS, Call, axis_of
from .view import RESHAPES

ANALYTIC = {"mul": 2, "add": 2, "sub": 2, "div": 2, "pow": 2, "neg": 1, "square": 1, "tanh": 1, "erf": 1, "sigmoid": 1}
ACTIVATIONS: list[tuple[Callable[[torch.Tensor], torch.Tensor], Callable[[Tensor], Tensor]]] = [
    (lambda x: F.gelu(x, approximate="tanh"), Tensor.gelu_tanh),
    (F.gelu, Tensor.gelu),
    (F.silu, Tensor.silu),
]
DEEPEST = 8
LARGEST_HEAD = 256


def operands(at: Call, value: Any, name: str, count: int) -> list[Any]:
    """The `count` arguments of the call that made `value`, if that has this name and no options. Else each is None."""
    origin = at.origin(at.narrowest(value))
    return origin.args if (origin.name, len(origin.args)) == (name, count) and not origin.kwargs else [None] * count


def is_number(value: object) -> bool:
    return isinstance(value, (int, float))


class Curve(NamedTuple):
    """An analytic function of one tensor."""

    root: Tensor
    function: Callable[[torch.Tensor], Any]


def curve_of(at: Call, origin: Origin, depth: int) -> Curve | None:
    name, args = origin.name, origin.args
    is_power = name != "pow" or is_number(args[1]) and args[1] in (2, 3)
    if depth == 0 or ANALYTIC.get(name) != len(args) or origin.kwargs or not is_power:
        return None
    if not all(is_number(own) or isinstance(own, Tensor) and own.dtype in FLOATS for own in args):
        return None
    tensors = {own: at.narrowest(own) for own in args if isinstance(own, Tensor)}
    inner = {own: curve_of(at, at.origin(narrow), depth - 1) or Curve(narrow, lambda x: x) for own, narrow in tensors.items()}
    if len(roots := {own.root for own in inner.values()}) != 1:
        return None
    return Curve(roots.pop(), lambda x: origin.target(*(inner[own].function(x) if own in inner else own for own in args)))


def activation(at: Call, origin: Origin) -> Tensor | None:
    """Analytic functions that agree on so many points are one function, however it is written."""
    if (curve := curve_of(at, origin, DEEPEST)) is None:
        return None
    points = torch.linspace(-8, 8, 100, dtype=torch.float64, device="cpu").sinh()
    found = curve.function(points)
    for reference, method in ACTIVATIONS:
        if torch.allclose(found, reference(points), rtol=1e-7, atol=1e-8):
            result = method(at.cast(curve.root))
            if curve.root.dtype == "bf16" and result.dtype == "f32":
                at.lowering.origins.rounds_by(result, lambda method=method: method(curve.root))  # type: ignore[misc]
            return result
    return None


def rms_norm(at: Call, x: Any, scale: Any) -> Tensor | None:
    """`x * rsqrt(mean(x ** 2, -1, keepdim=True) + epsilon)`"""
    variance, epsilon = operands(at, operands(at, scale, "rsqrt", 1)[0], "add", 2)
    squares, axes, keeps = operands(at, variance, "mean", 3)
    base, exponent = operands(at, squares, "pow", 2)
    base = base if is_number(exponent) and exponent == 2 else operands(at, squares, "square", 1)[0]
    if not (isinstance(x, Tensor) and base and at.narrowest(base) is at.narrowest(x) and x.dtype in FLOATS and x.shape):
        return None
    is_last = axes and [axis_of(own, x) for own in axes] == [len(x.shape) - 1]
    if not (is_last and keeps and is_number(epsilon) and 0 < epsilon < 1):
        return None
    result, narrow = at.cast(for_norm(at, x, centres=False)).rms_norm(None, epsilon), at.narrowest(x)
    if narrow.dtype == "bf16" and result.dtype == "f32":
        at.lowering.origins.rounds_by(result, lambda: narrow.rms_norm(None, epsilon))
    return result


def half_of(at: Call, part: Any, x: Tensor) -> int | None:
    """Which half of `x`'s last axis `part` is."""
    origin, size = at.origin(part), x.shape[-1]
    if not (origin.args and origin.args[0] is x and part.shape == [*x.shape[:-1], size / 2]):
        return None
    if origin.name == "slice" and 3 <= len(origin.args) <= 4 and not origin.kwargs:
        return {0: 0, size // 2: 1}.get(slice(origin.args[2], None).indices(size)[0])
    return origin.part if origin.name in ("chunk", "split") else None


def rotary(at: Call, plain: Any, turned: Any) -> Tensor | None:
    """`x * cos + cat([-second, first], -1) * sin`, where the two are the halves of `x`."""
    (x, cos), (partner, sin) = (operands(at, own, "mul", 2) for own in (plain, turned))
    parts = operands(at, partner, "cat", 2)[0]
    if not (isinstance(x, Tensor) and x.shape == at.shape and parts and len(parts) == 2 and partner.shape == at.shape):
        return None
    if (half_of(at, operands(at, parts[0], "neg", 1)[0], x), half_of(at, parts[1], x)) != (1, 0) or x.dtype not in FLOATS:
        return None
    if not all(isinstance(own, Value) and list(own.shape[-1:]) == at.shape[-1:] for own in (cos, sin)):
        return None
    if (cos := tensor_of(cos)).is_tracked or (sin := tensor_of(sin)).is_tracked:
        return None
    # In the order of `x`'s memory, so that the result lies as it does.
    order = sorted(range(len(x.shape) - 1), key=lambda axis: -x.strides[axis]) + [len(x.shape) - 1]
    back = sorted(range(len(order)), key=order.__getitem__)

    def halves(own: Tensor) -> list[Tensor]:
        own = own.reshape([1] * (len(order) - len(own.shape)) + own.shape).permute(order)
        return own.reshape([*own.shape[:-1], 2, own.shape[-1] // 2]).split(-2, [1, 1])

    (cos_0, cos_1), (sin_0, sin_1) = (halves(own.cast("f32")) for own in (cos, sin))
    is_first = Tensor.arange(2, "i64").reshape([2, 1]).eq(0)

    def times(own: Tensor, matrix: list[list[Tensor]], dtype: str) -> Tensor:
        first, second = (half.mul(is_first.select(*column)) for half, column in zip(halves(own), matrix, strict=True))
        return first.add(second).cast(dtype).reshape([x.shape[axis] for axis in order]).permute(back)

    def result(dtype: str) -> Tensor:
        value = times(x.detach(), [[cos_0, sin_1], [sin_0.neg(), cos_1]], dtype)
        return value.with_gradient(x, lambda gradient: times(gradient, [[cos_0, sin_0.neg()], [sin_1, cos_1]], x.dtype))

    return at.lowering.origins.rounds_by(result(at.dtype), lambda: result("bf16"))


class Scores(NamedTuple):
    """`scale * query @ key.mT + bias`"""

    query: Tensor
    key: Tensor
    scale: float
    bias: Tensor | None


def scores_of(at: Call, value: Any, depth: int) -> Scores | None:
    if not isinstance(value, Tensor) or depth == 0 or (origin := at.origin(at.narrowest(value))).kwargs:
        return None
    name, args = origin.name, origin.args
    if name in ("matmul", "bmm") and all(isinstance(own, Tensor) and own.shape[:-2] == value.shape[:-2] for own in args):
        if min(len(own.shape) for own in args) < 3:
            return None
        key, *axes = operands(at, args[1], "transpose", 3)
        is_plain = key and {axis_of(own, key) - len(key.shape) for own in axes} == {-1, -2}
        return Scores(args[0], key if is_plain else args[1].t(), 1, None)
    if name not in ("mul", "div", "add", *RESHAPES) or not (inner := scores_of(at, args[0], depth - 1)):
        return None
    if name in RESHAPES:
        bias = inner.bias and inner.bias.broadcast_to(args[0].shape).reshape(value.shape)
        return inner._replace(bias=bias) if args[0].shape[-2:] == value.shape[-2:] else None
    if len(args) != 2 or args[0].shape != value.shape:
        return None
    if name == "add" and isinstance(args[1], Value):
        term = by_rows(tensor_of(args[1]).cast("f32"))
        return inner._replace(bias=inner.bias.add(term) if inner.bias else term)
    if name != "add" and is_number(args[1]) and 1e-9 < args[1] < 1e9 and inner.bias is None:
        return inner._replace(scale=inner.scale * args[1] if name == "mul" else inner.scale / args[1])
    return None


def spelled_attention(at: Call, weights: Any, value: Any) -> Tensor | None:
    """`softmax(scores, -1) @ value`. In f32, the matmuls are faster than the fused kernel."""
    origin = at.origin(weights)
    if at.dtype == "f32" or origin.name != "softmax" or axis_of(origin.args[1], weights) != len(weights.shape) - 1:
        return None
    scores = scores_of(at, origin.args[0], DEEPEST)
    if not (scores and isinstance(value, Tensor) and scores.query.shape[:-2] == value.shape[:-2] == weights.shape[:-2]):
        return None
    if not 0 < max(scores.query.shape[-1], value.shape[-1]) <= LARGEST_HEAD:
        return None
    return attend(at, [scores.query, scores.key, value], Masks(), scores.bias, scores.scale, 0)


def moves_rows(origin: Origin, shape: list[int]) -> bool:
    """Whether a call whose result has `shape` only reorders the rows along the last axis."""
    name, args, last = origin.name, origin.args, len(shape) - 1
    if name not in ("roll", "permute", *RESHAPES) or origin.kwargs or not isinstance(args[0], Tensor):
        return False
    if name == "roll":
        return len(args) == 3 and bool(args[2]) and all(axis_of(own, args[0]) != last for own in args[2])
    return last > 0 and args[0].shape[-1:] == shape[-1:] and (name != "permute" or axis_of(args[1][-1], args[0]) == last)


def rolled_rows(at: Call, origin: Origin) -> Tensor | None:
    """A roll with the rearrangements around it, as one gather of whole rows."""
    chain: list[tuple[Origin, list[int]]] = []
    shape, width = at.shape, at.shape[-1:]
    while moves_rows(origin, shape) and len(chain) < DEEPEST:
        chain.append((origin, shape))
        origin, shape = at.origin(origin.args[0]), origin.args[0].shape
    if not any(own.name == "roll" for own, _ in chain):
        return None
    base: Tensor = chain[-1][0].args[0]
    rows = torch.arange(math.prod(shape[:-1]), device="cpu").view(*shape[:-1], 1)
    for own, shape in reversed(chain):
        rows = rows.reshape(*shape[:-1], 1) if own.name in RESHAPES else own.target(rows, *own.args[1:])

    def moved(x: Tensor, order: torch.Tensor, shape: list[int]) -> Tensor:
        return x.reshape([len(order), *width]).gather_rows(tensor_of(order)).reshape(shape)

    order = rows.flatten()
    return moved(base.detach(), order, at.shape).with_gradient(
        base, lambda gradient: moved(gradient, order.argsort(), base.shape)
    )


def idiom_of(at: Call, origin: Origin) -> Tensor | None:
    """The result of a call that completes one."""
    if not (at.results and at.results[0].dtype.is_floating_point) or 0 in at.shape:
        return None
    # Only a reshape of permuted axes may have to copy.
    if origin.name == "roll" or origin.name in RESHAPES and at.origin(origin.args[0]).name == "permute":
        return rolled_rows(at, origin)
    if len(origin.args) != 2 or origin.kwargs:
        return None
    first, second = origin.args
    if origin.name == "mul":
        return rms_norm(at, first, second) or rms_norm(at, second, first) or activation(at, origin)
    if origin.name == "add":
        return rotary(at, first, second) or rotary(at, second, first) or residual(at, origin)
    return spelled_attention(at, first, second) if origin.name in ("matmul", "bmm") else None
