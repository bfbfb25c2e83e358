"""Dense layers and embedding lookups on low-bit weights, before the other ops are legalized.

What is left of a blockwise weight afterwards is decomposed: it stays packed in the file, and a few
operators dequantise it.
"""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import UNIT, scale_blocks
from moco_nb.ir import Array, Constant, Graph, Quantization, Value
from moco_nb.ir.dtypes import bit_width, narrowed
from moco_nb.ir.provenance import Provenance
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Match, Pass, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch, TargetPass
from moco_nb.targets.low_bit import (
    BlockKernel,
    is_low_bit,
    is_symmetric_float16,
    labelled,
    low_bit_matrix,
    quantization_of,
    row_blocks,
    with_sign,
)
from moco_nb.targets.profile import Profile

_MAX_RANK = 5
_SMALLEST_SCALE, _LARGEST_SCALE = 2**-24, 2**12
"""Between them, a scale and its product with a zero point both fit in float16."""


def low_bit_weights(profile: Profile, options: Options) -> Pass:
    """The pass that writes the profile's low-bit kernels. Other ops stay Canonical."""
    name, description = "low_bit_weights", "Chooses kernels for sub-byte and blockwise weights."

    def run(graph: Graph, log: Log) -> Graph:
        if ops.Dequantize not in graph.ops:
            return graph
        rules, layers = Rules(), _DenseLayers(options, graph.provenance)
        rules.rule(ops.Dequantize)(signed_weights)
        rules.rule(ops.Dequantize)(layers.scales_for_kernel)
        rules.rule(ops.Dense)(layers.blockwise_dense)
        rules.rule(ops.Dense)(layers.exact_dense)
        rules.rule(ops.Gather)(lookup)
        return TargetPass(name, description, [rules], profile, options).run(graph, log)

    return GraphPass(name, description, run)


def signed_weights(m: Match, x: Value, *, quantization: Quantization | None) -> Replacement:
    """Only signed low-bit weights have kernels other than DEQUANTIZE."""
    if not is_low_bit(x, quantization):
        return None
    signed = with_sign(labelled(x, quantization), True)
    return None if signed.dtype == x.dtype else m.b.dequantize(signed)


def _kernel_scales(kernel: BlockKernel, scales: Array) -> Array:
    """The nearest scales that the dense kernel takes."""
    least = _SMALLEST_SCALE if kernel.needs_positive_scales else -_LARGEST_SCALE
    return scales.clip(least, _LARGEST_SCALE).astype(np.float16)


