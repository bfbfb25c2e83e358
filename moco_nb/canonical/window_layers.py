"""Convolution, its transpose and pooling: the layers that slide a window over an image.

A depthwise convolution is a convolution with a group for each input channel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.movement import Movement, Size
from moco_nb.canonical.registry import Ints, define, require, require_shape
from moco_nb.canonical.windows import Padding, Pads, Window, join_shape, kernel_of, split_shape
from moco_nb.ir import Array, Op, Rule, Shape, Value, dims
from moco_nb.ir.declaration import Trait
from moco_nb.ir.dtypes import INTEGERS, dtype_name, value_range

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_CONVOLUTION = "x, weights, bias?, *, strides, dilations, padding, groups, channels_last"
_LARGE_IMAGE, _STRIP = 2**12, 2**20
_POOL = "x, *, kernel, strides, dilations, padding, channels_last"


def _window_layer(parameters: str, images: int, **rules: Any) -> Callable[[Rule], Op]:
    """Like `declare`, for an evaluation that needs channels last in its first `images` operands."""

    def register(evaluate: Rule) -> Op:
        def in_either_layout(*arrays: Any, channels_last: bool, **attrs: Any) -> Any:
            if channels_last:
                return evaluate(*arrays, **attrs)
            moved = [np.moveaxis(array, 1, -1) for array in arrays[:images]]
            return np.moveaxis(evaluate(*moved, *arrays[images:], **attrs), -1, 1)

        signature = f"{evaluate.__name__}({parameters})"
        return define(signature, evaluate.__doc__ or "", evaluate=in_either_layout, **rules)

    return register


_convolution = partial(_window_layer, _CONVOLUTION, 2, family="convolution", dtypes="number")
_pool = partial(_window_layer, _POOL, 1, family="pooling", dtypes="number")


def _conv_shape(spatial: Rule, x: Value, weights: Value, bias: Value | None, **attrs: Any) -> Shape:
    require(x.rank == weights.rank, "the weights {} do not fit the input {}", weights.type, x.type)
    groups, channels_last = attrs["groups"], attrs["channels_last"]
    batch, sizes, channels = split_shape(x.shape, channels_last)
    outputs, _, inputs = split_shape(weights.shape, channels_last)
    fits = not dims.is_static((channels, inputs)) or channels == inputs * groups
    require(fits, "the input has {} channels but the weights take {}", channels, inputs * groups)
    is_even = groups > 0 and not (isinstance(outputs, int) and outputs % groups)
    require(is_even, "the groups are uneven")
    require_shape(bias, (outputs,), "bias")
    window = Window(kernel_of(weights, channels_last), attrs["strides"], attrs["dilations"])
    return join_shape(batch, spatial(window, sizes, attrs["padding"]), outputs, channels_last)


def _mix_channels(x: Array, matrix: Array, groups: int) -> Any:
    """Applies the [outputs, inputs / groups] weights of one kernel position."""
    outputs, inputs = matrix.shape
    if inputs == 1 and outputs == groups:
        return x * matrix[:, 0]
    rows = x.reshape(-1, groups, inputs).transpose(1, 0, 2)
    mixed = rows @ np.ascontiguousarray(matrix).reshape(groups, -1, inputs).mT
    return mixed.transpose(1, 0, 2).reshape(*x.shape[:-1], outputs)


def _by_patches(patches: Array, weights: Array) -> Any:
    """Multiplies the windows as rows of a matrix (im2col), which is copied a strip at a time."""
    matrix = weights.reshape(len(weights), -1).T
    y = np.empty((*patches.shape[: weights.ndim - 1], len(weights)), weights.dtype)
    step = max(_STRIP // max(patches[:1, :1].size, 1), 1)
    for item, start in product(range(len(y)), range(0, y.shape[1], step)):
        rows, strip = patches[item, start : start + step], y[item, start : start + step]
        np.matmul(rows.reshape(-1, len(matrix)), matrix, out=strip.reshape(-1, len(weights)))
    return y


def _depthwise(patches: Array, taps: Array) -> Any:
    """Merges a row's pixels and channels into one axis, because numpy is slow on short ones."""
    count = taps.ndim - 1
    kernel, shape = "defghijklmnopqrstuvwxyz"[:count], patches.shape[:-count]
    patches = np.moveaxis(patches, (count, count + 1), (-2, -1))
    width, channels = patches.shape[-2:]
    if patches.size and patches.strides[-2] == channels * patches.strides[-1]:
        patches, taps = patches.reshape(*patches.shape[:-2], 1, -1), np.tile(taps, width)
    return np.einsum(f"...{kernel}ac,{kernel}c->...ac", patches, taps.copy()).reshape(shape)


@_convolution(traits={Trait.WEIGHTED}, shape=partial(_conv_shape, Window.output_sizes))
def Conv(
    x: Array, weights: Array, bias: Array | None, *, padding: Padding, groups: int, **steps: Ints
) -> Any:
    """Convolution over 1 to 3 spatial axes. The weights are [outputs, *kernel, inputs / groups]
    with channels last, else [outputs, inputs / groups, *kernel]. The bias is [outputs].
    """
    window = Window(weights.shape[1:-1], **steps)
    total: Any = 0 if bias is None else bias
    if len(weights) == groups == x.shape[-1]:
        y = _depthwise(window.patches(x, padding), np.moveaxis(weights[..., 0], 0, -1))
        return np.add(y, total, out=y)
    if groups == 1 and x[:1].size >= _LARGE_IMAGE and weights.size:
        y = _by_patches(np.moveaxis(window.patches(x, padding), x.ndim - 1, -1), weights)
        return np.add(y, total, out=y)
    for position, seen in window.taps(x, padding).items():
        part = _mix_channels(seen, weights[:, *position], groups)
        total = np.add(part, total, out=part)
    return total


