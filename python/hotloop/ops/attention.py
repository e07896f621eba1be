"""Scaled dot-product attention. A mask is taken apart into the kinds whose hidden tiles the fused kernel skips."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._alias import Value, tensor_of
from .._errors import require
from .._memory import Meta
from .._native import Tensor
from .table import Call, narrow, rule
from .view import RESHAPES, VIEWS

# Attention hides a key whose bias is below this.
HIDING = -1e30
# A block sums one tile of a bias's gradient over the batch. So few tiles would leave a GPU idle.
BIAS_TILE, FEWEST_BIAS_TILES = 64, 128


@dataclass
class Masks:
    causal: bool = False
    window: int | None = None
    padding: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None


def factors(at: Call, mask: Value) -> Iterator[Value]:
    """Masks that broadcast, and whose conjunction is `mask`."""
    name, args, *_ = at.origin(mask)
    if name in ("expand", "broadcast_to"):
        yield from factors(at, args[0])
    elif name in ("__and__", "bitwise_and", "logical_and") and all(
        getattr(own, "dtype", 0) in ("bool", torch.bool) for own in args
    ):
        yield from factors(at, args[0])
        yield from factors(at, args[1])
    else:
        yield mask


def causal_reach(mask: torch.Tensor, queries: int, keys: int) -> int | None:
    """How many keys up to its own position each query sees, if that is all that `mask` says."""
    matrices = mask.expand(*mask.shape[:-2], queries, keys)
    matrices = matrices[tuple(0 if step == 0 else slice(None) for step in matrices.stride()[:-2])]
    reach = int(matrices[..., 0].reshape(-1, queries)[0].sum())
    band = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril().triu(1 - reach)
    return reach if reach > 0 and torch.equal(matrices, band.expand_as(matrices)) else None


def both(known: Tensor | None, other: Tensor) -> Tensor:
    return other if known is None else known.minimum(other)


def split_bias(at: Call, mask: Value) -> tuple[Value | None, Value | None]:
    """What is added to the scores, and the bools that say which of them count."""
    if mask.dtype in ("bool", torch.bool):
        return None, mask
    if isinstance(mask, torch.Tensor):
        is_kept = mask == 0
        return (None, is_kept) if bool((is_kept | (mask < HIDING)).all()) else (mask, None)
    name, args, *_ = at.origin(mask)
    if (
        name != "where"
        or len(args) != 3
        or not bool(torch.as_tensor(is_constant(args[2]) and args[2] < HIDING, device="cpu").all())
    ):
        return mask, None
    if is_constant(args[1]) and not bool(torch.as_tensor(args[1] != 0, device="cpu").any()):
        return None, args[0]
    return (args[1], args[0]) if isinstance(args[1], Value) else (mask, None)


def is_constant(value: object) -> bool:
    return isinstance(value, (torch.Tensor, int, float))


def taken_apart(at: Call, mask: Value, masks: Masks, lead: list[int], queries: int, keys: int) -> Masks:
    for factor in factors(at, mask):
        if isinstance(factor, torch.Tensor) and factor.numel() > 0:
            if bool(factor.all()):
                continue
            if reach := causal_reach(factor, queries, keys):
                masks.causal = True
                masks.window = masks.window if reach >= queries else min(reach, masks.window or reach)
                continue
        own = as_4d(tensor_of(factor), lead)
        if own.shape[1:] == [1, 1, keys]:
            masks.padding = both(masks.padding, own.reshape([own.shape[0], keys]).broadcast_to([math.prod(lead[:-1]), keys]))
        else:
            masks.mask = both(masks.mask, own)
    return masks


def as_4d(x: Tensor, lead: list[int]) -> Tensor:
    """With one axis for the batch. `lead` has the result's axes up to that of the heads."""
    shape = [1] * (max(len(lead) + 2, 4) - len(x.shape)) + x.shape
    if len(shape) == 4 or math.prod(shape[:-3]) == 1:
        return x.reshape(shape[-4:])
    return x.broadcast_to(lead[:-1] + shape[-3:]).reshape([math.prod(lead[:-1]), *shape[-3:]])


def ungrouped(at: Call, x: Value) -> Value:
    """The keys or values before each head was repeated, which grouped-query attention does by itself."""
    name, args, *_ = at.origin(x)
    if name in ("reshape", "view") and (repeated := at.origin(args[0]))[0] == "expand":
        apart, wide = repeated[1][0], list(args[0].shape)
        if (
            len(wide) == 5
            and list(apart.shape) == [*wide[:2], 1, *wide[3:]]
            and list(x.shape) == [wide[0], wide[1] * wide[2], *wide[3:]]
        ):
            shorter: Value = apart.reshape([*wide[:2], *wide[3:]])
            return shorter
    return x


