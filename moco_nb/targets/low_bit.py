"""What the targets share about low-bit weights: those of under 8 bits, and blockwise ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Quantization, Value
from moco_nb.ir.dtypes import SIGNED, SUB_BYTE, bit_width, in_bytes, narrowed
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.integer_signs import constant_with_other_sign
from moco_nb.rewrite import Match


class BlockKernel(NamedTuple):
    """An operator that reads a matrix whose rows are quantised in blocks."""

    operator: str
    dtypes: tuple[str, ...]
    block_sizes: Sequence[int]
    pads_rows: bool = False
    """Whether a row's last block may be shorter than the others."""
    min_rows: int = 1
    needs_positive_scales: bool = False
    has_bias: bool = True
    """Whether a dense kernel adds a bias and applies a fused activation."""

    def fitted(self, matrix: Value) -> Quantization | None:
        """The matrix's quantisation in blocks that this kernel takes, if it can be put so."""
        (rows, length), own = matrix.static_shape, quantization_of(matrix).block_size
        sizes = [n for n in self.block_sizes if not own or own >= length or own % n == 0]
        sizes = [n for n in sizes if length % n == 0] or sizes * self.pads_rows
        if matrix.dtype not in self.dtypes or rows < self.min_rows or not sizes:
            return None
        bits = bit_width(matrix.dtype)  # The best size takes the fewest bits, scales included.
        return row_blocks(matrix, min(sizes, key=lambda n: -(-length // n) * (n * bits + 32)))


def row_blocks(matrix: Value, size: int | None = None) -> Quantization | None:
    """A matrix's quantisation as blocks along its rows, or None if its scales go by column.

    `size` must divide the matrix's own block size, which is the default.
    """
    own, (rows, length) = quantization_of(matrix), matrix.static_shape
    if own.axis not in ((1,) if own.block_size else (0, None)):
        return None
    run = min(own.block_size or length, length)
    blocks, shape = np.arange(0, length, size or run) // run, (rows, -(-length // run))
    scales, zero_points = (
        np.broadcast_to(array.reshape(len(array), -1), shape).take(blocks, 1)
        for array in (own.scales, own.zero_points)
    )
    return Quantization(scales, zero_points, 1, size or run)


class LowBitKernels(NamedTuple):
    """A runtime's kernels for low-bit weights."""

    dense: BlockKernel | None = None
    lookup: BlockKernel | None = None
    """It gathers rows of a table, and dequantises only those."""
    sub_byte: Mapping[tuple[str, str], tuple[str, ...]] = EMPTY
    """By operator and output dtype, the sub-byte dtypes that it takes without blocks."""
    delegates_computed_weights: bool = True
    """Whether a dense layer whose weights are computed runs as fast as a matrix product does."""

    def without(self, operators: Collection[str]) -> LowBitKernels:
        """The kernels of a runtime that lacks these operators."""
        dense, lookup = (
            k if k and k.operator not in operators else None for k in (self.dense, self.lookup)
        )
        sub_byte = {key: taken for key, taken in self.sub_byte.items() if key[0] not in operators}
        return self._replace(dense=dense, lookup=lookup, sub_byte=sub_byte)


def quantization_of(weights: Value) -> Quantization:
    """The quantisation of a value that is known to have one."""
    assert weights.type.quantization
    return weights.type.quantization


def labelled(value: Value, quantization: Quantization | None, like: Value | None = None) -> Value:
    """A constant with this quantisation in its type, under the name of `like` or its own."""
    assert value.const
    like = like or value
    if like is value and value.type.quantization == quantization:
        return value
    result = Value.constant(value.const, like.name, quantization)
    result.origin = like.origin
    return result


def is_low_bit(x: Value, quantization: Quantization | None) -> bool:
    """Whether `x`, dequantised like this, is a low-bit weight."""
    return bool(x.const and quantization and (quantization.block_size or x.dtype in SUB_BYTE))


def is_symmetric_float16(blocks: Quantization) -> bool:
    """Whether blocks have no zero points, and scales that float16 holds, as most kernels need."""
    return not blocks.zero_points.any() and narrowed(blocks.scales, "float16") is not blocks.scales


def with_sign(weights: Value, signed: bool) -> Value:
    """The same real numbers in a signed or an unsigned dtype, where that has at most 8 bits."""
    is_right = (weights.dtype in SIGNED) == signed or bit_width(weights.dtype) > 8
    return weights if is_right else constant_with_other_sign(weights)


def low_bit_matrix(m: Match, value: Value) -> Value | None:
    """The stored integers, with their quantisation, if `value` is a matrix of low-bit weights."""
    if (cast := m.producer(value, ops.Cast)) and value.dtype == "float16":
        value = cast.inputs[0]
    if not (node := m.producer(value, ops.Dequantize)):
        return None
    (x,), quantization = node.inputs, node.attrs["quantization"]
    is_matrix = is_low_bit(x, quantization) and x.rank == 2 and x.type.size
    return labelled(x, quantization) if is_matrix else None


def widened(m: Match, weights: Value, dtypes: Sequence[str], reason: str) -> Value:
    """Sub-byte weights in 4 bits if `dtypes` has that, else in 8. A note says why."""
    half_byte, byte = f"{weights.dtype[:-1]}4", in_bytes(weights.dtype)
    dtype = half_byte if half_byte in dtypes else byte
    m.note(f"Some {weights.dtype} weights have grown to {dtype}, since {reason}.")
    wide = m.b.cast(m.b.cast(weights, byte), dtype)
    return labelled(wide, weights.type.quantization, weights)
