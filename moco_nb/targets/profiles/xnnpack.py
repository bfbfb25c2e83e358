"""What LiteRT's XNNPACK delegate takes, why it leaves the rest, and what it calls its kernels.

The facts are from `xnnpack_delegate.cc`, and are checked against LiteRT 2.5.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from moco_nb.ir import Node, Value
from moco_nb.ir.empty import EMPTY

HIGHEST_RANK = 6
_FLOATS = "float32", "float16"
_BYTES = "int8", "uint8"
_NO_HALVES = "float32", *_BYTES
_ALL = *_FLOATS, *_BYTES
_ACTIVATIONS = "NONE", "RELU", "RELU6", "RELU_N1_TO_1"
_BLOCK = 32

_Limits = Callable[[Node], Iterator[str]]
"""Yields a reason for each of an op's own limits that a node is past."""


class Rule(NamedTuple):
    """What the delegate asks of one op."""

    kernels: tuple[str, ...]
    """The names of the kernels that may do its main work, as in LiteRT's profiler."""
    dtypes: tuple[str, ...] = _FLOATS
    """Those of its data and its results. An integer must be quantised, with one scale."""
    data: slice = slice(1)
    """Which operands are data."""
    settings: Mapping[int, str] = EMPTY
    """By position, the operands that must be constants in the file."""
    weights: Mapping[int, str] = EMPTY
    """The operands that must be constants, or be unpacked from constants."""
    limits: _Limits = lambda _: iter(())


def _scale(value: Value) -> float:
    quantization = value.type.quantization
    return float(quantization.scales.flat[0]) if quantization else 1.0


def _operand(node: Node, position: int) -> Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _ratio(node: Node, scale: float, lowest: int, highest: int) -> Iterator[str]:
    """The ratio of `scale` to the output's must be between these powers of two."""
    if node.output.type.quantization:
        ratio = scale / _scale(node.output)
        if not 2.0**lowest <= ratio <= 2.0**highest:
            yield f"it rescales by {ratio:.3g}, and XNNPACK only from 2^{lowest} to 2^{highest}"


def _sum(node: Node) -> Iterator[str]:
    for value in node.inputs:
        yield from _ratio(node, _scale(value), -10, 8)


def _product(node: Node) -> Iterator[str]:
    return _ratio(node, math.prod(map(_scale, node.inputs)), -16, 8)


def _leaky_relu(node: Node) -> Iterator[str]:
    if not (alpha := node.attrs.get("alpha", 0)):
        yield "its slope is 0"
    for slope in (1, abs(alpha)):
        yield from _ratio(node, slope * _scale(node.inputs[0]), -8, 7)


def _quantize(node: Node) -> Iterator[str]:
    if (x := node.inputs[0]).type.quantization:
        if x.dtype != node.output.dtype:
            yield f"XNNPACK does not requantise from {x.dtype} to {node.output.dtype}"
        yield from _ratio(node, _scale(x), -8, 7)


def _cast(node: Node) -> Iterator[str]:
    if node.inputs[0].const:
        yield "XNNPACK does not cast constants"


def _same_scales(node: Node) -> Iterator[str]:
    if any(x.type.quantization != node.output.type.quantization for x in node.inputs[:1]):
        yield "its input and its output are quantised differently"


def _concatenation(node: Node) -> Iterator[str]:
    if not 2 <= len(node.inputs) <= 5:
        yield f"it joins {len(node.inputs)} tensors, and XNNPACK only 2 to 5"
    if any(node.attrs.get("axis", 0) >= x.rank for x in node.inputs):
        yield "the file does not give the rank of its inputs"
    is_mixed = any(x.type.quantization != node.output.type.quantization for x in node.inputs)
    if is_mixed and node.output.dtype == "uint8":
        yield "its uint8 inputs and its output are quantised differently"


def _split(node: Node) -> Iterator[str]:
    if not 2 <= len(node.outputs) <= 4:
        yield f"it makes {len(node.outputs)} parts, and XNNPACK only 2 to 4"


def _int32(node: Node, position: int = 1) -> Iterator[str]:
    if (value := _operand(node, position)) and value.dtype != "int32":
        yield f"its operand {position} is {value.dtype}, and XNNPACK reads only int32 there"


def _reshape(node: Node) -> Iterator[str]:
    yield from _int32(node)
    yield from _same_scales(node)
    shape = _operand(node, 1)
    sizes = shape.array.ravel().tolist() if shape else list(node.attrs.get("new_shape", ()))
    if sizes in ([-1], [0]):
        yield f"XNNPACK takes the shape {sizes} for an old way to write a scalar"


