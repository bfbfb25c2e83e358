"""Low-bit weights in ONNX: the source's own nodes, or onnxruntime's blockwise kernels."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.quantization import compact_constant
from moco_nb.formats.packing import packed
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.ir.dtypes import INTEGERS, SUB_BYTE, bit_width, narrowed
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.low_bit import BlockKernel, labelled, low_bit_matrix, with_sign
from moco_nb.targets.onnx.operands import int64
from moco_nb.targets.onnx.quantization import LAST_OPSET, opset_for_quantization

rules = Rules()
low_bit_weights = rules.as_pass(
    "low_bit_weights", "Chooses kernels for sub-byte and blockwise weights."
)

_KEPT = [
    f"com.microsoft.{op}" for op in ("MatMulNBits", "GatherBlockQuantized", "DynamicQuantizeLSTM")
]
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


@rules.rule(ops.Dense)
def matmul_n_bits(m: TargetMatch) -> Replacement:
    """The kernel is exact unless it is given an `accuracy_level`."""
    (x, given, bias), kernel = m.inputs, m.profile.low_bit.dense
    if not kernel or len(x.type.shape or ()) < 2 or not (matrix := low_bit_matrix(m, given)):
        return None
    if m.producer(x, ops.Dequantize) and not matrix.type.is_blockwise:
        return m.fail("it is an integer layer, which stays in QDQ form")
    if not (operands := _operands(m, matrix, kernel, is_split=True)):
        return None
    (data, scales, zeros, attrs), (rows, length) = operands, matrix.static_shape
    if m.options.scheme.is_hybrid or m.graph.provenance.hybrid_nodes.intersection(m.node.sources):
        attrs["accuracy_level"] = _INT8_ACCURACY
    return m.write(kernel.operator, x, data, scales, zeros, None, bias, K=length, N=rows, **attrs)


@rules.rule(ops.Gather)
def gather_block_quantized(m: TargetMatch) -> Replacement:
    """It takes the same bytes as MatMulNBits, so a table that is tied to a layer is stored once."""
    (given, indices), kernel = m.inputs, m.profile.low_bit.lookup
    if not kernel or m.attrs["axis"] or not (matrix := low_bit_matrix(m, given)):
        return None
    if not (operands := _operands(m, matrix, kernel, is_split=False)):
        return None
    data, scales, zeros, attrs = operands
    indices = indices if indices.dtype == "int64" else m.b.cast(indices, "int32")
    return m.write(kernel.operator, data, indices, scales, zeros, **attrs)


def _operands(
    m: TargetMatch, matrix: Value, kernel: BlockKernel, is_split: bool
) -> tuple[Value, Value, Value | None, dict[str, int]] | None:
    """The packed integers, scales, packed zero points and attributes, if the kernel takes them.

    With `is_split`, the integers have an axis for their blocks.
    """
    b, bits, matrix = m.b, bit_width(matrix.dtype), with_sign(matrix, False)
    blocks = kernel.fitted(matrix)
    if not blocks or (points := narrowed(blocks.zero_points, matrix.dtype)) is blocks.zero_points:
        return m.fail("the kernel does not take these blocks or zero points")
    m.note(
        f"Low-bit weights are read by onnxruntime's {kernel.operator}. For standard ops only, "
        'give skip_passes="low_bit_weights" (--skip-pass).'
    )
    size, is_usual = blocks.block_size or 1, (blocks.zero_points == 2 ** (bits - 1)).all()
    data = _packed_rows(b, labelled(matrix, None), size)
    data = labelled(b.reshape(data, [*points.shape, -1]) if is_split else data, None, matrix)
    zeros = None if is_usual else _packed_rows(b, b.const(points), 8 // bits)
    return data, _scales(m, blocks.scales), zeros, {"bits": bits, "block_size": size}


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
    shape = scales.shape
    return m.emit("Expand", dtype, shape, value, int64(m, shape)) if is_by_row else value
