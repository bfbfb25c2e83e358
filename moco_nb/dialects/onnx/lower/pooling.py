"""Maximum, average and norm over a sliding window."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from moco_nb.canonical import END, Builder, Size, ops
from moco_nb.canonical.registry import require
from moco_nb.canonical.windows import Padding, Pads, Window
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.convolution import padding_of, paired
from moco_nb.dialects.onnx.lower.operands import Ints
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import value_range

_MOST_TAPS = 1024


class _Pool:
    """A pooling's geometry. `padding` includes what ceil_mode adds to the `stated` padding."""

    def __init__(self, b: Builder, x: Value, attrs: dict[str, Any]) -> None:
        self.b, self.x, auto_pad = b, x, attrs.get("auto_pad", "")
        self.window = Window.of(attrs["kernel_shape"], attrs.get("strides"), attrs.get("dilations"))
        require(len(self.window.kernel) == x.rank - 2, "the window and the input differ in rank")
        self.stated = self.padding = padding_of(x, self.window, auto_pad, attrs.get("pads"))
        self.is_swapped = self.stated == "same" and auto_pad == "SAME_LOWER"
        if attrs.get("ceil_mode") and self.stated != "same":
            self.padding = self._rounded_up(self.stated)

    def _rounded_up(self, pads: Pads) -> Pads:
        """Room for a last, partial window, provided that it starts inside the input."""
        result = []
        for size, extent, stride, (before, after) in zip(
            self.x.shape[2:], self.window.extents, self.window.strides, pads
        ):
            most = max(min(after + stride - 1, extent - 1), after)
            unused = (size + before + most - extent) % stride if isinstance(size, int) else 0
            result.append((before, max(most - unused, after)))
        return tuple(result)

    def pooled(self, op: Op, x: Value, padding: Padding | str) -> Value:
        axes = range(2, x.rank) if self.is_swapped and padding == "same" else ()
        geometry = self.window._asdict()
        y = self.b.pool(
            op, self.b.reverse(x, axes), **geometry, padding=padding, channels_last=False
        )
        return self.b.reverse(y, axes)

    def padded(self, x: Value, padding: Padding, fill: float) -> Value:
        pairs = self.b.window_pads(x, self.window, padding, False)
        pairs = [pair[::-1] if self.is_swapped else pair for pair in pairs]
        if all(pair == (0, 0) for pair in pairs):
            return x
        return self.b.pad(x, [(0, 0), (0, 0), *pairs], fill)


@onnx.op("MaxPool")
def max_pool(b: Builder, x: Value, **attrs: Any) -> list[Value]:
    pool = _Pool(b, x, attrs)
    y = pool.pooled(ops.MaxPool, x, pool.padding)
    if len(attrs["output_types"]) < 2 or math.prod(pool.window.kernel) > _MOST_TAPS:
        return [y]
    return [y, _winners(b, pool, y, attrs.get("storage_order", 0))]


def _winners(b: Builder, pool: _Pool, y: Value, column_major: int) -> Value:
    """The flat position of the first maximum in each window."""
    x, window = pool.x, pool.window
    order = [0, 1, *range(x.rank - 1, 1, -1)] if column_major else range(x.rank)
    stored = [b.dim(x, axis) for axis in order]
    positions = b.transpose(b.reshape(b.range(0, b.product(stored)), stored), order)
    x = pool.padded(x, pool.padding, value_range(x.dtype)[0])
    positions = pool.padded(positions, pool.padding, -1)
    found = b.const(-1)
    for tap in reversed(list(np.ndindex(window.kernel))):
        begin = [k * dilation for k, dilation in zip(tap, window.dilations)]
        end = [n + 1 - extent or END for n, extent in zip(begin, window.extents)]
        seen, at = (
            b.slice(v, [0, 0, *begin], [END, END, *end], (1, 1, *window.strides))
            for v in (x, positions)
        )
        found = b.where(b.logical_and(b.equal(seen, y), b.greater_equal(at, 0)), at, found)
    return b.cast(found, "int64")


@onnx.op("AveragePool")
def average_pool(b: Builder, x: Value, **attrs: Any) -> Value:
    pool = _Pool(b, x, attrs)
    if not attrs.get("count_include_pad"):
        return pool.pooled(ops.AvgPool, x, pool.padding)
    uncounted: Padding | str = "valid"
    if pool.padding != "same" and pool.stated != "same":
        uncounted = tuple((0, a[1] - s[1]) for a, s in zip(pool.padding, pool.stated))
    return pool.pooled(ops.AvgPool, pool.padded(x, pool.stated, 0), uncounted)


def _power(b: Builder, x: Value, p: float) -> Value:
    if p == 1:
        return x
    return b.square(x) if p == 2 else b.sqrt(x) if p == 0.5 else b.pow(x, p)


@onnx.op("LpPool")
def lp_pool(b: Builder, x: Value, **attrs: Any) -> Value:
    pool, p = _Pool(b, x, attrs), attrs.get("p", 2)
    mean = pool.pooled(ops.AvgPool, pool.padded(_power(b, b.abs(x), p), pool.padding, 0), "valid")
    return _power(b, b.mul(mean, math.prod(pool.window.kernel)), 1 / p)


@onnx.op("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, x: Value, *, op_name: str) -> Value:
    op = ops.ReduceMax if op_name == "GlobalMaxPool" else ops.ReduceMean
    return b.reduce(op, x, range(2, x.rank), True)


@onnx.op("GlobalLpPool")
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    return _power(b, b.reduce_sum(_power(b, b.abs(x), p), range(2, x.rank), True), 1 / p)


@onnx.op("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    window = Window.of(kernel_shape, strides, None)
    sizes: list[Size] = b.dims(x)
    for axis, (kernel, stride, pair) in enumerate(
        zip(window.kernel, window.strides, paired(pads, x.rank - 2), strict=True), 2
    ):
        sizes[axis] = b.add(b.mul(sizes[axis], stride), kernel - stride - sum(pair))
    sizes = b.elements(output_shape or sizes)
    blank = b.fill([b.product(sizes)], 0, x.dtype)
    return b.reshape(b.scatter_nd(blank, b.reshape(indices, [-1, 1]), b.reshape(x, [-1])), sizes)