def _reduction(node: Node) -> Iterator[str]:
    yield from _int32(node)
    if not node.inputs[1].array.size or not node.inputs[0].rank:
        yield "it reduces no axis, or the file does not give the rank of its input"


def _has_axes(node: Node) -> Iterator[str]:
    if not node.inputs[0].rank:
        yield "its input is a scalar, or the file does not give its rank"


def _pad(node: Node) -> Iterator[str]:
    yield from _int32(node)
    yield from _has_axes(node)
    if (node.inputs[1].array < 0).any():
        yield "a padding is negative"


def _slice(node: Node) -> Iterator[str]:
    if any(size == 0 or size < -1 for size in node.inputs[2].array.flat):
        yield "its result is empty"


def _strided_slice(node: Node) -> Iterator[str]:
    masks = {
        "ellipsis": "has an ellipsis",
        "new_axis": "adds an axis",
        "shrink_axis": "drops an axis",
    }
    for mask, effect in masks.items():
        if node.attrs.get(f"{mask}_mask"):
            yield f"it {effect}, which XNNPACK's slices cannot"
    if set((strides := node.inputs[3].array).flat) - {1}:
        yield f"its strides are {strides.tolist()}, and XNNPACK takes only strides of 1"
    yield from _int32(node)
    if strides.size != node.inputs[0].rank:
        yield "it does not give a range for every axis"


def _softmax(node: Node) -> Iterator[str]:
    if (beta := node.attrs.get("beta", 1)) != 1:
        yield f"its beta is {beta:g}, and XNNPACK takes only 1"


def _pool(node: Node) -> Iterator[str]:
    for stride, size in (("stride_h", "filter_height"), ("stride_w", "filter_width")):
        if node.attrs[stride] > node.attrs[size]:
            yield f"its stride of {node.attrs[stride]} is longer than its window"


def _blocks(node: Node) -> Iterator[str]:
    if node.attrs["block_size"] < 2:
        yield "its block size is 1"


def _space_to_depth(node: Node) -> Iterator[str]:
    yield from _blocks(node)
    if not all(isinstance(size, int) for size in node.inputs[0].shape[1:3]):
        yield "its height or width is open, and the file's stand-in is no multiple of the block"


def _mixed(x: Value, weights: Value, y: Value, hybrid: Container[str]) -> Iterator[str]:
    """`hybrid` has the dtypes of the weights that go with data of another dtype."""
    if x.dtype != y.dtype:
        yield f"it turns {x.dtype} into {y.dtype}, and XNNPACK's kernel keeps the dtype"
    if weights.dtype != x.dtype and weights.dtype not in hybrid:
        yield f"XNNPACK has no kernel for {weights.dtype} weights with {x.dtype} data in this op"


def _convolution(node: Node) -> Iterator[str]:
    x, weights = node.inputs[:2]
    is_hybrid = x.dtype == "float32" and node.op.name == "CONV_2D"
    yield from _mixed(x, weights, node.output, ["int8"] * is_hybrid)
    if not _operand(node, 2):
        yield "it has no bias"
    yield from _images(x, node.output)
    if not isinstance(x.shape[3], int) and weights.shape[3] != 1 and node.op.name == "CONV_2D":
        yield "the number of its input's channels is open"


def _images(*values: Value) -> Iterator[str]:
    if any(value.rank != 4 for value in values):
        yield "the file does not give its input and its output four axes"


def _resize(node: Node) -> Iterator[str]:
    return _images(node.inputs[0], node.output)


def _transposed_convolution(node: Node) -> Iterator[str]:
    _, weights, x = node.inputs[:3]
    yield from _mixed(x, weights, node.output, ["int8"] * (x.dtype == "float32"))
    yield from _images(x, node.output)
    strides = node.attrs["stride_h"], node.attrs["stride_w"]
    if any(stride > weights.static_dim(axis) for axis, stride in enumerate(strides, 1)):
        yield "its stride is longer than its kernel"


def _fully_connected(node: Node) -> Iterator[str]:
    x, weights = node.inputs[:2]
    if node.attrs.get("weights_format", "DEFAULT") != "DEFAULT":
        yield "its weights are shuffled"
    if node.attrs.get("version") == 8:
        yield "its weights are sparse"
    narrow = ("int8", "int4", "int2") if x.dtype != "uint8" else ()
    yield from _mixed(x, weights, node.output, narrow)
    if weights.rank != 2:
        yield "the file does not give its weights two axes"
    if not (quantization := weights.type.quantization):
        return
    if x.dtype == weights.dtype == "int8" and quantization.zero_points.any():
        yield "its int8 weights have a zero point"
    if (quantization.block_size or 0) % _BLOCK:
        yield f"its blocks of {quantization.block_size} weights are no multiple of {_BLOCK}"
    if weights.static_dim(1) % {"int4": 2, "int2": 4}.get(weights.dtype, 1):
        yield f"its rows of {weights.dtype} weights do not fill whole bytes"
    if weights.dtype == "int2" and quantization.scales.size != weights.shape[0]:
        yield "its int2 weights do not have a scale for each row"


