"""Scaled dot-product attention. A mask is taken apart into the kinds whose hidden tiles the fused kernel skips."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .._alias import Value, tensor_of
from .._errors import require
from .._native import Tensor
from .table import Call, narrow, rule


@dataclass
class Masks:
    causal: bool = False
    window: int | None = None
    padding: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None


def factors(at: Call, mask: Value) -> Iterator[Value]:
    """Masks that broadcast, and whose conjunction is `mask`."""
    name, args = at.origin(mask)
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


def taken_apart(at: Call, mask: Value, causal: bool, lead: list[int], queries: int, keys: int) -> Masks:
    masks = Masks(causal)
    if isinstance(mask, torch.Tensor) and mask.is_floating_point():
        is_kept = mask == 0
        if bool((is_kept | mask.isneginf()).all()):
            mask = is_kept
    if mask.dtype not in ("bool", torch.bool):
        masks.bias = as_4d(tensor_of(mask), lead)
        return masks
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
    name, args = at.origin(x)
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
    lead, queries, keys = at.shape[:-2], query.shape[-2], key.shape[-2]
    if (shorter := (ungrouped(at, key), ungrouped(at, value)))[0].shape[:-2] == shorter[1].shape[:-2]:
        key, value = shorter
    q, k, v = (as_4d(at.cast(tensor_of(own)), lead) for own in (query, key, value))
    require(k.shape[1] == v.shape[1] or 1 in (k.shape[1], v.shape[1]), "keys and values with different numbers of heads")
    batch, heads, size = math.prod(lead[:-1]), math.prod(lead[-1:]), max(q.shape[3], v.shape[3])

    def fitted(x: Tensor, heads: int) -> Tensor:
        # The kernel has one size for all three, and zeros change no score.
        x = x if x.shape[3] == size else x.pad(3, [0, size - x.shape[3]], 0)
        return x if x.shape[:2] == [batch, heads] else x.broadcast_to([batch, heads, *x.shape[2:]])

    masks = Masks(is_causal) if attn_mask is None else taken_apart(at, attn_mask, is_causal, lead, queries, keys)
    if dropout_p > 0:
        at.draws()
    scale, shared = max(q.shape[3], 1) ** -0.5 if scale is None else scale, max(k.shape[1], v.shape[1])
    mixed = fitted(q, heads).attention(fitted(k, shared), fitted(v, shared), masks, scale, dropout_p)
    return narrow(mixed, 3, 0, at.shape[-1]).reshape(at.shape)
