"""The rules that turn ATen operators into Hotloop's calls, one file a family.

A rule takes a `Call` and then the operator's arguments, under ATen's names, with Hotloop's tensors in place of PyTorch's. It
needs no gradient, no in-place form and no final cast. It raises `Lacking` for an option that it does not have.
"""

from . import attention, conv, create, elementwise, index, loss, matmul, norm, pool, recurrent, reduce, view  # noqa: F401
from .create import FILLS, IN_PLACE_ONLY
from .idioms import idiom_of
from .table import RULES, Call, Rule, find
from .view import MOVES

__all__ = ["FILLS", "IN_PLACE_ONLY", "MOVES", "RULES", "Call", "Rule", "find", "idiom_of"]
