"""Ops that trade an image's space against its depth or its batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from moco_nb.canonical.arranging import END
from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import define, require, same_quantization, shape_at_rank
from moco_nb.canonical.windows import join_shape, split_shape, to_channels_first, to_channels_last
from moco_nb.ir import Dim, Shape, Value
from moco_nb.ir.declaration import Trait
from moco_nb.ir.emitter import Operand
from moco_nb.ir.lowering import Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder


def _divide(dim: Dim, by: int) -> Dim:
    require(by > 0 and (not isinstance(dim, int) or dim % by == 0), f"{by} does not divide {dim}")
    return dim // by


def _depth_to_space_shape(x: Value, *, block: int, channels_last: bool) -> Shape:
    n, (h, w), c = split_shape(shape_at_rank(x, 4), channels_last)
    return join_shape(n, (h * block, w * block), _divide(c, block * block), channels_last)


def _space_to_depth_shape(x: Value, *, block: int, channels_last: bool) -> Shape:
    n, (h, w), c = split_shape(shape_at_rank(x, 4), channels_last)
    return join_shape(n, (_divide(h, block), _divide(w, block)), c * block * block, channels_last)


def _in_either_layout(decompose: Rule) -> Rule:
    def wrapped(b: Builder, x: Value, *, block: int, channels_last: bool) -> Any:
        if channels_last:
            return decompose(b, x, block=block)
        moved = decompose(b, b.transpose(x, to_channels_last(4)), block=block)
        return b.transpose(moved, to_channels_first(4))

    return wrapped


def _decompose_depth_to_space(b: Builder, x: Value, *, block: int) -> Value:
    n, h, w, c = b.dims(x)
    depth = b.floor_div(c, block * block)
    rows = b.reshape(x, [n * h, w, block, depth * block])
    return b.reshape(b.transpose(rows, (0, 2, 1, 3)), [n, h * block, w * block, depth])


def _decompose_space_to_depth(b: Builder, x: Value, *, block: int) -> Value:
    n, h, w, c = b.dims(x)
    h, w = b.floor_div(h, block), b.floor_div(w, block)
    rows = b.reshape(x, [n * h, block, w, c * block])
    return b.reshape(b.transpose(rows, (0, 2, 1, 3)), [n, h, w, c * (block * block)])


def _space_to_batch_shape(x: Value, *, blocks: tuple[int, ...]) -> Shape:
    require(x.rank > len(blocks), f"{x.type} has too few axes")
    spatial = map(_divide, x.shape[1:], blocks)
    return (x.shape[0] * math.prod(blocks), *spatial, *x.shape[len(blocks) + 1 :])


def _batch_to_space_shape(x: Value, *, blocks: tuple[int, ...]) -> Shape:
    require(x.rank > len(blocks), f"{x.type} has too few axes")
    spatial = (dim * block for dim, block in zip(x.shape[1:], blocks))
    return (_divide(x.shape[0], math.prod(blocks)), *spatial, *x.shape[len(blocks) + 1 :])


def _decompose_space_to_batch(b: Builder, x: Value, *, blocks: tuple[int, ...]) -> Value:
    count, (batch, *sizes) = len(blocks), b.dims(x)
    small, rest = list(map(b.floor_div, sizes, blocks)), sizes[count:]
    x = b.reshape(x, [batch, *[n for pair in zip(small, blocks) for n in pair], *rest])
    inner = 2 * count + 1
    perm = [*range(2, inner, 2), 0, *range(1, inner, 2), *range(inner, x.rank)]
    return b.reshape(b.transpose(x, perm), [batch * math.prod(blocks), *small, *rest])


def _decompose_batch_to_space(b: Builder, x: Value, *, blocks: tuple[int, ...]) -> Value:
    count, (batch, *sizes) = len(blocks), b.dims(x)
    batch = b.floor_div(batch, math.prod(blocks))
    x = b.reshape(x, [*blocks, batch, *sizes])
    paired = [axis for i in range(count) for axis in (count + 1 + i, i)]
    x = b.transpose(x, [count, *paired, *range(2 * count + 1, x.rank)])
    return b.reshape(x, [batch, *map(b.mul, sizes, blocks), *sizes[count:]])


_blocks = partial(define, family="shape", traits={Trait.MOVES}, quantization=same_quantization)

DepthToSpace = _blocks(
    "DepthToSpace(x, *, block, channels_last)",
    "Spreads each pixel's channels, ordered by row, column and depth, over a square of pixels.",
    traits={Trait.MOVES, Trait.SPATIAL},
    shape=_depth_to_space_shape,
    decompose=_in_either_layout(_decompose_depth_to_space),
)
SpaceToDepth = _blocks(
    "SpaceToDepth(x, *, block, channels_last)",
    "The inverse of DepthToSpace.",
    traits={Trait.MOVES, Trait.SPATIAL},
    shape=_space_to_depth_shape,
    decompose=_in_either_layout(_decompose_space_to_depth),
)
SpaceToBatch = _blocks(
    "SpaceToBatch(x, *, blocks)",
    "Moves the position within a block, on each axis after the first, to the front of the batch.",
    shape=_space_to_batch_shape,
    decompose=_decompose_space_to_batch,
)
BatchToSpace = _blocks(
    "BatchToSpace(x, *, blocks)",
    "The inverse of SpaceToBatch.",
    shape=_batch_to_space_shape,
    decompose=_decompose_batch_to_space,
)


class Blocks(Movement):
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
        ends = [
            END if n == 0 else self.sub(size, n) for size, n in zip(self.dims(x)[1:], amounts[1::2])
        ]
        return self.slice(x, [0, *amounts[::2], *[0] * rest], [END, *ends, *[END] * rest])
