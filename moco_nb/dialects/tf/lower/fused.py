"""The ops into which TensorFlow's own graph optimisers fuse others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.convolution import conv, depthwise_conv
from moco_nb.dialects.tf.lower.normalization import fused_batch_norm
from moco_nb.dialects.tf.lower.shapes import mirror_pad
from moco_nb.dialects.tf.lower.windows import is_channels_last
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "Identity": lambda b, x: x,
    "Relu": lambda b, x: b.relu(x),
    "Relu6": lambda b, x: b.clip(x, 0, 6),
    "Elu": lambda b, x: b.elu(x),
    "Tanh": lambda b, x: b.tanh(x),
    "Sigmoid": lambda b, x: b.sigmoid(x),
    "GeluExact": lambda b, x: b.gelu(x),
    "GeluApproximate": lambda b, x: b.gelu(x, approximate=True),
}


def _finish(
    b: Builder,
    y: Value,
    arguments: Sequence[Value],
    *,
    fused_ops: Sequence[str],
    epsilon: float,
    leakyrelu_alpha: float = 0.2,
    data_format: str = "NHWC",
    **_: Any,
) -> Value:
    axis, pending = -1 if is_channels_last(data_format) else 1, list(arguments)
    for name in fused_ops:
        if name == "BiasAdd":
            y = y + b.along(pending.pop(0), axis, y.rank)
        elif name == "Add":
            y = y + pending.pop(0)
        elif name == "Prelu":
            y = b.prelu(y, pending.pop(0))
        elif name == "FusedBatchNorm":
            scale, offset, mean, variance, *pending = pending
            y = b.batch_norm(y, scale, offset, mean, variance, epsilon, axis)
        elif name == "LeakyRelu":
            y = b.leaky_relu(y, leakyrelu_alpha)
        elif name in _ACTIVATIONS:
            y = _ACTIVATIONS[name](b, y)
        else:
            raise Unsupported(f"a fused {name} is not supported")
    return y


@tf.op("_FusedConv2D", "_FusedConv3D", "_FusedDepthwiseConv2dNative")
def fused_conv(b: Builder, x: Value, weights: Value, *arguments: Value, **attrs: Any) -> Value:
    if attrs.get("filter_format", "HWIO") != "HWIO":
        raise Unsupported(f"the filter layout {attrs['filter_format']} is not supported")
    convolve = depthwise_conv if "Depthwise" in attrs["op_name"] else conv
    return _finish(b, convolve(b, x, weights, **attrs), arguments, **attrs)


@tf.op("_FusedMatMul")
def fused_matmul(b: Builder, x: Value, y: Value, *arguments: Value, **attrs: Any) -> Value:
    product = b.matmul(x, y, attrs["transpose_a"], attrs["transpose_b"])
    return _finish(b, product, arguments, **attrs)


@tf.op("_FusedBatchNormEx")
def fused_batch_norm_ex(b: Builder, *inputs: Value, activation_mode: str, **attrs: Any) -> Any:
    y, *statistics = fused_batch_norm(b, *inputs[:5], **attrs)
    steps = ["Add"] * len(inputs[5:]) + [activation_mode]
    return [_finish(b, y, inputs[5:], fused_ops=steps, **attrs), *statistics]


@tf.op("FusedPadConv2D")
def pad_conv(
    b: Builder, x: Value, pads: Value, weights: Value, *, mode: str, **attrs: Any
) -> Value:
    return conv(b, mirror_pad(b, x, pads, mode=mode), weights, **attrs)


@tf.op("FusedResizeAndPadConv2D")
def resize_pad_conv(
    b: Builder, x: Value, size: Value, *rest: Value, resize_align_corners: bool, **attrs: Any
) -> Value:
    x = b.resize(x, size, "linear", "align_corners" if resize_align_corners else "asymmetric")
    return pad_conv(b, x, *rest, **attrs)