def packed(at: Call, qkv: list[Tensor]) -> Tensor | None:
    """The `[batch, position, 3, head, size]` tensor whose parts these are. Its gradient then needs no joining."""
    if not (len(shape := qkv[0].shape) == 4 and all(own.shape == shape for own in qkv)):
        return None
    batch, heads, positions, size = shape

    def place(view: Value) -> tuple[Value, torch.Tensor] | None:
        """The tensor of the whole size that `view` is of, and the same view of one that has no elements."""
        if math.prod(view.shape) == 3 * math.prod(shape) and list(view.shape[:2]) == [batch, positions]:
            return view, torch.empty(view.shape, device="meta")
        origin = at.origin(view)
        if origin.name not in VIEWS or (base := place(origin.args[0])) is None:
            return None
        own = (
            base[1].reshape(view.shape) if origin.name in RESHAPES else origin.target(base[1], *origin.args[1:], **origin.kwargs)
        )
        own = own if origin.part is None else own[origin.part]
        return (base[0], own) if own.untyped_storage() is base[1].untyped_storage() else None

    whole, places = [batch, positions, 3, heads, size], [place(own) for own in qkv]
    for found, part in zip(places, torch.empty(whole, device="meta").permute(2, 0, 3, 1, 4), strict=True):
        if not (found and places[0] and found[0] is places[0][0]):
            return None
        if (Meta.of(found[1]).axes, found[1].storage_offset()) != (Meta.of(part).axes, part.storage_offset()):
            return None
    return places[0] and at.cast(tensor_of(places[0][0])).reshape(whole)


def attend(at: Call, qkv: list[Value], masks: Masks, bias: Tensor | None, scale: float, dropout: float) -> Tensor:
    lead, (query, key, value) = at.shape[:-2], qkv
    name, args, kwargs, *_ = at.origin(query)
    if name == "mul" and not kwargs and isinstance(args[1], (int, float)) and 1e-9 < args[1] < 1e9:
        query, scale = args[0], scale * args[1]
    if (shorter := (ungrouped(at, key), ungrouped(at, value)))[0].shape[:-2] == shorter[1].shape[:-2]:
        key, value = shorter
    batch, heads = math.prod(lead[:-1]), math.prod(lead[-1:])
    if bias is not None:
        masks.bias = bias = as_4d(by_rows(bias), lead)
        tiles = math.prod(bias.shape[:2]) * math.prod(-(-size // BIAS_TILE) for size in bias.shape[2:])
        if bias.is_tracked and tiles < FEWEST_BIAS_TILES:
            masks.bias = bias.broadcast_to([batch, *bias.shape[1:]])
    tensors = [tensor_of(own) for own in (query, key, value)]
    if 0 not in at.shape and (whole := packed(at, tensors)):
        return whole.attention(None, masks, scale, dropout).transpose(1, 2)
    q, k, v = (as_4d(at.cast(own), lead) for own in tensors)
    require(k.shape[1] == v.shape[1] or 1 in (k.shape[1], v.shape[1]), "keys and values with different numbers of heads")
    size, shared = max(q.shape[3], v.shape[3]), max(k.shape[1], v.shape[1])

    def fitted(x: Tensor, heads: int) -> Tensor:
        # The kernel has one size for all three, and zeros change no score.
        x = x if x.shape[3] == size else x.pad(3, [0, size - x.shape[3]], 0)
        return x if x.shape[:2] == [batch, heads] else x.broadcast_to([batch, heads, *x.shape[2:]])

    mixed = fitted(q, heads).attention([fitted(k, shared), fitted(v, shared)], masks, scale, dropout)
    return narrow(mixed, 3, 0, at.shape[-1]).reshape(at.shape)


@rule("scaled_dot_product_attention", takes_constants=True)
def attention(
    at: Call,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    masks, (bias, mask) = Masks(is_causal), (None, None) if attn_mask is None else split_bias(at, attn_mask)
    if mask is not None:
        masks = taken_apart(at, mask, masks, at.shape[:-2], query.shape[-2], key.shape[-2])
    if dropout_p > 0:
        at.draws()
    scale = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    return attend(at, [query, key, value], masks, None if bias is None else at.cast(tensor_of(bias)), scale, dropout_p)


def by_rows(bias: Tensor) -> Tensor:
    """The kernel reads a row's keys together."""
    return bias.contiguous() if bias.shape and bias.strides[-1] > 1 else bias
