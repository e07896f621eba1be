"""Convolutions over one, two and three axes."""

from .._native import Tensor
from .table import Call, Sizes, narrow, of_image, repeated, rule


@rule("conv1d", "conv2d", "conv3d")
def conv(
    at: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    rank, x = len(weight.shape) - 2, batched(at.cast(x), weight)
    if isinstance(padding, str):
        spans = [
            step * (size - 1) * (padding == "same") for step, size in zip(repeated(dilation, rank), weight.shape[2:], strict=True)
        ]
        padding = [span // 2 for span in spans]
        for axis, span in enumerate(spans):
            x = x.pad(2 + axis, [0, 1], 0) if span % 2 else x
    window = [repeated(sizes, rank) for sizes in (stride, padding, dilation)]
    if groups == 1 and {*x.shape[2:], *weight.shape[2:]} == {1} and not any(window[1]):
        # On one pixel, as in squeeze-and-excitation, it is a linear layer.
        return x.reshape(x.shape[:2]).linear(at.cast(weight).reshape(weight.shape[:2]), at.cast_given(bias)).reshape(at.shape)
    return (x.conv1d, x.conv2d, x.conv3d)[rank - 1](at.cast(weight), at.cast_given(bias), window, groups).reshape(at.shape)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    at: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    rank = len(weight.shape) - 2
    if rank == 3:
        sizes = [repeated(own, 3) for own in (stride, padding, dilation, output_padding)]
        return by_layers(at, batched(at.cast(x), weight), at.cast(weight), at.cast_given(bias), sizes, groups)
    # A sequence is an image of one row.
    x, weight = (
        own.reshape(own.shape[:2] + [1] * (2 - rank) + own.shape[2:]) for own in (batched(at.cast(x), weight), at.cast(weight))
    )
    options = (stride, 1), (padding, 0), (dilation, 1), (output_padding, 0)
    *window, extra = (of_image(sizes, rank, absent) for sizes, absent in options)
    return x.conv_transpose2d(weight, at.cast_given(bias), window, groups, extra).reshape(at.shape)


def by_layers(at: Call, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: list[list[int]], groups: int) -> Tensor:
    """A transposed convolution of a volume. Each layer gives an image for each layer of the kernel, and those are added up."""
    (batch, channels, layers, *sides), (outputs, depth, *new_sides), taps = x.shape, at.shape[-4:], weight.shape[2]
    (stride, padding, dilation, extra), (*window, more) = (own[0] for own in sizes), (own[1:] for own in sizes)
    images = x.transpose(1, 2).reshape([batch * layers, channels, *sides])
    images = images.conv_transpose2d(
        weight.reshape([channels, weight.shape[1] * taps, *weight.shape[3:]]), None, window, groups, more
    )
    images = images.reshape([batch, layers, outputs, taps, *new_sides]).permute([1, 3, 0, 2, 4, 5])
    places = Tensor.arange(layers, "i64").reshape([layers, 1]).mul(stride).add(Tensor.arange(taps, "i64").mul(dilation))
    whole = images.scatter_add_rows(places, (layers - 1) * stride + (taps - 1) * dilation + 1 + extra)
    result = narrow(whole, 0, padding, depth).permute([1, 2, 0, 3, 4])
    return (result if bias is None else result.add(bias.reshape([outputs, 1, 1, 1]))).reshape(at.shape)


@rule("convolution")
def convolution(
    at: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    if transposed:
        return conv_transpose(at, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(at, x, weight, bias, stride, padding, dilation, groups)


def batched(x: Tensor, weight: Tensor) -> Tensor:
    return x.reshape([1] * (len(weight.shape) - len(x.shape)) + x.shape)