def _batch_matmul(node: Node) -> Iterator[str]:
    x, y = node.inputs
    yield from _mixed(x, y, node.output, ["int8"] * (x.dtype == "float32"))
    if x.dtype == "int8" and y.type.quantization and y.type.quantization.zero_points.any():
        yield "its second int8 operand has a zero point"
    if min(x.rank, y.rank) < 2:
        yield "the file does not give both operands two axes or more"


def _read_variable(node: Node) -> Iterator[str]:
    if not node.output.rank:
        yield "the variable is a scalar, or the file does not give its rank"


def _elementwise(kernel: str, dtypes: tuple[str, ...] = _FLOATS, *limits: _Limits) -> Rule:
    return Rule(tuple(kernel.split("|")), dtypes, slice(None), EMPTY, EMPTY, *limits)


def _reducing(*kernels: str) -> Rule:
    return Rule(kernels, _ALL, settings={1: "axes"}, limits=_reduction)


_LAYER = {1: "weights", 2: "bias"}
_DENSE = "Fully Connected", "Dynamic Fully Connected"
_COPIES = "Static Reshape", "Copy"
_SLICES = ("Slice",)

RULES = {
    "ABS": _elementwise("Abs"),
    "ADD": _elementwise("Add", _ALL, _sum),
    "ASSIGN_VARIABLE": Rule(("Copy",), _ALL, slice(1, 2)),
    "AVERAGE_POOL_2D": Rule(("Average Pooling", "Clamp"), _FLOATS, limits=_pool),
    "BATCH_MATMUL": Rule(
        ("Batch Matrix Multiply", *_DENSE), (*_FLOATS, "int8"), limits=_batch_matmul
    ),
    "CAST": _elementwise("Convert", _FLOATS, _cast),
    "CEIL": _elementwise("Ceiling"),
    "CONCATENATION": _elementwise("Copy", _ALL, _concatenation),
    "CONV_2D": Rule(("Convolution", *_DENSE), _ALL, weights=_LAYER, limits=_convolution),
    "COS": _elementwise("Cosine"),
    "DEPTHWISE_CONV_2D": Rule(("Convolution",), _ALL, weights=_LAYER, limits=_convolution),
    "DEPTH_TO_SPACE": Rule(("Depth To Space",), _ALL, limits=_blocks),
    "DEQUANTIZE": _elementwise("Convert", _ALL),
    "DIV": _elementwise("Divide"),
    "ELU": _elementwise("ELU", (*_FLOATS, "int8")),
    "EXP": _elementwise("Exp"),
    "FLOOR": _elementwise("Floor"),
    "FULLY_CONNECTED": Rule(_DENSE, _ALL, weights=_LAYER, limits=_fully_connected),
    "GELU": _elementwise("GELU|ApproxGELU"),
    "HARD_SWISH": _elementwise("HardSwish"),
    "LEAKY_RELU": _elementwise("LeakyReLU", _ALL, _leaky_relu),
    "LOG": _elementwise("Log"),
    "LOGISTIC": _elementwise("Sigmoid", _ALL),
    "MAXIMUM": _elementwise("Maximum|Clamp"),
    "MAX_POOL_2D": Rule(("Max Pooling", "Clamp"), _NO_HALVES, limits=_pool),
    "MEAN": _reducing("Mean", "Mean Squared"),
    "MINIMUM": _elementwise("Minimum|Clamp"),
    "MUL": _elementwise("Multiply|Square", _ALL, _product),
    "NEG": _elementwise("Negate"),
    "PAD": Rule(("Constant Pad",), _ALL, settings={1: "paddings"}, limits=_pad),
    "PRELU": _elementwise("PReLU")._replace(weights={1: "slopes"}),
    "QUANTIZE": _elementwise("Convert", _ALL, _quantize),
    "READ_VARIABLE": Rule(("Copy",), _ALL, slice(0), limits=_read_variable),
    "REDUCE_MAX": _reducing("Reduce Max"),
    "REDUCE_MIN": _reducing("Reduce Min"),
    "RELU": _elementwise("Clamp"),
    "RELU6": _elementwise("Clamp"),
    "RELU_N1_TO_1": _elementwise("Clamp"),
    "RESHAPE": Rule(_COPIES, _ALL, settings={1: "shape"}, limits=_reshape),
    "RESIZE_BILINEAR": Rule(("Resize Bilinear",), _NO_HALVES, settings={1: "size"}, limits=_resize),
    "ROUND": _elementwise("Bankders Rounding|Bankers Rounding"),  # The first is as 2.5 spells it.
    "RSQRT": _elementwise("Reciprocal Square Root"),
    "SIN": _elementwise("Sine"),
    "SLICE": Rule(_SLICES, _ALL, settings={1: "start", 2: "size"}, limits=_slice),
    "SOFTMAX": Rule(("Softmax",), _FLOATS, limits=_softmax),
    "SPACE_TO_DEPTH": Rule(("Space To Depth",), _NO_HALVES, limits=_space_to_depth),
    "SPLIT": Rule(("Copy",), _ALL, slice(1, 2), {0: "axis"}, limits=_split),
    "SQRT": _elementwise("Square Root"),
    "SQUARE": _elementwise("Square"),
    "SQUARED_DIFFERENCE": _elementwise("Squared Difference"),
    "STRIDED_SLICE": Rule(
        _SLICES, _ALL, settings={1: "start", 2: "end", 3: "strides"}, limits=_strided_slice
    ),
    "SUB": _elementwise("Subtract", _ALL, _sum),
    "SUM": _reducing("Sum"),
    "TANH": _elementwise("TanH", _ALL),
    "TRANSPOSE": Rule(("Transpose", *_COPIES), _ALL, settings={1: "order"}, limits=_has_axes),
    "TRANSPOSE_CONV": Rule(
        ("Deconvolution",),
        _NO_HALVES,
        slice(2, 3),
        {0: "output shape"},
        {1: "weights", 3: "bias"},
        _transposed_convolution,
    ),
}
"""By the operator's name. The delegate takes no other, except as `FOLLOWERS` says."""

