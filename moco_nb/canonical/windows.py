"""The geometry of a window that slides over 1 to 3 spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from moco_nb.canonical.registry import require
from moco_nb.ir import Array, Dim, Shape, Value

Pads: TypeAlias = tuple[tuple[int, int], ...]
Padding: TypeAlias = Pads | Literal["same"]
"""Before and after each spatial axis. "same" remains only where dynamic sizes decide it."""


def to_channels_last(rank: int) -> tuple[int, ...]:
    """The permutation from NCHW to NHWC, at any rank."""
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> tuple[int, ...]:
    """The permutation from NHWC to NCHW, at any rank."""
    return (0, rank - 1, *range(1, rank - 1))


def split_shape(shape: Shape, channels_last: bool) -> tuple[Dim, Shape, Dim]:
    """Batch, spatial sizes and channels; for weights: outputs, kernel and inputs per group."""
    require(len(shape) >= 3, "a window needs rank 3 or more, not {}", len(shape))
    return (shape[0], shape[1:-1], shape[-1]) if channels_last else (shape[0], shape[2:], shape[1])


def join_shape(batch: Dim, spatial: Sequence[Dim], channels: Dim, channels_last: bool) -> Shape:
    """The inverse of `split_shape`."""
    return (batch, *spatial, channels) if channels_last else (batch, channels, *spatial)


def kernel_of(weights: Value, channels_last: bool) -> tuple[int, ...]:
    """The spatial sizes of a convolution's weights, which must be static."""
    first = 1 if channels_last else 2
    return tuple([weights.static_dim(first + i) for i in range(weights.rank - 2)])


class Window(NamedTuple):
    """Each field has an entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @staticmethod
    def of(
        kernel: Sequence[int], strides: Sequence[int] | None, dilations: Sequence[int] | None
    ) -> Window:
        """A checked window, whose strides and dilations are 1 by default."""
        ones = (1,) * len(kernel)
        window = Window(tuple(kernel), tuple(strides or ones), tuple(dilations or ones))
        is_valid = all(len(part) == len(ones) and min(part, default=0) > 0 for part in window)
        require(is_valid, "{} needs a positive entry for each spatial axis", window)
        return window

    @property
    def extents(self) -> tuple[int, ...]:
        """How many input elements the dilated kernel spans on each axis."""
        return tuple([(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations)])

    def same_pads(self, sizes: Shape) -> Pads | None:
        """TensorFlow's SAME: the odd element goes after. None if a dynamic size decides it."""
        pads = []
        for size, extent, stride in zip(sizes, self.extents, self.strides, strict=True):
            if isinstance(size, int):
                total = max(extent - (size % stride or stride), 0)
            elif stride == 1 or extent == 1:
                total = extent - 1
            else:
                return None
            pads.append((total // 2, total - total // 2))
        return tuple(pads)

    def padding(self, sizes: Shape, padding: str | Sequence[Sequence[int]]) -> Padding:
        """The normal form of "same", "valid" or explicit pairs."""
        require(len(sizes) == len(self.kernel), "the window and the input differ in rank")
        if padding == "same":
            return self.same_pads(sizes) or "same"
        if padding == "valid":
            return ((0, 0),) * len(self.kernel)
        require(not isinstance(padding, str), "{!r} is not a kind of padding", padding)
        require(len(padding) == len(self.kernel), "it needs a pair of pads for each spatial axis")
        return tuple([(int(before), int(after)) for before, after in padding])  # type: ignore[str-unpack]

    def output_sizes(self, sizes: Shape, padding: Padding) -> Shape:
        """The spatial sizes of a convolution's or a pool's result."""
        require(len(sizes) == len(self.kernel), "the window and the input differ in rank")
        if padding == "same":
            return tuple((size + step - 1) // step for size, step in zip(sizes, self.strides))
        outputs = []
        for size, extent, stride, pads in zip(sizes, self.extents, self.strides, padding):
            outputs.append((size + sum(pads) - extent) // stride + 1)
            fits = not isinstance(outputs[-1], int) or outputs[-1] >= 0
            require(fits, "a window of {} does not fit an input of {}", extent, size)
        return tuple(outputs)

    def transposed_sizes(self, sizes: Shape, padding: Pads) -> Shape:
        """The spatial sizes of a transposed convolution's result."""
        axes = zip(sizes, self.strides, self.extents, padding, strict=True)
        outputs = [(size - 1) * stride + extent - sum(pads) for size, stride, extent, pads in axes]
        require(all(not isinstance(n, int) or n >= 0 for n in outputs), "the padding is too large")
        return tuple(outputs)

    def patches(self, x: Array, padding: Padding, fill: Any = 0) -> Array:
        """What the window sees of a channels-last array, as [batch, *steps, channels, *kernel].

        Without padding, it is a view of `x`.
        """
        pads: Any = self.padding(x.shape[1:-1], padding)
        steps: Any = self.output_sizes(x.shape[1:-1], pads)
        if 0 in steps:
            return np.empty((len(x), *steps, x.shape[-1], *self.kernel), x.dtype)
        x = np.pad(x, ((0, 0), *pads, (0, 0)), constant_values=fill) if np.any(pads) else x
        axes: Any = tuple(range(1, x.ndim - 1))
        windows = np.lib.stride_tricks.sliding_window_view(x, self.extents, axes, writeable=True)
        return windows[tuple(slice(None, None, n) for n in (1, *self.strides, 1, *self.dilations))]

    def taps(self, x: Array, padding: Padding, fill: Any = 0) -> dict[Any, Array]:
        """For each position in the kernel, its part of the `patches`."""
        patches = self.patches(x, padding, fill)
        return {position: patches[..., *position] for position in np.ndindex(self.kernel)}
