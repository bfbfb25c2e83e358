"""Maximum and average over a sliding window."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from moco_nb.canonical.convolution import Ints, in_either_layout
from moco_nb.canonical.movement import Movement, Size
from moco_nb.canonical.registry import define
from moco_nb.canonical.windows import Padding, Window, join_shape, split_shape
from moco_nb.ir import Array, Op, Shape, Value
from moco_nb.ir.declaration import Trait
from moco_nb.ir.dtypes import dtype_name, value_range

if TYPE_CHECKING:
    from moco_nb.canonical import Builder


def _pool_shape(x: Value, *, padding: Padding, channels_last: bool, **window: Ints) -> Shape:
    batch, sizes, channels = split_shape(x.shape, channels_last)
    return join_shape(batch, Window(**window).output_sizes(sizes, padding), channels, channels_last)


def _max_pool(x: Array, *, padding: Padding, **window: Ints) -> Any:
    taps = Window(**window).taps(x, padding, value_range(dtype_name(x.dtype))[0])
    return reduce(np.maximum, (seen for _, seen in taps))


def _avg_pool(x: Array, *, padding: Padding, **window: Ints) -> Any:
    ones = np.ones((1, *x.shape[1:-1], 1), x.dtype)
    total, count = (sum(seen for _, seen in Window(**window).taps(a, padding)) for a in (x, ones))
    return total / count


def _combine_taps(
    b: Builder, x: Value, combine: Any, window: Window, pads: Any, fill: float, first_axis: int
) -> Value:
    """Pools one axis after another, by combining shifted slices."""
    x = b.pad(x, [*[(0, 0)] * first_axis, *pads, *[(0, 0)] * (2 - first_axis)], fill)
    for axis, (size, stride, dilation) in enumerate(zip(*window), first_axis):
        starts = range(0, size * dilation, dilation)
        length = b.dim(x, axis) - starts[-1]
        x = reduce(combine, [b.slice_axis(x, axis, n, length + n, stride) for n in starts])
    return x


def _decompose_max_pool(
    b: Builder, x: Value, *, padding: Padding, channels_last: bool, **geometry: Ints
) -> Value:
    window = Window(**geometry)
    pads = b.window_pads(x, window, padding, channels_last)
    return _combine_taps(b, x, b.maximum, window, pads, value_range(x.dtype)[0], 2 - channels_last)


def _decompose_avg_pool(
    b: Builder, x: Value, *, padding: Padding, channels_last: bool, **geometry: Ints
) -> Value:
    window, first = Window(**geometry), 2 - channels_last
    pads = b.window_pads(x, window, padding, channels_last)
    is_spatial = range(first, first + len(pads))
    ones = b.fill([n if i in is_spatial else 1 for i, n in enumerate(b.dims(x))], 1, x.dtype)
    return b.div(*(_combine_taps(b, value, b.add, window, pads, 0, first) for value in (x, ones)))


_pool = partial(define, family="pooling", dtypes="number", shape=_pool_shape)

MaxPool = _pool(
    "MaxPool(x, *, kernel, strides, dilations, padding, channels_last)",
    "The largest element in each window. Padding takes no part.",
    traits={Trait.SPATIAL, Trait.EXTREME, Trait.ORDERING},
    evaluate=in_either_layout(_max_pool),
    decompose=_decompose_max_pool,
)
AvgPool = _pool(
    "AvgPool(x, *, kernel, strides, dilations, padding, channels_last)",
    "The mean of each window. Padding takes no part; to count it as zeros, use Pad first.",
    traits={Trait.SPATIAL},
    evaluate=in_either_layout(_avg_pool),
    decompose=_decompose_avg_pool,
)


class Pooling(Movement):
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