def _inverted(integers: Array, is_inverted: Array, block_size: int) -> Array:
    flags = is_inverted.take(np.arange(integers.shape[1]) // block_size, 1)
    wide = integers.astype(np.int8)
    return np.where(flags, ~wide, wide).astype(integers.dtype)


class _DenseLayers:
    """The rules that depend on whether a kernel may be hybrid, and round its data to 8 bits."""

    def __init__(self, options: Options, source: Provenance) -> None:
        self._is_dynamic, self._hybrid_nodes = options.scheme.is_hybrid, source.hybrid_nodes
        # Circle's kernel rounds block by block, so it does not excuse TFLite's coarser one.
        self._was_hybrid = source.is_hybrid and source.format in ("tflite", options.to)

    def scales_for_kernel(self, m: TargetMatch) -> Replacement:
        """Gives blocks the dense kernel's float16 scales. Only quantize="dynamic" may round them.

        A negative scale is made positive by inverting the block's bits, as s(q - z) = -s(~q - ~z).
        This is done for all the readers of a matrix, so that a tied table is still stored once.
        """
        (x,), own, kernel = m.inputs, m.attrs["quantization"], m.profile.low_bit.dense
        is_matrix = own and own.block_size and x.rank == 2 and x.type.size
        is_wanted = self._is_dynamic or self._hybrid_nodes
        if not (kernel and is_matrix and is_wanted and kernel.fitted(labelled(x, own))):
            return None
        is_inverted = (own.scales < 0) & kernel.needs_positive_scales
        exact = np.where(is_inverted, -own.scales, own.scales)
        scales = _kernel_scales(kernel, exact)
        if np.abs(scales - exact).max() > 2**-10 * np.abs(exact).max() * self._is_dynamic:
            return m.fail("float16 does not hold its scales")
        if np.array_equal(scales, own.scales):
            return None
        integers, zero_points = x, np.where(is_inverted, -1 - own.zero_points, own.zero_points)
        if is_inverted.any():
            arguments = _inverted, x.const, is_inverted, own.block_size
            integers = Value.constant(Constant.lazy(x.dtype, x.static_shape, *arguments))
        blocks = own.replace(scales=scales, zero_points=zero_points)
        return m.b.dequantize(labelled(integers, blocks, x))

    def blockwise_dense(self, m: TargetMatch) -> Replacement:
        """The kernel rounds its data to 8 bits, and has float16 scales and no zero points."""
        b, (x, given, bias), kernel = m.b, m.inputs, m.profile.low_bit.dense
        weights = low_bit_matrix(m, given)
        if not kernel or not weights or not weights.type.is_blockwise:
            return None
        if not (blocks := kernel.fitted(weights)) or not 0 < len(x.type.shape or ()) <= _MAX_RANK:
            return m.fail("the blockwise kernel does not take this dtype, block size or shape")
        scales, offsets = blocks.scales, blocks.scales * blocks.zero_points
        has_scales = np.array_equal(scales, _kernel_scales(kernel, scales))
        is_level_4 = not self._hybrid_nodes.isdisjoint(m.node.sources)
        is_allowed = is_level_4 or (self._was_hybrid and not offsets.any())
        keeps_weights = has_scales and narrowed(offsets, "float16") is not offsets
        if not (self._is_dynamic or (is_allowed and keeps_weights)):
            m.note(
                "Blockwise weights are dequantised on every call, which is exact. With "
                'quantize="dynamic", a faster kernel rounds its data to 8 bits.'
            )
            return m.fail("the blockwise kernel would round more than the source does")
        if not has_scales:
            return m.fail("the blockwise kernel does not take these scales")
        if is_level_4 and not self._is_dynamic:
            m.note(
                "As accuracy_level=4 allows, blockwise layers round their data to 8 bits. "
                'For exact results, give skip_passes="low_bit_weights".'
            )
        weights = labelled(weights, blocks.replace(zero_points=0))
        (y,) = m.write(kernel.operator, x, weights, bias, keep_num_dims=x.rank != 2)
        if not offsets.any():
            return y
        # An offset that a whole block shares needs only the sum of the data in that block.
        sizes = [*b.dims(x)[:-1], scales.shape[1], weights.static_dim(1) // scales.shape[1]]
        sums = b.reduce_sum(b.reshape(x, sizes), [-1])
        return y - b.dense(sums, b.dequantize(b.const(offsets.astype(np.float16))))

    def exact_dense(self, m: TargetMatch) -> Replacement:
        """Where no integer or hybrid kernel will take the weights, they have to be computed."""
        b, (x, given, bias), kernels = m.b, m.inputs, m.profile.low_bit
        if x.type.shape is None or not (weights := low_bit_matrix(m, given)):
            return None
        has_kernel = self._is_dynamic or self._was_hybrid or m.producer(x, ops.Dequantize)
        if has_kernel and not weights.type.is_blockwise:
            return None
        if not kernels.delegates_computed_weights:
            # A matrix product repacks computed weights on each call, which one row does not repay.
            if x.type.size != weights.shape[1]:
                y = b.matmul(x, given, transpose_y=True)
            elif weights.type.is_blockwise:
                y = b.reshape(b.reduce_sum(given * b.reshape(x, [-1]), [1]), m.output.static_shape)
            else:
                return None
            return y + bias if bias else y
        # Without a DEQUANTIZE for packed weights, looking up every row does the same.
        if not kernels.sub_byte and kernels.lookup and kernels.lookup.fitted(weights):
            return m.redo(x, b.gather(given, b.range(0, weights.static_dim(0))))
        return None


def lookup(m: TargetMatch) -> Replacement:
    """Dequantises only the rows that are asked for, exactly."""
    b, (given, indices), kernel = m.b, m.inputs, m.profile.low_bit.lookup
    table = low_bit_matrix(m, given)
    if not kernel or not table or m.attrs["axis"] or indices.type.shape is None:
        return None
    own, length = quantization_of(table), table.static_dim(1)
    if length * bit_width(table.dtype) % 8:
        return m.fail("the kernel needs each row to start at a whole byte")
    blocks, operator = kernel.fitted(table), kernel.operator
    takes_scale = (operator, "float32") in m.profile.low_bit.sub_byte
    flat = b.reshape(b.cast(indices, "int32"), [b.product(b.dims(indices))])

    def look_up(quantization: Quantization) -> Value:
        stored = labelled(table, quantization)
        operands = (stored, flat) if operator == "GATHER" else (flat, stored)
        return m.emit(operator, "float32", (flat.shape[0], length), *operands)

    if takes_scale and not (own.block_size or own.axis or own.zero_points.any()):
        rows = look_up(own)
    elif blocks and is_symmetric_float16(blocks):
        rows = look_up(blocks)
    else:
        unit = UNIT if takes_scale else kernel.fitted(labelled(table, UNIT))
        if not unit or bit_width(table.dtype) > 8 or not (blocks := row_blocks(table)):
            return m.fail("the kernel does not take this table, or its scales are by column")
        rows = scale_blocks(b, look_up(unit), blocks, table.dtype, flat)
    return b.reshape(rows, [*b.dims(indices), length])
