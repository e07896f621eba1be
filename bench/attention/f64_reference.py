"""Random inputs for a case, and its results in f64 by the definition, with gradients from autograd."""

import numpy as np
import torch
from cuda_launch import Inputs, divide_up, drop_below
from torch import Tensor
from variants import Case

UNATTENDED = 1e30


def random_inputs(case: Case) -> Inputs:
    dtype = torch.float16 if case.f16 else torch.bfloat16
    heads = [case.heads, case.key_heads, case.key_heads]

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    def broadcast(full: str) -> list[int]:
        sizes = {"b": case.batch, "h": case.heads, "q": case.queries}
        return [size if axis in full else 1 for axis, size in sizes.items()] + [case.keys]

    if case.layout == "packed":
        parts = normal(case.batch, max(case.queries, case.keys), sum(heads), case.size).transpose(1, 2).split(heads, dim=1)
        d_out = normal(case.batch, case.queries, case.heads, case.size).transpose(1, 2)
    else:
        parts = [normal(case.batch, count, max(case.queries, case.keys), case.size) for count in heads]
        d_out = normal(case.batch, case.heads, case.queries, case.size)
    inputs = Inputs(parts[0][:, :, : case.queries], parts[1][:, :, : case.keys], parts[2][:, :, : case.keys], d_out)
    if case.shift:
        inputs.q[..., 0], inputs.k[..., 0] = case.shift / case.softmax_scale / 16, 16
    if case.offset is not None:
        inputs.offsets = torch.tensor([case.offset - 7 * i for i in range(case.batch)], dtype=torch.int32).cuda()
    if case.documents:
        shape = (case.batch, 2 * divide_up(case.keys, abs(case.documents)))
        lengths = torch.full(shape, case.documents) if case.documents > 0 else torch.randint(1 - case.documents, shape)
        inputs.boundaries = lengths.cumsum(1).clamp(max=case.keys).int().cuda()
    if case.padding:
        # Padding on the right, and in the last entry on the left, which under a causal mask leaves whole rows masked.
        padding = torch.arange(case.keys) < torch.randint(case.keys // 2, case.keys + 1, (case.batch, 1))
        padding[-1] = padding[-1].flip(0)
        if case.holes:
            padding[1:] &= torch.rand(case.batch - 1, case.keys) < 0.8
        inputs.padding = padding.cuda()
    if case.mask:
        mask = torch.rand(broadcast(case.mask)) < 0.7
        mask[:, :, 5::17] = False
        inputs.mask = mask.cuda()
    if case.bias:
        inputs.bias = normal(*broadcast(case.bias)).to(torch.float32 if case.bias_f32 else dtype)
        inputs.bias[..., 3::29] = -torch.inf
    if case.dropout:
        inputs.generator = torch.randint(1 << 62, (2,)).cuda()
    return inputs


def philox(seed: int, blocks: np.ndarray) -> np.ndarray:
    """The four words of each of these Philox4x32-10 blocks, along a new last axis."""
    word = 0xFFFFFFFF
    a, b, c, d = blocks >> 16 & word, blocks >> 48, blocks & 0xFFFF, np.zeros_like(blocks)
    for step in range(10):
        low, high = 0xD2511F53 * a, 0xCD9E8D57 * c
        key_low, key_high = (seed + step * 0x9E3779B9) & word, ((seed >> 32) + step * 0xBB67AE85) & word
        a, b, c, d = high >> 32 ^ b ^ key_low, high & word, low >> 32 ^ d ^ key_high, low & word
    return np.stack([a, b, c, d], axis=-1)


def dropout_factors(case: Case, generator: Tensor, head: int) -> Tensor:
    """[batch, query, key], by the layout that dropout.cuh describes."""
    seed, first = generator.tolist()
    down, across = divide_up(case.queries, 16), divide_up(case.keys, 16)
    count = down * across * 32
    starts = np.array([first + (batch * case.heads + head) * count for batch in range(case.batch)], dtype=np.uint64)
    words = philox(seed, starts[:, None] + np.arange(count, dtype=np.uint64)).astype(np.int64)
    query, key = np.arange(case.queries)[:, None], np.arange(case.keys)[None, :]
    block = (query // 16 * across + key // 16) * 32 + 4 * (query % 8) + key % 8 // 2
    bits = words[:, block, query % 16 // 8 + 2 * (key % 16 // 8)] >> 16 * (key % 2) & 0xFFFF
    return torch.from_numpy((bits >= drop_below(case)) * 65536 / (65536 - drop_below(case))).cuda()


def visible_keys(case: Case, inputs: Inputs, first_query: int) -> Tensor:
    """[batch, query, key]: everything but the boolean mask, which can differ by head."""
    key = torch.arange(case.keys, device="cuda").expand(case.batch, 1, -1)
    position = torch.arange(first_query, case.queries, device="cuda").expand(case.batch, -1)[:, :, None]
    if inputs.offsets is not None:
        position = position + inputs.offsets[:, None, None]
    visible = torch.ones(case.batch, position.shape[1], case.keys, dtype=torch.bool, device="cuda")
    if case.causal:
        visible &= key <= position
    if case.before >= 0:
        visible &= key >= position - case.before
    if case.after >= 0:
        visible &= key <= position + case.after
    if inputs.boundaries is not None:
        of_query, of_key = ((each[..., None] >= inputs.boundaries[:, None, None]).sum(-1) for each in (position, key))
        visible &= (of_query == of_key) & (position >= 0) & (position < case.keys)
    if inputs.padding is not None:
        visible &= inputs.padding[:, None]
    return visible


def reference(case: Case, inputs: Inputs, first_query: int, stored_out: Tensor | None = None) -> dict[str, Tensor]:
    """The results for the queries from `first_query` on, as if the earlier ones did not exist.

    With `stored_out`, the gradients take D = rowsum(dO * O) from that rounded O, as every fused backward pass does.
    """
    tensors = {"dq": inputs.q[:, :, first_query:], "dk": inputs.k, "dv": inputs.v}
    if inputs.bias is not None:
        tensors["d_bias"] = inputs.bias
    leaves = {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}
    visible = visible_keys(case, inputs, first_query)
    outs, stats = [], []
    for head in range(case.heads):
        key_head = head // (case.heads // case.key_heads)
        scores = leaves["dq"][:, head] @ leaves["dk"][:, key_head].mT * case.softmax_scale
        if case.cap:
            scores = case.cap * torch.tanh(scores / case.cap)
        if inputs.bias is not None:
            scores = scores + leaves["d_bias"][:, head % inputs.bias.shape[1]]
        counts = visible if inputs.mask is None else visible & inputs.mask[:, head % inputs.mask.shape[1]]
        scores = scores.masked_fill(~counts, -torch.inf)
        empty = scores.isneginf().all(-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        log_sum = scores.logsumexp(-1)
        weights = scores.softmax(-1).masked_fill(empty, 0)
        if inputs.generator is not None:
            weights = weights * dropout_factors(case, inputs.generator, head)
        out = weights @ leaves["dv"][:, key_head]
        d_out = inputs.d_out[:, head, first_query:].double()
        loss = (out * d_out).sum()
        if stored_out is not None:
            # The log-sum's gradient is P, which is also what multiplies D.
            loss = loss + (log_sum * ((out.detach() - stored_out[:, head, first_query:]) * d_out).sum(-1)).sum()
        loss.backward()
        outs.append(out.detach())
        stats.append(log_sum.detach().masked_fill(empty[..., 0], UNATTENDED))
    return {"out": torch.stack(outs, 1), "stats": torch.stack(stats, 1)} | {name: leaf.grad for name, leaf in leaves.items()}
