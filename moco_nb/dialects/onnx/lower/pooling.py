"""Maximum, average and norm over a sliding window."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import Builder, Size, ops, require
from moco_nb.canonical.lowerings.operands import Ints, Types
from moco_nb.canonical.lowerings.windows import MOST_TAPS, Geometry, argmax_pool
from moco_nb.canonical.windows import Padding, Pads
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.convolution import padding_of, window_of
from moco_nb.ir import Op, Value, forwards
from moco_nb.ir.dtypes import value_range


class _Pool:
    """A pooling's geometry. `padding` includes what ceil_mode adds to the `stated` padding."""

    @forwards(window_of)
    def __init__(
        self,
        b: Builder,
        x: Value,
        *,
        kernel_shape: Ints = (),
        auto_pad: str = "",
        ceil_mode: int = 0,
        **attrs: Any,
    ) -> None:
        require(0 < len(kernel_shape) == x.rank - 2, "the window and the input differ in rank")
        self.b, self._auto_pad = b, auto_pad
        self.window, pads = window_of(kernel_shape, **attrs)
        self.x = self.centred(x)
        self.stated = self.padding = padding_of(self.x, self.window, auto_pad, pads)
        self.is_swapped = self.stated == "same" and auto_pad == "SAME_LOWER"
        if self.stated != "same":
            self.padding = self._with_partial_window(self.stated, ceil_mode)

    def centred(self, x: Value) -> Value:
        """Skips the start of an axis where SAME pads negatively, as strides outrun the window."""
        b, window = self.b, self.window
        for axis, (extent, stride) in enumerate(zip(window.extents, window.strides), 2):
            if self._auto_pad.startswith("SAME") and stride > extent + 1:
                spare = b.floor_mod(b.dim(x, axis) - 1, stride) - (extent - 1)
                spare = b.maximum(spare - int(self._auto_pad == "SAME_LOWER"), 0)
                x = b.slice_axis(x, axis, b.floor_div(spare, 2))
        return x

    def _with_partial_window(self, pads: Pads, ceil_mode: int) -> Pads:
        """Pads for a last window that starts inside the input and ends past the stated padding.

        Without ceil_mode there is one only if no other fits, as ONNX rounds the count toward zero.
        """
        result = []
        axes = zip(self.x.shape[2:], self.window.extents, self.window.strides, pads)
        for size, extent, stride, (before, after) in axes:
            most = max(min(after + stride - 1, extent - 1), after)
            if not isinstance(size, int):
                after = most if ceil_mode else after
            elif ceil_mode or size + before + after < extent:
                after = max(most - (size + before + most - extent) % stride, after)
            result.append((before, after))
        return tuple(result)

    def pooled(self, op: Op, x: Value, padding: Padding | str) -> Value:
        """Applies MaxPool or AvgPool, in which this padding takes no part."""
        b = self.b
        if not (self.is_swapped and padding == "same"):
            return b.pool(op, x, **self.window._asdict(), padding=padding, channels_last=False)
        if op is ops.MaxPool:
            return self.pooled(op, self.padded(x, "same", value_range(x.dtype)[0]), "valid")
        ones = b.fill([1, 1, *b.dims(x)[2:]], 1, x.dtype)
        return b.div(*(self.pooled(op, self.padded(v, "same", 0), "valid") for v in (x, ones)))

    def padded(self, x: Value, padding: Padding, fill: float) -> Value:
        """Applies the padding as a Pad of its own."""
        pairs = self.b.window_pads(x, self.window, padding, False)
        pairs = [pair[::-1] if self.is_swapped else pair for pair in pairs]
        if all(pair == (0, 0) for pair in pairs):
            return x
        return self.b.pad(x, [(0, 0), (0, 0), *pairs], fill)


@onnx.op("MaxPool")
@forwards(_Pool.__init__)
def max_pool(
    b: Builder, x: Value, *, output_types: Types, storage_order: int = 0, **attrs: Any
) -> list[Value]:
    """The second output has the flat index of the first maximum in each window."""
    pool = _Pool(b, x, **attrs)
    y = pool.pooled(ops.MaxPool, pool.x, pool.padding)
    kernel, strides, dilations = pool.window
    if len(output_types) < 2 or math.prod(kernel) > MOST_TAPS:
        return [y]
    order = [0, 1, *range(x.rank - 1, 1, -1)] if storage_order else range(x.rank)
    stored = [b.dim(x, axis) for axis in order]
    positions = b.transpose(b.reshape(b.range(0, b.product(stored)), stored), order)
    positions = pool.padded(pool.centred(positions), pool.padding, -1)
    x, geometry = pool.padded(pool.x, pool.padding, 0), Geometry(strides, dilations, "valid", False)
    return [y, b.cast(argmax_pool(b, x, positions, y, kernel, geometry), "int64")]


@onnx.op("AveragePool")
@forwards(_Pool.__init__)
def average_pool(b: Builder, x: Value, *, count_include_pad: int = 0, **attrs: Any) -> Value:
    pool = _Pool(b, x, **attrs)
    if not count_include_pad:
        return pool.pooled(ops.AvgPool, pool.x, pool.padding)
    uncounted: Padding | str = "valid"
    if pool.padding != "same" and pool.stated != "same":
        uncounted = tuple((0, a[1] - s[1]) for a, s in zip(pool.padding, pool.stated))
    return pool.pooled(ops.AvgPool, pool.padded(pool.x, pool.stated, 0), uncounted)


def _power(b: Builder, x: Value, p: float) -> Value:
    if p == 1:
        return x
    return b.square(x) if p == 2 else b.sqrt(x) if p == 0.5 else b.pow(x, p)


@onnx.op("LpPool")
@forwards(_Pool.__init__)
def lp_pool(b: Builder, x: Value, *, p: float = 2, **attrs: Any) -> Value:
    pool = _Pool(b, x, **attrs)
    powers = pool.padded(_power(b, abs(pool.x), p), pool.padding, 0)
    mean = pool.pooled(ops.AvgPool, powers, "valid")
    return _power(b, mean * math.prod(pool.window.kernel), 1 / p)


@onnx.op("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, x: Value, *, op_name: str) -> Value:
    op = ops.ReduceMax if op_name == "GlobalMaxPool" else ops.ReduceMean
    return b.reduce(op, x, range(2, x.rank), True)


@onnx.op("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    return _power(b, b.reduce_sum(_power(b, abs(x), p), range(2, x.rank), True), 1 / p)


@onnx.op("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window, pairs = window_of(kernel_shape, pads=pads, strides=strides)
    require(len(pairs) == x.rank - 2, "the window and the input differ in rank")
    sizes: list[Size] = b.dims(x)
    for axis, (kernel, stride, pair) in enumerate(zip(window.kernel, window.strides, pairs), 2):
        sizes[axis] = sizes[axis] * stride + (kernel - stride - sum(pair))
    sizes = b.elements(output_shape or sizes)
    blank = b.fill([b.product(sizes)], 0, x.dtype)
    return b.reshape(b.scatter_nd(blank, b.reshape(indices, [-1, 1]), b.reshape(x, [-1])), sizes)
