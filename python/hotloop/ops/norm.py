"""Layer, RMS, group, instance and batch norm."""

import math

import torch

from .._errors import Lacking, require
from .._native import State, Tensor
from .residual import for_norm, is_post_norm, with_bf16_gradient
from .table import Call, rule


def as_rows(x: Tensor | None, rank: int) -> Tensor | None:
    """With the last `rank` axes merged."""
    return None if x is None else x.reshape([*x.shape[: len(x.shape) - rank], math.prod(x.shape[len(x.shape) - rank :])])


@rule("layer_norm")
def layer_norm(
    at: Call,
    x: Tensor,
    shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    read = for_norm(at, x, centres=True) if len(shape) == 1 else x
    rows, weight, bias = (as_rows(own, len(shape)) for own in (at.widened(read), weight, bias))
    assert rows is not None
    result = rows.layer_norm(weight, bias, eps).reshape(at.shape)
    return with_bf16_gradient(result) if is_post_norm(at, x) else result


@rule("rms_norm")
def rms_norm(at: Call, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    rows, weight = (as_rows(own, len(shape)) for own in (at.widened(for_norm(at, x, centres=False)), weight))
    assert rows is not None
    return rows.rms_norm(weight, torch.finfo(torch.float32).eps if eps is None else eps).reshape(at.shape)


@rule("group_norm")
def group_norm(
    at: Call,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    # What a convolution leaves has a kernel of its own, whose result is rounded to 16 bits.
    return (x if x.strides[1] == 1 else at.widened(x)).group_norm(groups, weight, bias, eps)


@rule("batch_norm")
def batch_norm(
    at: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if 0 in x.shape:
        return x
    batch, channels, *rest = x.shape
    weight, bias = (Tensor.full([channels], absent, "f32") if own is None else own for own, absent in ((weight, 1), (bias, 0)))
    if not training:
        assert mean is not None and variance is not None
        shape, scale = [channels] + [1] * len(rest), variance.cast("f32").add(eps).rsqrt().mul(weight)
        return x.cast("f32").sub(mean.reshape(shape)).mul(scale.reshape(shape)).add(bias.reshape(shape))
    images = x if len(rest) == 2 else x.reshape([batch, channels, 1, math.prod(rest)])
    running = [running_state(at, own, channels) for own in (mean, variance)]
    return images.batch_norm([weight, bias], running, momentum, eps).reshape(at.shape)


def running_state(at: Call, statistic: Tensor | None, channels: int) -> State:
    if statistic is None:
        return State.zeros([channels], "f32")
    if statistic.dtype != "f32" or (state := at.lowering.state(statistic)) is None:
        raise Lacking("running statistics that are not float32 buffers")
    return state


@rule("instance_norm")
def instance_norm(
    at: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(at, x, weight, bias, mean, variance, False, momentum, eps, False)
    require(mean is None and variance is None, "the option track_running_stats")
    return x.group_norm(x.shape[1], weight, bias, eps)