FOLLOWERS = {
    "DEQUANTIZE": "it unpacks a constant for an op that XNNPACK does not take",
    "DENSIFY": "it unpacks a constant for an op that XNNPACK does not take",
    "VAR_HANDLE": "XNNPACK takes no read or write of its variable",
}
"""The operators that the delegate takes only with those that use them, and why it leaves one."""

PREPARING_KERNELS = "Convert", "Pack LH", "Static Reshape", "Transpose"
"""The kernels that the delegate adds before a layer, to quantise, pack or arrange its data."""
ACTIVATING_KERNEL = "Clamp"
"""The kernel that it adds after an operator whose own kernel cannot apply a fused activation."""


def unpacks_constant(node: Node, unpacked: Container[Value]) -> bool:
    """Whether the delegate would run the node once, as it loads the file.

    `unpacked` has the results of the earlier nodes for which this is true.
    """
    if node.op.name not in ("DEQUANTIZE", "DENSIFY") or not (x := _operand(node, 0)):
        return False
    is_readable = node.op.name == "DENSIFY" or x.dtype in ("float16", "int8")
    return is_readable and bool(x.const or x in unpacked)


def refusal(node: Node, unpacked: Container[Value] = ()) -> str | None:
    """Why the delegate leaves an operator to LiteRT's own kernel, whatever is around it."""
    if rule := RULES.get(node.op.name):
        return next(_reasons(node, rule, unpacked), None)
    return f"XNNPACK has no {node.attrs.get('custom_code') or node.op.name}"


def _reasons(node: Node, rule: Rule, unpacked: Container[Value]) -> Iterator[str]:
    """Only the first is ever taken, so each check may assume that those before it have passed."""
    for value in filter(None, (*node.inputs[rule.data], *node.outputs)):
        quantization = value.type.quantization
        if value.dtype not in rule.dtypes:
            yield f"XNNPACK takes it in {', '.join(rule.dtypes)}, not {value.dtype}"
        if value.dtype in _BYTES and not (quantization and quantization.scales.size == 1):
            yield f"XNNPACK takes {value.dtype} only if it is quantised, with one scale"
        if value.rank > HIGHEST_RANK:
            yield f"a tensor has {value.rank} axes, and XNNPACK takes at most {HIGHEST_RANK}"
    for position, name in {**rule.settings, **rule.weights}.items():
        operand = _operand(node, position)
        if operand and not operand.const and (position in rule.settings or operand not in unpacked):
            yield f"XNNPACK needs its {name} to be constant"
    if (activation := node.attrs.get("fused_activation_function", "NONE")) not in _ACTIVATIONS:
        yield f"XNNPACK cannot fuse {activation}"
    yield from rule.limits(node)
    if any(0 in value.shape for value in filter(None, (*node.inputs[rule.data], *node.outputs))):
        yield "a tensor is empty"
