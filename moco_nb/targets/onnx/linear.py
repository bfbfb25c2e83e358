"""Matrix products."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.ir import Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.integer_kernels import BYTES
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import transposed
from moco_nb.targets.onnx.quantization import has_plain_parameters

rules = Rules()


@rules.kernel({ops.MatMul: "MatMul"})
def matmul(m: TargetMatch) -> Replacement:
    """Only Gemm transposes its operands by itself, and it takes only matrices."""
    (x, y), transpose_x, transpose_y = m.inputs, m.attrs["transpose_x"], m.attrs["transpose_y"]
    if (transpose_x or transpose_y) and x.rank == y.rank == 2 and m.has_kernel("Gemm"):
        y = _unfused(m, y) if _is_scaled_across(m, y, int(not transpose_y)) else y
        return m.write("Gemm", x, y, transA=int(transpose_x), transB=int(transpose_y))
    if transpose_x or transpose_y:
        x, y = (
            transposed(m, v, (*range(v.rank - 2), v.rank - 1, v.rank - 2)) if flip else v
            for v, flip in ((x, transpose_x), (y, transpose_y))
        )
        return m.b.matmul(x, y)
    data = m.producer(x, onnx["DequantizeLinear"])
    is_rounded = m.options.scheme.is_hybrid or (data and data.inputs[0].dtype in BYTES)
    would_round = not is_rounded and m.profile.wants("keep_data_exact")
    if would_round or _is_scaled_across(m, y, len(y.type.shape or ()) - 1):
        y = _unfused(m, y)
    return m.write("MatMul", x, y)


def _is_scaled_across(m: TargetMatch, weights: Value, columns: int) -> bool:
    """Whether per-channel scales lie along another axis than `columns`, which fusion overlooks."""
    stored = m.producer(weights, onnx["DequantizeLinear"])
    if not stored or not m.profile.wants("keep_scales_on_their_axis"):
        return False
    return bool(stored.inputs[1].type.size != 1 and stored.attrs.get("axis", 1) != columns)


def _unfused(m: TargetMatch, weights: Value) -> Value:
    """Dequantises stored weights by arithmetic, which the runtime cannot fuse into the product."""
    stored = m.producer(weights, onnx["DequantizeLinear"])
    if not (stored and stored.inputs[0].const and has_plain_parameters(stored)):
        return weights
    b, (steps, scales, zero_points) = m.b, stored.inputs
    steps = m.emit("Cast", "float32", steps.shape, steps, to=DTYPE_CODES["float32"])
    scales, zero_points = (
        b.along(b.cast(vector, "float32"), stored.attrs.get("axis", 0), steps.rank)
        for vector in (scales, zero_points)
    )
    return (steps - zero_points if zero_points.array.any() else steps) * scales


@rules.kernel({ops.Dense: "MatMul"})
def dense(m: TargetMatch) -> Replacement:
    """Gemm reads the weights as they are, but takes only a matrix of data."""
    x, weights, bias = m.inputs
    if len(x.type.shape or ()) == 2 and m.has_kernel("Gemm"):
        weights = _unfused(m, weights) if _is_scaled_across(m, weights, 0) else weights
        return m.write("Gemm", *filter(None, (x, weights, bias)), transB=1)
    weights = transposed(m, weights, (1, 0))
    y = m.write("MatMul", x, weights)[0] if x.type.shape is None else m.b.matmul(x, weights)
    return y + bias if bias else y
