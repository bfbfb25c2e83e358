"""Sliding windows that Canonical's convolutions and pools do not cover by themselves."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from moco_nb.canonical import END, Builder, Size
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.windows import Pads, Window, kernel_of, split_shape
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

MOST_TAPS = 4096
"""The most elements in a window that is taken apart, as each costs a few nodes."""


class Geometry(NamedTuple):
    """The keywords of the builder's convolutions and pools."""

    strides: Ints
    dilations: Ints
    padding: str | Pads
    channels_last: bool = True


def taps(
    b: Builder, x: Value, kernel: Sequence[int], geometry: Geometry, fill: float
) -> Iterator[Value]:
    """For each kernel position in row-major order, what it sees of `x` at every step."""
    strides, dilations, padding, last = geometry
    window = Window.of(kernel, strides, dilations)
    if math.prod(kernel) > MOST_TAPS:
        raise Unsupported(f"its window has more than {MOST_TAPS} elements")

    def on_every_axis(entries: Iterable[Any], elsewhere: Any) -> list[Any]:
        return [elsewhere, *entries, elsewhere] if last else [elsewhere, elsewhere, *entries]

    pads = b.window_pads(x, window, window.padding(split_shape(x.shape, last)[1], padding), last)
    x = b.pad(x, on_every_axis(pads, (0, 0)), fill)
    spans = [n - (extent - 1) for n, extent in zip(b.dims(x)[2 - last :], window.extents)]
    for position in np.ndindex(window.kernel):
        starts = [k * dilation for k, dilation in zip(position, window.dilations)]
        ends = on_every_axis(map(b.add, spans, starts), END)
        yield b.slice(x, on_every_axis(starts, 0), ends, on_every_axis(window.strides, 1))


def argmax_pool(
    b: Builder, x: Value, positions: Value, maxima: Value, kernel: Sequence[int], geometry: Geometry
) -> Value:
    """For each window, the entry of `positions` at the first element that equals its maximum.

    A negative entry marks an element as padding.
    """
    seen = zip(taps(b, x, kernel, geometry, 0), taps(b, positions, kernel, geometry, -1))
    found = b.const(-1)
    for values, at in reversed(list(seen)):
        found = b.where(b.logical_and(b.equal(values, maxima), b.greater_equal(at, 0)), at, found)
    return found


def transposed_conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None,
    sizes: Sequence[Size],
    geometry: Geometry,
    groups: int = 1,
) -> Value:
    """A transposed convolution whose output has these spatial sizes.

    `geometry` is the forward convolution's, whose padding is cropped from the start of each axis.
    """
    strides, dilations, padding, last = geometry
    window, first = Window.of(kernel_of(weights, last), strides, dilations), 2 - last
    crops: list[Any] = []
    for i, (size, extent, stride) in enumerate(zip(sizes, window.extents, window.strides)):
        before: Size = 0 if isinstance(padding, str) else padding[i][0]
        if padding == "same":
            reach = (size + (stride - 1)) // stride * stride + (extent - stride)
            before = b.size(b.maximum(reach - size, 0) // 2)
        whole = b.dim(x, first + i) * stride + (extent - stride)
        crops.append((before, b.size(whole - before - size)))
    is_fixed = all(isinstance(n, int) for pair in crops for n in pair)
    # The output reaches less than a stride past what the kernel covers, or the runtimes refuse it.
    fixed = crops if is_fixed else [(0, 1 - stride) for stride in window.strides]
    keywords = geometry._replace(padding=tuple(fixed))._asdict()
    y = b.conv(x, weights, bias if is_fixed else None, groups=groups, transposed=True, **keywords)
    if is_fixed:
        return y
    shape, begin, end = b.dims(y), list[Size]([0] * y.rank), list[Size]([END] * y.rank)
    for axis, ((before, _), size) in enumerate(zip(crops, sizes), first):
        begin[axis], end[axis], shape[axis] = before, before + size, size
    y = b.reshape(b.slice(y, begin, end), shape)
    return y + b.along(bias, -1 if last else 1, y.rank) if bias else y