@_convolution(traits={Trait.WEIGHTED}, shape=partial(_conv_shape, Window.transposed_sizes))
def TransposedConv(
    x: Array, weights: Array, bias: Array | None, *, padding: Pads, groups: int, **steps: Ints
) -> Any:
    """Each input element adds its kernel, unflipped, to the output. `padding` is then cropped from
    each side; a negative amount adds zeros. The bias is added last. The weights are as Conv's.
    """
    window, no_pads = Window(weights.shape[1:-1], **steps), ((0, 0),) * len(padding)
    whole: Any = window.transposed_sizes(x.shape[1:-1], no_pads)
    y = np.zeros((len(x), *whole, len(weights)), x.dtype)
    for position, reached in window.taps(y, no_pads).items():
        reached += _mix_channels(x, weights[:, *position], groups)
    crops = np.array([(0, 0), *padding, (0, 0)])
    y = np.pad(y, np.maximum(-crops, 0))
    y = y[tuple(slice(start, n - end) for (start, end), n in zip(np.maximum(crops, 0), y.shape))]
    return y if bias is None else y + bias


def _pool_shape(x: Value, *, padding: Padding, channels_last: bool, **window: Ints) -> Shape:
    batch, sizes, channels = split_shape(x.shape, channels_last)
    return join_shape(batch, Window(**window).output_sizes(sizes, padding), channels, channels_last)


def _decompose_pool(
    is_max: bool, b: Builder, x: Value, *, padding: Padding, channels_last: bool, **geometry: Ints
) -> Value:
    """Pools one axis after another, by combining shifted slices."""
    window, first = Window(**geometry), 2 - channels_last
    pads = b.window_pads(x, window, padding, channels_last)

    def pooled(x: Value, combine: Rule, fill: float) -> Value:
        x = b.pad(x, [*[(0, 0)] * first, *pads, *[(0, 0)] * (2 - first)], fill)
        for axis, (size, stride, dilation) in enumerate(zip(*window), first):
            starts = range(0, size * dilation, dilation)
            length = b.dim(x, axis) - starts[-1]
            x = reduce(combine, [b.slice_axis(x, axis, n, length + n, stride) for n in starts])
        return x

    if is_max:
        return pooled(x, b.maximum, value_range(x.dtype)[0])
    spatial = range(first, first + len(pads))
    dtype = "int64" if x.dtype in INTEGERS else x.dtype  # A sum of narrow integers would wrap.
    ones = b.fill([n if i in spatial else 1 for i, n in enumerate(b.dims(x))], 1, dtype)
    return b.cast(pooled(b.cast(x, dtype), b.add, 0) / pooled(ones, b.add, 0), x.dtype)


_by_maxima, _by_sums = partial(_decompose_pool, True), partial(_decompose_pool, False)


@_pool(dtypes="ordered", traits={Trait.ORDERING}, shape=_pool_shape, decompose=_by_maxima)
def MaxPool(x: Array, *, padding: Padding, **window: Ints) -> Any:
    """The largest element in each window. Padding takes no part."""
    taps = Window(**window).taps(x, padding, value_range(dtype_name(x.dtype))[0])
    return reduce(np.maximum, taps.values())


@_pool(shape=_pool_shape, decompose=_by_sums)
def AvgPool(x: Array, *, padding: Padding, **window: Ints) -> Any:
    """The mean of each window. Padding takes no part; to count it as zeros, use Pad first."""
    x = x.astype(float) if x.dtype.kind in "iu" else x
    ones = np.ones((1, *x.shape[1:-1], 1), x.dtype)
    total, count = (sum(Window(**window).taps(a, padding).values()) for a in (x, ones))
    return total / count


class Windows(Movement):
    """The builder's methods for convolution and pooling."""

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

    def pool(
        self,
        op: Op,
        x: Value,
        kernel: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        padding: str | Sequence[Sequence[int]] = "valid",
        channels_last: bool = True,
    ) -> Value:
        """Emits MaxPool or AvgPool. `padding` is "valid", "same" or a pair for each axis."""
        window = Window.of(kernel, strides, dilations)
        padding = window.padding(split_shape(x.shape, channels_last)[1], padding)
        return self.apply(op, x, **window._asdict(), padding=padding, channels_last=channels_last)

    def max_pool(self, x: Value, kernel: Sequence[int], **geometry: Any) -> Value:
        """The largest element in each window. `geometry` holds the keywords of `pool`."""
        return self.pool(MaxPool, x, kernel, **geometry)

    def avg_pool(self, x: Value, kernel: Sequence[int], **geometry: Any) -> Value:
        """The mean of each window, without its padding. `geometry` holds the keywords of `pool`."""
        return self.pool(AvgPool, x, kernel, **geometry)

    def window_pads(
        self, x: Value, window: Window, padding: Padding, channels_last: bool
    ) -> list[tuple[Size, Size]]:
        """The padding of each spatial axis, which for "same" is computed at run time."""
        if padding != "same":
            return list(padding)
        pads, first = [], 2 - channels_last
        for axis, (extent, stride) in enumerate(zip(window.extents, window.strides), first):
            last = self.floor_mod(self.sub(self.dim(x, axis), 1), stride)
            total = self.maximum(self.sub(extent - 1, last), 0)
            before = self.floor_div(total, 2)
            pads.append((self.size(before), self.size(self.sub(total, before))))
        return pads
