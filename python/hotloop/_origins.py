"""Where each value of a recording came from, and its forms in other types.

Values never change, so a rule may go back to the operands of an earlier call. What that leaves unread is dropped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._alias import Value
from ._native import Tensor


class Origin(NamedTuple):
    """A call. One that only copies or casts is no origin."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    target: Any = None
    # Which result, if there are several.
    part: int | None = None


UNKNOWN = Origin("", [], {})


class Origins:
    def __init__(self) -> None:
        # By the ids of values, which these keep alive.
        self._origins: dict[int, tuple[Value, Origin]] = {}
        self._casts: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}
        self._narrow: dict[int, Tensor] = {}
        self._rounders: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def add(self, value: Value, origin: Origin) -> None:
        self._origins.setdefault(id(value), (value, origin))

    def of(self, value: Value) -> Origin:
        return self._origins.get(id(value), (value, UNKNOWN))[1]

    def narrowest(self, tensor: Tensor) -> Tensor:
        """The 16-bit floats that `tensor` was widened from, or else itself."""
        return self._narrow.get(id(tensor), tensor)

    def rounds_by(self, tensor: Tensor, rounder: Callable[[], Tensor]) -> Tensor:
        """Notes a cheaper way than a cast to `tensor`'s values in bf16."""
        self._rounders[id(tensor)] = tensor, rounder
        return tensor

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """All readers share one cast, so that their gradients are added before it, where matmuls can do that."""
        if tensor.dtype == dtype:
            return tensor
        if (narrow := self.narrowest(tensor)).dtype == dtype:
            return narrow
        if (key := (id(tensor), dtype)) not in self._casts:
            result = self._rounders[id(tensor)][1]() if dtype == "bf16" and id(tensor) in self._rounders else tensor.cast(dtype)
            self._casts[key] = tensor, result
            if dtype == "f32" and tensor.dtype in ("f16", "bf16"):
                self._narrow[id(result)] = tensor
            elif dtype in ("f16", "bf16") and (origin := self.of(tensor)).name == "softmax":
                self.add(result, origin)
        return self._casts[key][1]
