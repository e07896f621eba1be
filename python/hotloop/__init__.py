"""Trains an unchanged PyTorch model with Hotloop's step compiler. See `compile`."""

from ._errors import UnsupportedError
from ._native import DataError, Error
from ._shards import gathered, shard
from ._step import Step, compile, set_memory_limit

__all__ = ["DataError", "Error", "Step", "UnsupportedError", "compile", "gathered", "set_memory_limit", "shard"]
