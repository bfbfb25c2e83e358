"""Low-bit weights in ONNX: the source's own nodes, or onnxruntime's blockwise kernels."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.quantization import compact_constant
from moco_nb.formats.packing import packed
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.dtypes import INTEGERS, SUB_BYTE, bit_width, narrowed
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch, TargetPass
from moco_nb.targets.low_bit import (
    BlockKernel,
    labelled,
    low_bit_matrix,
    quantization_of,
    with_sign,
)
from moco_nb.targets.onnx.operands import int64
from moco_nb.targets.onnx.quantization import LAST_OPSET, opset_for_quantization
from moco_nb.targets.profile import Profile

rules = Rules()

_KEPT = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"
_INT8_ACCURACY = 4
"""The `accuracy_level` at which MatMulNBits may round its data to 8 bits."""


def keep_low_bit_nodes(options: Options) -> Pass:
    """Keeps the nodes of an ONNX source that read low-bit weights, unless quantize= changes them.

    onnxruntime then runs them as it runs the source, and a file of standard ops stays one.
    """

    def is_kept(node: Node) -> bool:
        if node.blocker or node.op.name != "DequantizeLinear":
            return not node.blocker and node.op.name in _KEPT
        x, opset = node.inputs[0], options.opset or LAST_OPSET
        is_low_bit = x.dtype in SUB_BYTE or (node.attrs.get("block_size") and x.dtype in INTEGERS)
        return bool(x.const and is_low_bit) and opset_for_quantization(node) <= opset <= LAST_OPSET

    def run(graph: Graph, _: Log) -> Graph:
        names = {op.name for op in graph.ops}
        if options.scheme.weights or names.isdisjoint((*_KEPT, "DequantizeLinear")):
            return graph
        nodes = tuple([n.replace(lowered=None) if is_kept(n) else n for n in graph.nodes])
        return graph if nodes == graph.nodes else graph.replace(nodes=nodes)

    return GraphPass("keep_operators", "Leaves the ops on low-bit weights as they are.", run)


def low_bit_weights(profile: Profile, options: Options) -> Pass:
    """The pass that writes the profile's low-bit kernels. Other ops stay Canonical."""
    description = "Chooses kernels for sub-byte and blockwise weights."
    return TargetPass("low_bit_weights", description, [rules], profile, options)


@rules.rule(ops.Dense)
def matmul_n_bits(m: TargetMatch) -> Replacement:
    """The kernel is exact unless it is given an `accuracy_level`."""
    (x, given, bias), kernel = m.inputs, m.profile.low_bit.dense
    if not kernel or len(x.type.shape or ()) < 2 or not (matrix := low_bit_matrix(m, given)):
        return None
    if m.producer(x, ops.Dequantize) and not matrix.type.is_blockwise:
        return m.fail("it is an integer layer, which stays in QDQ form")
    if not (weights := _in_blocks(matrix, kernel)):
        return m.fail("the kernel does not take these blocks or zero points")
    (rows, length), count = weights.static_shape, quantization_of(weights).scales.shape[1]
    data, scales, zeros = _operands(m, weights, (rows, count, -1))
    level = {"accuracy_level": _INT8_ACCURACY} if m.options.scheme.is_hybrid else {}
    inputs = [x, data, scales, zeros, None, bias]
    return _write(m, kernel, weights, inputs, K=length, N=rows, **level)


@rules.rule(ops.Gather)
def gather_block_quantized(m: TargetMatch) -> Replacement:
    """It takes the same bytes as MatMulNBits, so a table that is tied to a layer is stored once."""
    (given, indices), kernel = m.inputs, m.profile.low_bit.lookup
    if not kernel or m.attrs["axis"] or not (matrix := low_bit_matrix(m, given)):
        return None
    if not (table := _in_blocks(matrix, kernel)):
        return m.fail("the kernel does not take these blocks or zero points")
    data, scales, zeros = _operands(m, table, (table.static_dim(0), -1))
    indices = indices if indices.dtype == "int64" else m.b.cast(indices, "int32")
    return _write(m, kernel, table, [data, indices, scales, zeros])


def _in_blocks(matrix: Value, kernel: BlockKernel) -> Value | None:
    """The matrix as unsigned integers, if it can be quantised in blocks that the kernel takes."""
    blocks = kernel.fitted(matrix := with_sign(matrix, False))
    fits = blocks and narrowed(blocks.zero_points, matrix.dtype) is not blocks.zero_points
    return labelled(matrix, blocks) if fits else None


def _write(
    m: TargetMatch, kernel: BlockKernel, weights: Value, inputs: list[Value | None], **attrs: int
) -> Replacement:
    m.note(
        f"Low-bit weights are read by onnxruntime's {kernel.operator}. For standard ops only, "
        'give skip_passes="low_bit_weights" (--skip-pass).'
    )
    while inputs[-1] is None:
        inputs.pop()
    bits, size = bit_width(weights.dtype), quantization_of(weights).block_size
    return m.write(kernel.operator, *inputs, bits=bits, block_size=size, **attrs)


def _operands(
    m: TargetMatch, matrix: Value, shape: tuple[int, ...]
) -> tuple[Value, Value, Value | None]:
    """The packed integers in this shape, the scales, and the packed zero points if any."""
    b, blocks, bits = m.b, quantization_of(matrix), bit_width(matrix.dtype)
    data = b.reshape(_packed_rows(b, labelled(matrix, None), blocks.block_size or 1), shape)
    zeros = None
    if (blocks.zero_points != 2 ** (bits - 1)).any():
        zeros = _packed_rows(b, b.const(narrowed(blocks.zero_points, matrix.dtype)), 8 // bits)
    return labelled(data, None, matrix), _scales(m, blocks.scales), zeros


def _packed_rows(b: Builder, matrix: Value, multiple: int) -> Value:
    """Each row as bytes, once it is padded to a multiple of this many elements."""
    rows, length = matrix.static_shape
    if missing := -length % multiple:
        matrix = b.pad(matrix, [(0, 0), (0, missing)])
    assert matrix.const
    return b.reshape(Value.constant(packed(matrix.const)), [rows, -1])


def _scales(m: TargetMatch, scales: Array) -> Value:
    """Scales in their smallest exact form. onnxruntime folds the Cast or Expand as it loads."""
    dtype, is_by_row = m.output.dtype, scales.shape[1] > 1 and (scales == scales[:, :1]).all()
    stored = scales[:, :1] if is_by_row else scales
    value = compact_constant(m.b, stored) if dtype == "float32" else m.b.const(stored, dtype)
    return (
        m.emit("Expand", dtype, scales.shape, value, int64(m, scales.shape)) if is_by_row else value
    )
