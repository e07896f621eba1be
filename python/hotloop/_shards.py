"""Parameters and optimizer states of which each rank holds a shard: a vector of some of their elements, in memory order."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from . import _ranks
from ._memory import Meta, current_stream, gpu_of, memory
from ._native import Error, Stream

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class Sharded:
    """What a parameter is a shard of."""

    whole: Meta
    # Inside `gathered`, it holds all of that.
    is_gathered: bool = False
    # What the latest `state_dict` holds for it.
    saved: Callable[[], torch.Tensor | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_gathered:
            raise Error("a sharded model can be copied or pickled only inside `with hotloop.gathered(model):`")
        return type(None), ()


def mark_of(tensor: torch.Tensor) -> Sharded | None:
    return getattr(tensor, "_hotloop_sharded", None)


def whole_meta(tensor: torch.Tensor) -> Meta:
    mark = mark_of(tensor)
    return mark.whole if mark else Meta.of(tensor)


class Splitter:
    """Cuts and joins tensors among the ranks of this process's job."""

    def __init__(self, stream: Stream, device: torch.device) -> None:
        self.stream, self.device = stream, device

    @staticmethod
    def on(device: torch.device) -> "Splitter":
        # A model may have moved to the CPU since it was sharded.
        device = next(iter(_ranks.JOINED), device)
        return Splitter(Stream(gpu_of(device), _ranks.own(device)), device)

    def takes(self, whole: Meta) -> bool:
        return whole.dtype in FLOATS and self.stream.shard_of(whole.shape) is not None

    def own(self, tensor: torch.Tensor, whole: Meta) -> torch.Tensor:
        """This rank's shard of `tensor`, which has the shape of `whole`. It is a view if it has the strides too."""
        if Meta.of(tensor).axes != whole.axes:
            tensor = tensor.new_empty_strided(whole.shape, whole.strides).copy_(tensor)
        return tensor.as_strided([tensor.numel()], [1])[slice(*self.stream.shard_of(whole.shape) or (None,))]

    def gather(self, shard: torch.Tensor, whole: Meta) -> torch.Tensor:
        """All ranks call this."""
        own = shard.to(self.device)
        result = own.new_empty(whole.shape)
        self.stream.gather(memory(self.stream, own), memory(self.stream, result, dense=True), current_stream(self.device))
        return result.to(shard.device).as_strided(whole.shape, whole.strides)

    def split(self, modules: Iterable[nn.Module], chosen: dict[torch.Tensor, str]) -> None:
        """Makes each large one of the `chosen` parameters of `modules` this rank's shard of rank 0's, one at a time."""
        new = [param for param in sorted(chosen, key=chosen.__getitem__) if not mark_of(param) and self.takes(Meta.of(param))]
        self._check_same([(chosen[param], param.shape) for param in new])
        for param in new:
            value = torch.empty_like(param.detach(), device=self.device).copy_(param.detach())
            self.stream.broadcast(memory(self.stream, value.as_strided([value.numel()], [1])), current_stream(self.device))
            param.grad, param.data = None, self.own(value, Meta.of(value)).clone()
            param._hotloop_sharded = Sharded(Meta.of(value))  # type: ignore[attr-defined, unused-ignore]
        for module in modules:
            if marks := [mark for param in module.parameters(recurse=False) if (mark := mark_of(param))]:
                # A deep copy leaves out a parameter's attributes, but meets its module's.
                module.__dict__["_hotloop_shards"] = marks
                if save_whole not in module._state_dict_hooks.values():
                    module.register_state_dict_post_hook(save_whole)
                    module.register_load_state_dict_pre_hook(load_own)

    def _check_same(self, params: list[tuple[str, torch.Size]]) -> None:
        if params:
            own = zlib.crc32(repr(params).encode())
            first = torch.tensor([own], device=self.device)
            self.stream.broadcast(memory(self.stream, first, dense=True), current_stream(self.device))
            if first.item() != own:
                raise Error("this rank has other parameters to shard than rank 0; all ranks must read the same ones")


