"""Operators that stand in a trace for those of PyTorch's that trace badly."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

DROPOUTS = F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout
LIBRARY = torch.library.Library("hotloop", "FRAGMENT")
# While PyTorch's own CTC is traced, it reads the lengths.
LIBRARY.define(
    "ctc_loss(Tensor x, Tensor labels, Tensor steps, Tensor counts, int blank, int reduction, bool zero_infinity) -> Tensor"
)
# PyTorch finds a recurrent layer's shapes by going through all its steps.
LIBRARY.define(
    "recurrent(Tensor x, Tensor[] states, Tensor[] params, bool has_biases, int layers, float dropout, bool train, "
    "bool bidirectional, bool batch_first) -> Tensor[]"
)
# An assertion about data, which the step makes each time.
LIBRARY.define("check(Tensor condition, str failure) -> Tensor")
LIBRARY.impl("check", lambda condition, failure: condition.all(), "CompositeExplicitAutograd")


@torch.library.register_fake("hotloop::ctc_loss", lib=LIBRARY)
def ctc_shape(x: torch.Tensor, labels: Any, steps: Any, counts: Any, blank: int, reduction: int, zero_infinity: bool) -> Any:
    return x.new_empty(x.shape[1:-1] if reduction == 0 else (), dtype=torch.float32)


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    lengths = (torch.as_tensor(own, device=log_probs.device) for own in (input_lengths, target_lengths))
    code = ["none", "mean", "sum"].index(reduction)
    return torch.ops.hotloop.ctc_loss(log_probs, targets.long(), *lengths, blank, code, zero_infinity)


@torch.library.register_fake("hotloop::recurrent", lib=LIBRARY)
def recurrent_shapes(x: torch.Tensor, states: list[torch.Tensor], *options: Any) -> list[torch.Tensor]:
    directions = 1 + options[-2]
    return [x.new_empty(*x.shape[:2], directions * states[0].shape[2]), *(x.new_empty(own.shape) for own in states)]


def recurrent(x: torch.Tensor, states: Any, *options: Any) -> Any:
    """An LSTM has two states, and a GRU one. Under autocast, both run in its type."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return tuple(torch.ops.hotloop.recurrent(x, [states] if isinstance(states, torch.Tensor) else states, *options))


def substitute(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
    """What to call in place of `func`, which may be itself."""
    if func in DROPOUTS and 0 <= kwargs.get("p", -1) <= 1 and (kwargs["p"] == 0 or not kwargs.get("training", True)):
        # Dropout that is off returns its input. A trace would copy that, and so miss a change in place to either.
        return lambda x, **_: x
    if func is F.ctc_loss:
        return ctc_loss
    # The form for packed sequences has one more tensor before the options.
    is_padded = (func is torch.lstm or func is torch.gru) and len(args) == 9 and isinstance(args[3], bool)
    return recurrent if is_padded else func
