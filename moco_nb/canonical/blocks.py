"""Ops that trade an image's space against its depth or its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from moco_nb.canonical.movement import END, Movement
from moco_nb.canonical.registry import Ints, declare, require, same_quantization, shape_at_rank
from moco_nb.canonical.windows import join_shape, split_shape
from moco_nb.ir import Dim, Shape, Value
from moco_nb.ir.declaration import Trait
from moco_nb.ir.emitter import Operand

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

_blocks = partial(declare, family="shape", traits={Trait.MOVES}, quantization=same_quantization)


def _divide(dim: Dim, by: int) -> Dim:
    require(by > 0 and (not isinstance(dim, int) or dim % by == 0), f"{by} does not divide {dim}")
    return dim // by


def _depth_to_space_shape(x: Value, *, block: int, channels_last: bool) -> Shape:
    n, (h, w), c = split_shape(shape_at_rank(x, 4), channels_last)
    return join_shape(n, (h * block, w * block), _divide(c, block * block), channels_last)


def _space_to_depth_shape(x: Value, *, block: int, channels_last: bool) -> Shape:
    n, (h, w), c = split_shape(shape_at_rank(x, 4), channels_last)
    return join_shape(n, (_divide(h, block), _divide(w, block)), c * block * block, channels_last)


@_blocks(shape=_depth_to_space_shape)
def DepthToSpace(b: Builder, x: Value, *, block: int, channels_last: bool) -> Value:
    """Spreads each pixel's channels, ordered by row, column and depth, over a square of pixels."""
    x = x if channels_last else b.move_axis(x, 1, -1)
    n, h, w, c = b.dims(x)
    depth = c // (block * block)
    rows = b.reshape(x, [n * h, w, block, depth * block])
    y = b.reshape(b.transpose(rows, (0, 2, 1, 3)), [n, h * block, w * block, depth])
    return y if channels_last else b.move_axis(y, -1, 1)


@_blocks(shape=_space_to_depth_shape)
def SpaceToDepth(b: Builder, x: Value, *, block: int, channels_last: bool) -> Value:
    """The inverse of DepthToSpace."""
    x = x if channels_last else b.move_axis(x, 1, -1)
    n, h, w, c = b.dims(x)
    h, w = h // block, w // block
    rows = b.reshape(x, [n * h, block, w, c * block])
    y = b.reshape(b.transpose(rows, (0, 2, 1, 3)), [n, h, w, c * (block * block)])
    return y if channels_last else b.move_axis(y, -1, 1)


def _space_to_batch_shape(x: Value, *, blocks: Ints) -> Shape:
    require(x.rank > len(blocks), f"{x.type} has too few axes")
    spatial = map(_divide, x.shape[1:], blocks)
    return (x.shape[0] * math.prod(blocks), *spatial, *x.shape[len(blocks) + 1 :])


def _batch_to_space_shape(x: Value, *, blocks: Ints) -> Shape:
    require(x.rank > len(blocks), f"{x.type} has too few axes")
    spatial = (dim * block for dim, block in zip(x.shape[1:], blocks))
    return (_divide(x.shape[0], math.prod(blocks)), *spatial, *x.shape[len(blocks) + 1 :])


@_blocks(shape=_space_to_batch_shape)
def SpaceToBatch(b: Builder, x: Value, *, blocks: Ints) -> Value:
    """Moves the position in a block, on each axis after the first, to the front of the batch."""
    count, (batch, *sizes) = len(blocks), b.dims(x)
    small, rest = list(map(b.floor_div, sizes, blocks)), sizes[count:]
    x = b.reshape(x, [batch, *[n for pair in zip(small, blocks) for n in pair], *rest])
    inner = 2 * count + 1
    perm = [*range(2, inner, 2), 0, *range(1, inner, 2), *range(inner, x.rank)]
    return b.reshape(b.transpose(x, perm), [batch * math.prod(blocks), *small, *rest])


@_blocks(shape=_batch_to_space_shape)
def BatchToSpace(b: Builder, x: Value, *, blocks: Ints) -> Value:
    """The inverse of SpaceToBatch."""
    count, (batch, *sizes) = len(blocks), b.dims(x)
    batch = b.floor_div(batch, math.prod(blocks))
    x = b.reshape(x, [*blocks, batch, *sizes])
    paired = [axis for i in range(count) for axis in (count + 1 + i, i)]
    x = b.transpose(x, [count, *paired, *range(2 * count + 1, x.rank)])
    return b.reshape(x, [batch, *map(b.mul, sizes, blocks), *sizes[count:]])


class Blocks(Movement):
    """The builder's methods that move blocks of an image."""

    def depth_to_space(self, x: Value, block: int, channels_last: bool = True) -> Value:
        """Spreads each pixel's channels, ordered by row, column and depth, over a square."""
        return self.apply(DepthToSpace, x, block=block, channels_last=channels_last)

    def space_to_depth(self, x: Value, block: int, channels_last: bool = True) -> Value:
        """The inverse of `depth_to_space`."""
        return self.apply(SpaceToDepth, x, block=block, channels_last=channels_last)

    def space_to_batch(self, x: Value, blocks: Sequence[int], pads: Operand) -> Value:
        """Pads each blocked axis by a pair of amounts, and moves its blocks into the batch."""
        pads = self.pad(self.const(pads), [(1, x.rank - 1 - len(blocks)), (0, 0)])
        return self.apply(SpaceToBatch, self.pad(x, pads), blocks=tuple(blocks))

    def batch_to_space(self, x: Value, blocks: Sequence[int], crops: Operand) -> Value:
        """The inverse of `space_to_batch`, with a pair of `crops` for each blocked axis."""
        x = self.apply(BatchToSpace, x, blocks=tuple(blocks))
        amounts, rest = self.elements(self.const(crops)), x.rank - 1 - len(blocks)
        cropped = zip(self.dims(x)[1:], amounts[1::2])
        ends = [END if n == 0 else self.sub(size, n) for size, n in cropped]
        return self.slice(x, [0, *amounts[::2], *[0] * rest], [END, *ends, *[END] * rest])