def shards_in(module: nn.Module) -> Iterator[tuple[str, nn.Parameter, Sharded]]:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if (mark := mark_of(param)) and not mark.is_gathered:
            yield name, param, mark


def save_whole(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name, param, mark in shards_in(module):
        # The tensor that an earlier name has, so that tied weights stay tied.
        value = mark.saved()
        if value is None or all(own is not value for own in state.values()):
            value = Splitter.on(param.device).gather(param.detach(), mark.whole).cpu()
            mark.saved = weakref.ref(value)
        state[prefix + name] = value


def load_own(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
    for name, param, mark in shards_in(module):
        value, whole = state.get(prefix + name), mark.whole
        if metadata.get("assign_to_params_buffers"):
            raise Error(f"{prefix}{name} is sharded, so it cannot be loaded with assign=True")
        if isinstance(value, torch.Tensor) and value.shape == whole.shape:
            state[prefix + name] = Splitter.on(param.device).own(value.detach(), whole)
        elif isinstance(value, torch.Tensor):
            raise Error(f"{prefix}{name} has shape {list(value.shape)}, not {list(whole.shape)}")


def shard(model: nn.Module, device: torch.device | str | int) -> nn.Module:
    """Moves `model` to this rank's `device`, where it holds only a shard of each large parameter. All ranks call it.

    This is what `compile(..., shard="all")` does at its first step, for a model that is too large to be whole on a device.
    """
    place = torch.empty(0, device=device).device
    Splitter.on(place).split(model.modules(), {param: name for name, param in model.named_parameters()})
    return model.to(place)


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Makes the sharded parameters of `model` whole for a while, so that PyTorch can evaluate or edit it. All ranks enter it."""
    with contextlib.ExitStack() as stack:
        for param in model.parameters():
            if (mark := mark_of(param)) and not mark.is_gathered:
                splitter, own = Splitter.on(param.device), param.data
                param.data, mark.is_gathered = splitter.gather(own, mark.whole), True
                stack.callback(split_again, splitter, param, mark, own)
        yield


def split_again(splitter: Splitter, param: nn.Parameter, mark: Sharded, own: torch.Tensor) -> None:
    param.grad, param.data, mark.is_gathered = None, own.copy_(splitter.own(param.data, mark.whole)), False


def change_states(optimizer: torch.optim.Optimizer, stored: dict[str, Any], saves: bool) -> dict[str, Any]:
    """`stored`, with each of the states that a step shards whole on the host if it `saves`, and else as this rank's shard."""
    ids = (own for group in stored["param_groups"] for own in group["params"])
    params = (param for group in optimizer.param_groups for param in group["params"])
    states, splitters = dict(stored["state"]), functools.cache(Splitter.on)
    for key, param in zip(ids, params, strict=False):
        whole, splitter = whole_meta(param), splitters(param.device)
        if key not in states or not splitter.takes(whole):
            continue
        states[key] = dict(states[key])
        for name, value in states[key].items():
            if isinstance(value, torch.Tensor) and saves and value.ndim == 1:
                states[key][name] = splitter.gather(value, whole).cpu()
            elif isinstance(value, torch.Tensor) and not saves and value.shape == whole.shape:
                states[key][name] = splitter.own(value, whole).clone()
    return {**stored, "state": states}


def shards_states(optimizer: torch.optim.Optimizer, is_asked: bool) -> bool:
    """Whether all steps shard the optimizer's states from now on. Its `state_dict` is then what it would be with no sharding."""
    has_shards = any(mark_of(param) for group in optimizer.param_groups for param in group["params"])
    if (is_asked or has_shards) and not hasattr(optimizer, "_hotloop_sharded"):
        optimizer._hotloop_sharded = True  # type: ignore[attr-defined, unused-ignore]
        optimizer.register_state_dict_post_hook(functools.partial(change_states, saves=True))
        optimizer.register_load_state_dict_pre_hook(functools.partial(change_states, saves=False))
    return hasattr(optimizer, "_hotloop_sharded")
