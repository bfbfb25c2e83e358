"""The ops into which TensorFlow's own graph optimisers fuse others."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import mirror_pad
from moco_nb.canonical.lowerings.operands import Values
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.operands import geometry_of
from moco_nb.dialects.tf.lower.reductions import fused_batch_norm
from moco_nb.dialects.tf.lower.windows import conv, depthwise_conv
from moco_nb.errors import Unsupported
from moco_nb.ir import Rule, Value, forwards
from moco_nb.ir.lowering import Lowering

_ARGUMENT_COUNTS = {"BiasAdd": 1, "Add": 1, "Prelu": 1, "FusedBatchNorm": 4}
_ACTIVATIONS = "Identity", "Relu", "Relu6", "Elu", "Tanh", "Sigmoid"


def _finish(
    b: Builder,
    y: Value,
    arguments: Values,
    axis: int,
    *,
    fused_ops: Sequence[str],
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Value:
    """Applies the fused ops, each of which takes its further operands from `arguments`."""
    if (wanted := sum(_ARGUMENT_COUNTS.get(name, 0) for name in fused_ops)) != len(arguments):
        raise Unsupported(f"{list(fused_ops)} takes {wanted} more inputs, not {len(arguments)}")
    steps: dict[str, Rule] = {
        "BiasAdd": lambda y, bias: y + b.along(bias, axis, y.rank),
        "Add": b.add,
        "Prelu": b.prelu,
        "FusedBatchNorm": partial(b.batch_norm, epsilon=epsilon, axis=axis),
        "LeakyRelu": partial(b.leaky_relu, alpha=leakyrelu_alpha),
        "GeluExact": b.gelu,
        "GeluApproximate": partial(b.gelu, approximate=True),
    }
    pending = iter(arguments)
    for name in fused_ops:
        if name not in (*steps, *_ACTIVATIONS):
            raise Unsupported(f"a fused {name} is not supported")
        operands = y, *islice(pending, _ARGUMENT_COUNTS.get(name, 0))
        y = steps[name](*operands) if name in steps else tf[name].lower(b, operands, {})
    return y


@tf.op("_FusedConv2D", "_FusedConv3D", "_FusedDepthwiseConv2dNative")
@forwards(geometry_of, _finish)
def fused_conv(
    b: Builder, x: Value, weights: Value, *rest: Value, op_name: str, **attrs: Any
) -> Any:
    window, fusion = (Lowering(reader).arguments(attrs) for reader in (geometry_of, _finish))
    y = (depthwise_conv if "Depthwise" in op_name else conv)(b, x, weights, **window)
    return _finish(b, y, rest, -1 if geometry_of(**window).channels_last else 1, **fusion)


@tf.op("_FusedMatMul")
@forwards(_finish)
def fused_matmul(
    b: Builder, x: Value, y: Value, *rest: Value, transpose_a: bool, transpose_b: bool, **attrs: Any
) -> Value:
    return _finish(b, b.matmul(x, y, transpose_a, transpose_b), rest, -1, **attrs)


@tf.op("_FusedBatchNormEx")
@forwards(fused_batch_norm)
def fused_batch_norm_ex(b: Builder, *inputs: Value, activation_mode: str, **attrs: Any) -> Any:
    y, *statistics = fused_batch_norm(b, *inputs[:5], **attrs)
    steps = ["Add"] * len(inputs[5:]) + [activation_mode]
    return [_finish(b, y, inputs[5:], -1, fused_ops=steps), *statistics]


@tf.op("FusedPadConv2D")
@forwards(geometry_of)
def pad_conv(
    b: Builder, x: Value, pads: Value, weights: Value, *, mode: str, **attrs: Any
) -> Value:
    return conv(b, mirror_pad(b, x, pads, mode=mode), weights, **attrs)


@tf.op("FusedResizeAndPadConv2D")
@forwards(pad_conv)
def resize_pad_conv(
    b: Builder, x: Value, size: Value, *rest: Value, resize_align_corners: bool, **attrs: Any
) -> Value:
    x = b.resize(x, size, "linear", "align_corners" if resize_align_corners else "asymmetric")
    return pad_conv(b, x, *rest, **attrs)
