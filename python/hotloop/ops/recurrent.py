"""LSTMs and GRUs, which are fused. Plain RNNs take PyTorch's decomposition into steps."""

from .._errors import require
from .._native import Tensor
from .elementwise import dropout
from .table import Call, narrow, rule


@rule("hotloop.recurrent")
def recurrent(
    at: Call,
    x: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """An LSTM has two states, and a GRU one."""
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    require(len(params) == num_layers * directions * each, "the option proj_size")
    stacks = [[at.cast(own) for own in params[start : start + each]] for start in range(0, len(params), each)]
    stacks = [own + [Tensor.full(own[0].shape[:1], 0, at.dtype)] * (4 - each) for own in stacks]
    x = at.cast(x) if batch_first else at.cast(x).transpose(0, 1)
    # Layers go to the kernel together unless dropout comes between them.
    together, lasts = directions if train and p > 0 else len(stacks), []
    for first in range(0, len(stacks), together):
        x, weights = dropout(at, x, p, train and first > 0), stacks[first : first + together]
        if len(hx) == 1:
            x, *last = x.gru(weights, bidirectional, narrow(hx[0], 0, first, together))
        else:
            x, *last = x.lstm(weights, bidirectional, [narrow(own, 0, first, together) for own in hx])
        lasts.append(last)
    states = (
        (Tensor.concat(parts, 0) if parts[1:] else parts[0]).reshape(meta.shape)
        for *parts, meta in zip(*lasts, at.results[1:], strict=True)
    )
    return [x if batch_first else x.transpose(0, 1), *states]
