"""LSTMs, which are fused. GRUs and plain RNNs take PyTorch's decomposition into steps."""

from .._errors import require
from .._native import Tensor
from .elementwise import dropout
from .table import Call, narrow, rule


@rule("lstm.input")
def lstm(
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
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    require(len(params) == num_layers * directions * each, "the option proj_size")
    stacks = [[at.cast(own) for own in params[start : start + each]] for start in range(0, len(params), each)]
    stacks = [own + [Tensor.full(own[0].shape[:1], 0, at.dtype)] * (4 - each) for own in stacks]
    x = at.cast(x) if batch_first else at.cast(x).transpose(0, 1)
    # Layers go to the kernel together unless something comes between them.
    together = 1 if bidirectional or (train and p > 0) else num_layers
    hidden, cell = [], []
    for layer in range(0, num_layers, together):
        x, outputs = dropout(at, x, p, train and layer > 0), []
        for direction in range(directions):
            first = layer * directions + direction
            states = [narrow(own, 0, first, together) for own in hx]
            output, last_hidden, last_cell = (x.flip(1) if direction else x).lstm(stacks[first : first + together], *states)
            outputs.append(output.flip(1) if direction else output)
            hidden.append(last_hidden)
            cell.append(last_cell)
        x = Tensor.concat(outputs, 2) if bidirectional else outputs[0]
    last = (Tensor.concat(own, 0).reshape(meta.shape) for own, meta in zip((hidden, cell), at.results[1:], strict=True))
    return [x if batch_first else x.transpose(0, 1), *last]
