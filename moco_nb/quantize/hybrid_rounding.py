"""What hybrid kernels do to their float input at run time, written in Canonical ops.

XNNPACK rounds each row to asymmetric int8, or each batch item for a convolution that is not
pointwise. onnxruntime makes a MatMulNBits of each product but a Gemm, which rounds blocks of a row
to symmetric int8.
"""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Node, Value
from moco_nb.quantize.scales import WEIGHT_LIMIT
from moco_nb.targets.integer_kernels import IntegerKernels

_BLOCK = 32
_SMALLEST_STEP = 1e-30
_PRODUCTS = {
    **dict.fromkeys([ops.Dense, ops.LSTM, ops.GRU], "FULLY_CONNECTED"),
    ops.MatMul: "BATCH_MATMUL",
}
"""A recurrent layer projects its whole input before its loop, which then computes in float."""


def weights_on_input(node: Node) -> Value | None:
    """What the node multiplies its first input by, if it is a product or a recurrent layer."""
    position = {ops.LSTM: 3, ops.GRU: 2}.get(node.op, 1)
    return node.inputs[position] if node.op is ops.Conv or node.op in _PRODUCTS else None


def as_kernel_reads(b: Builder, node: Node, stored: Value, kernels: IntegerKernels) -> Value:
    """The first input as the runtime sees it, if the `weights_on_input` are these integers."""
    x: Value = node.inputs[0]
    grid = stored.type.quantization
    block_size = grid.block_size if grid else None
    if kernels.is_qdq:
        is_fused = node.op is ops.Dense and (
            block_size or (x.rank != 2 and kernels.hybrid_pays(node))
        )
        return _in_blocks(b, x, stored.static_dim(1), block_size or _BLOCK) if is_fused else x
    if _operator(node) not in kernels.hybrid or not kernels.hybrid_pays(node):
        return x
    if node.op is ops.MatMul:
        return _asymmetric(b, x, [-2 if node.attrs["transpose_x"] else -1])
    by_row = {*stored.shape[1:-1], *node.attrs.get("strides", ())} <= {1}
    return _asymmetric(b, x, [-1] if by_row else list(range(1, x.rank)))


def _operator(node: Node) -> str | None:
    """The TFLite operator for a product, if that has a hybrid form."""
    if node.op is not ops.Conv:
        return _PRODUCTS[node.op]
    if node.output.rank > 4:
        return None
    if node.attrs["groups"] == 1:
        return "CONV_2D"
    return "DEPTHWISE_CONV_2D" if node.inputs[1].shape[-1] == 1 else None


def _asymmetric(b: Builder, x: Value, axes: list[int]) -> Value:
    low = b.minimum(b.reduce_min(x, axes, True), 0.0)
    high = b.maximum(b.reduce_max(x, axes, True), 0.0)
    return _in_steps(b, x, b.div(b.sub(high, low), 255.0))


def _in_blocks(b: Builder, x: Value, width: int, size: int) -> Value:
    padded = b.pad(x, [(0, 0)] * (x.rank - 1) + [(0, -width % size)])
    blocks = b.reshape(padded, [*b.dims(x)[:-1], -(-width // size), size])
    steps = b.div(b.reduce_max(b.abs(blocks), [-1], True), float(WEIGHT_LIMIT))
    return b.slice_axis(b.reshape(_in_steps(b, blocks, steps), b.dims(padded)), -1, 0, width)


def _in_steps(b: Builder, x: Value, step: Value) -> Value:
    step = b.maximum(step, _SMALLEST_STEP)
    return b.mul(b.round(b.div(x, step)), step)
