"""Nearest and bilinear image resizing, in the forms that every target has a kernel for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from moco_nb.canonical.indexing import Indexing
from moco_nb.canonical.movement import Size, Sizes
from moco_nb.canonical.registry import define, require, same_quantization
from moco_nb.canonical.reshaping import sizes_in
from moco_nb.canonical.windows import join_shape, split_shape
from moco_nb.ir import Shape, Value
from moco_nb.ir.declaration import Trait

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Mode = Literal["nearest", "linear"]
Coordinates = Literal["asymmetric", "half_pixel", "align_corners"]


def _resize_shape(x: Value, size: Value, *, channels_last: bool, **_: str) -> Shape:
    batch, spatial, channels = split_shape(x.shape, channels_last)
    sizes = sizes_in(size)
    require(len(sizes) == len(spatial), f"{x.type} needs {len(spatial)} new sizes")
    return join_shape(batch, sizes, channels, channels_last)


def _positions(b: Builder, old: Size, new: Size, coordinates: Coordinates) -> Value:
    """Where each output's centre falls, plus a half for "half_pixel", in float32 as runtimes do."""
    counts = b.cast(b.range(0, new), "float32")
    if coordinates == "align_corners":
        old, new = old - 1, b.maximum(new - 1, 1)
    scale = b.cast(old, "float32") / b.cast(new, "float32")
    return (counts + 0.5 if coordinates == "half_pixel" else counts) * scale


def _decompose_resize(
    b: Builder, x: Value, size: Value, *, mode: Mode, coordinates: Coordinates, channels_last: bool
) -> Value:
    for axis, new in enumerate(b.elements(size), 2 - channels_last):
        old = b.dim(x, axis)
        at, last = _positions(b, old, new, coordinates), old - 1
        if mode == "nearest":
            at = at + 0.5 if coordinates == "align_corners" else at
            x = b.gather(x, b.minimum(b.cast(at, "int32"), last), axis)
            continue
        at = b.maximum(at - 0.5, 0) if coordinates == "half_pixel" else at
        below = b.cast(at, "int32")
        low, high = (b.gather(x, b.minimum(i, last), axis) for i in (below, below + 1))
        share = b.along(b.cast(at - b.floor(at), x.dtype), axis, x.rank)
        x = low + (high - low) * share
    return x


Resize = define(
    "Resize(x, size: integer, *, channels_last, mode: nearest|linear, "
    "coordinates: asymmetric|half_pixel|align_corners)",
    "Gives the spatial axes new sizes, as TensorFlow's ResizeNearestNeighbor and ResizeBilinear.",
    "pooling",
    shape=_resize_shape,
    decompose=_decompose_resize,
    quantization=same_quantization,
    traits={Trait.SPATIAL},
)


class Resizing(Indexing):
    """The builder's method for resizing."""

    def resize(
        self,
        x: Value,
        size: Sizes,
        mode: Mode,
        coordinates: Coordinates,
        channels_last: bool = True,
    ) -> Value:
        """Resizes the spatial axes to `size`. `coordinates` says how outputs map to inputs."""
        attrs = {"mode": mode, "coordinates": coordinates, "channels_last": channels_last}
        return self.apply(Resize, x, self.vector(size), **attrs)
