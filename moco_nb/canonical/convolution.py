"""Convolution and its transpose. A depthwise convolution has a group for each input channel."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import define, require, require_shape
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
from moco_nb.ir import Array, Op, Shape, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.lowering import Rule

Ints = tuple[int, ...]


def _conv_shape(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    spatial: Rule,
    padding: Padding,
    groups: int,
    channels_last: bool,
    **steps: Ints,
) -> Shape:
    require(x.rank == weights.rank, "the weights {} do not fit the input {}", weights.type, x.type)
    batch, sizes, channels = split_shape(x.shape, channels_last)
    outputs, _, inputs = split_shape(weights.shape, channels_last)
    if dims.is_static((channels, inputs)):
        taken = inputs * groups
        require(
            channels == taken, "the input has {} channels but the weights take {}", channels, taken
        )
    require(
        groups > 0 and not (isinstance(outputs, int) and outputs % groups), "the groups are uneven"
    )
    require_shape(bias, (outputs,), "bias")
    window = Window(kernel_of(weights, channels_last), **steps)
    return join_shape(batch, spatial(window, sizes, padding), outputs, channels_last)


def in_either_layout(evaluate: Rule, images: int = 1) -> Rule:
    """Makes an evaluation for both layouts from one for channels last."""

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
    """Merges a row's pixels and channels into one axis, because numpy is slow on short ones."""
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
    is_depthwise = len(weights) == groups == x.shape[-1]
    if is_depthwise and (patches := window.patches(x, padding)) is not None:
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
    whole: Any = window.transposed_sizes(sizes, ((0, 0),) * len(sizes))
    y = np.zeros((len(x), *whole, len(weights)), x.dtype)
    for position in np.ndindex(window.kernel):
        y[window.view(position, sizes)] += _mix_channels(x, weights[:, *position], groups)
    crops = np.array([(0, 0), *padding, (0, 0)])
    y = np.pad(y, np.maximum(-crops, 0))
    y = y[tuple(slice(start, n - end) for (start, end), n in zip(np.maximum(crops, 0), y.shape))]
    return y if bias is None else y + bias


def _convolution(name: str, description: str, spatial: Rule, evaluate: Rule) -> Op:
    return define(
        f"{name}(x, weights, bias?, *, strides, dilations, padding, groups, channels_last)",
        description,
        "convolution",
        "number",
        traits={Trait.WEIGHTED, Trait.SPATIAL},
        shape=partial(_conv_shape, spatial=spatial),
        evaluate=in_either_layout(evaluate, 2),
    )


Conv = _convolution(
    "Conv",
    "Convolution over 1 to 3 spatial axes. The weights are [outputs, *kernel, inputs / groups] "
    "with channels last, else [outputs, inputs / groups, *kernel]. The bias is [outputs].",
    Window.output_sizes,
    _conv,
)
TransposedConv = _convolution(
    "TransposedConv",
    "Each input element adds its kernel, unflipped, to the output. `padding` is then cropped from "
    "each side; a negative amount adds zeros. The bias is added last. The weights are as Conv's.",
    Window.transposed_sizes,
    _transposed_conv,
)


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
        """A convolution, or its transpose, with weights laid out as `ops.Conv` says.

        `padding` is "valid", a pair for each spatial axis, or, unless transposed, "same".
        """
        window = Window.of(kernel_of(weights, channels_last), strides, dilations)
        require(not (transposed and padding == "same"), "the padding must be explicit")
        padding = window.padding(split_shape(x.shape, channels_last)[1], padding)
        attrs = {"strides": window.strides, "dilations": window.dilations, "padding": padding}
        op = TransposedConv if transposed else Conv
        return self.apply(op, x, weights, bias, **attrs, groups=groups, channels_last=channels_last)
