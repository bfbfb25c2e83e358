"""Convolution and its transpose.

Weights are laid out like the data: [outputs, *kernel, inputs / groups] with channels last, else
[outputs, inputs / groups, *kernel]. A depthwise convolution has a group for each input channel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import common_dtype, define, require
from moco_nb.canonical.windows import (
    Padding,
    Pads,
    Window,
    join_shape,
    kernel_of,
    split_shape,
    to_channels_first,
    to_channels_last,
)
from moco_nb.ir import Array, Dim, Shape, Value, dims
from moco_nb.ir.op import Rule

Ints = tuple[int, ...]


def _output_channels(x: Value, weights: Value, groups: int, channels_last: bool) -> Dim:
    require(x.rank == weights.rank, f"the weights {weights.type} do not fit the input {x.type}")
    channels = split_shape(x.shape, channels_last)[2]
    outputs, _, inputs = split_shape(weights.shape, channels_last)
    if dims.is_static((channels, inputs)) and channels != inputs * groups:
        require(False, f"the input has {channels} channels but the weights take {inputs * groups}")
    require(not isinstance(outputs, int) or outputs % groups == 0, "the groups are uneven")
    return outputs


def _conv_shape(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    strides: Ints,
    dilations: Ints,
    padding: Padding,
    groups: int,
    channels_last: bool,
) -> Shape:
    channels = _output_channels(x, weights, groups, channels_last)
    batch, sizes, _ = split_shape(x.shape, channels_last)
    window = Window(kernel_of(weights, channels_last), strides, dilations)
    return join_shape(batch, window.output_sizes(sizes, padding), channels, channels_last)


def _transposed_conv_shape(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    strides: Ints,
    dilations: Ints,
    padding: Pads,
    groups: int,
    channels_last: bool,
) -> Shape:
    channels = _output_channels(x, weights, groups, channels_last)
    batch, sizes, _ = split_shape(x.shape, channels_last)
    extents = Window(kernel_of(weights, channels_last), strides, dilations).extents
    axes = zip(sizes, strides, extents, padding, strict=True)
    spatial = [(size - 1) * stride + extent - sum(pads) for size, stride, extent, pads in axes]
    require(all(not isinstance(n, int) or n >= 0 for n in spatial), "the padding is too large")
    return join_shape(batch, spatial, channels, channels_last)


def in_either_layout(evaluate: Rule, images: int = 1) -> Rule:
    """An evaluation for both layouts, from one for channels last."""

    def wrapped(*arrays: Any, channels_last: bool, **attrs: Any) -> Any:
        if channels_last:
            return evaluate(*arrays, **attrs)
        rank = arrays[0].ndim
        moved = [array.transpose(to_channels_last(rank)) for array in arrays[:images]]
        return evaluate(*moved, *arrays[images:], **attrs).transpose(to_channels_first(rank))

    return wrapped


def _mix_channels(x: Array, matrix: Array, groups: int) -> Any:
    """Applies the [outputs, inputs / groups] weights of one kernel position."""
    outputs, inputs = matrix.shape
    if inputs == 1 and outputs == groups:
        return x * matrix[:, 0]
    rows = x.reshape(-1, groups, inputs).transpose(1, 0, 2)
    mixed = rows @ np.ascontiguousarray(matrix).reshape(groups, -1, inputs).mT
    return mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], outputs)


def _depthwise(patches: Array, taps: Array) -> Any:
    """A row's pixels and channels are one axis where they adjoin: numpy is slow on short loops."""
    count = taps.ndim - 1
    kernel, shape = "defghijklmnopqrstuvwxyz"[:count], patches.shape[:-count]
    patches = np.moveaxis(patches, (count, count + 1), (-2, -1))
    width, channels = patches.shape[-2:]
    if patches.size and patches.strides[-2] == channels * patches.strides[-1]:
        patches, taps = patches.reshape(*patches.shape[:-2], 1, -1), np.tile(taps, width)
    return np.einsum(f"...{kernel}ac,{kernel}c->...ac", patches, taps.copy()).reshape(shape)


def _conv(
    x: Array,
    weights: Array,
    bias: Array | None,
    *,
    strides: Ints,
    dilations: Ints,
    padding: Padding,
    groups: int,
) -> Any:
    window = Window(weights.shape[1:-1], strides, dilations)
    total: Any = 0 if bias is None else bias
    if (
        len(weights) == groups == x.shape[-1]
        and (patches := window.patches(x, padding)) is not None
    ):
        y = _depthwise(patches, np.moveaxis(weights[..., 0], 0, -1))
        return np.add(y, total, out=y)
    for position, seen in window.taps(x, padding):
        part = _mix_channels(seen, weights[:, *position], groups)
        total = np.add(part, total, out=part)
    return total


def _transposed_conv(
    x: Array,
    weights: Array,
    bias: Array | None,
    *,
    strides: Ints,
    dilations: Ints,
    padding: Pads,
    groups: int,
) -> Any:
    window, sizes = Window(weights.shape[1:-1], strides, dilations), x.shape[1:-1]
    whole = [(n - 1) * stride + extent for n, stride, extent in zip(sizes, strides, window.extents)]
    y = np.zeros((len(x), *whole, len(weights)), x.dtype)
    for position in np.ndindex(window.kernel):
        y[window.view(position, sizes)] += _mix_channels(x, weights[:, *position], groups)
    crops = np.array([(0, 0), *padding, (0, 0)])
    y = np.pad(y, np.maximum(-crops, 0))
    y = y[
        tuple(slice(before, n - after) for (before, after), n in zip(np.maximum(crops, 0), y.shape))
    ]
    return y if bias is None else y + bias


Conv = define(
    "Conv",
    "convolution",
    shape=_conv_shape,
    dtype=common_dtype,
    evaluate=in_either_layout(_conv, 2),
)
TransposedConv = define(
    "TransposedConv",
    "convolution",
    shape=_transposed_conv_shape,
    dtype=common_dtype,
    evaluate=in_either_layout(_transposed_conv, 2),
)
"""Each input element adds its kernel, unflipped, to the output. `padding` is then cropped from
each side; a negative amount adds zeros instead, and the bias is added last."""


class Convolution(Movement):
    def conv(
        self,
        x: Value,
        weights: Value,
        bias: Value | None = None,
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        padding: str | Sequence[Sequence[int]] = "valid",
        groups: int = 1,
        channels_last: bool = True,
        transposed: bool = False,
    ) -> Value:
        """`padding` is "valid", a pair for each spatial axis, or, unless transposed, "same"."""
        window = Window.of(kernel_of(weights, channels_last), strides, dilations)
        require(not (transposed and padding == "same"), "the padding must be explicit")
        return self.apply(
            TransposedConv if transposed else Conv,
            x,
            weights,
            bias,
            strides=window.strides,
            dilations=window.dilations,
            padding=window.padding(split_shape(x.shape, channels_last)[1], padding),
            groups=groups,
            channels_last=channels_last,
        )
