"""Data-parallel jobs, whose processes a launcher such as `torchrun` has started."""

import atexit
import os
from collections.abc import Iterable

import torch

from ._errors import Problem, UnsupportedError
from ._memory import NAMES, memory
from ._native import Error, Rank, Stream

JOINED: dict[torch.device, Rank] = {}


def own(device: torch.device) -> Rank | None:
    """This process's rank, if there are several. It joins the others once, for all its steps."""
    launched = Rank.launched()
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if has_group and (count := torch.distributed.get_world_size()) != launched:
        raise UnsupportedError([Problem(f"a job of {count} ranks that RANK and WORLD_SIZE do not describe; use torchrun")])
    if launched == 1:
        return None
    if device.type != "cuda":
        raise UnsupportedError([Problem(f"a job of {launched} processes on the CPU; they talk through NCCL, and so need GPUs")])
    if JOINED and device not in JOINED:
        raise Error(f"this process has joined its job on {next(iter(JOINED))}, and cannot train on {device} too")
    if not JOINED:
        try:
            JOINED[device] = Rank.of_process(device.index)
        finally:
            # Joining has set it behind Python's back. PyTorch's own NCCL groups would all meet at that address.
            if "NCCL_COMM_ID" not in os.environ:
                os.unsetenv("NCCL_COMM_ID")
        atexit.register(leave, device)
    return JOINED[device]


def leave(device: torch.device) -> None:
    """The others need this rank's part in the steps that are still queued."""
    torch.cuda.synchronize(device)
    JOINED.pop(device).close()


def broadcast(stream: Stream, tensors: Iterable[torch.Tensor], device: torch.device, theirs: int) -> None:
    """Gives all ranks the values of rank 0. Each takes one copy's memory at a time."""
    for tensor in tensors:
        if tensor.device == device and tensor.dtype in NAMES and tensor.numel() > 0:
            distinct = tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]
            dense = distinct.contiguous()
            stream.broadcast(memory(stream, dense, dense=True), theirs)
            distinct.copy_(dense)
