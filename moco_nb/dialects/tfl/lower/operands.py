"""Quantised operands and fused activations, handled once for every op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.complex import PART, by_parts
from moco_nb.canonical.lowerings.operands import Types
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import Quantization, TensorType, Value
from moco_nb.ir.dtypes import SUB_BYTE
from moco_nb.ir.lowering import Lowering, Rule, forwards

NARROW = SUB_BYTE | {"int8", "uint8", "int16", "uint16"}
"""The kernels ignore a scale on any other type, except in a bias."""
CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
KEEP_RANGE = {"CONCATENATION", "MAXIMUM", "MINIMUM"}
"""The ops whose integers stay within their inputs' range. `selects` and `moves` add theirs."""


def activate(b: Builder, x: Value, activation: str) -> Value:
    """Applies an operator's fused activation function."""
    if activation in CLIPS:
        return b.clip(x, *CLIPS[activation])
    if activation not in ("NONE", "RELU", "TANH"):
        raise Unsupported(f"its fused activation is {activation}")
    return x if activation == "NONE" else {"RELU": b.relu, "TANH": b.tanh}[activation](x)


def is_quantized(type_: TensorType) -> bool:
    """Whether the kernels read a tensor of this type as real numbers."""
    return type_.quantization is not None and type_.dtype in NARROW


def stored_as(b: Builder, x: Value, type_: TensorType) -> Value:
    """A real result in the type that the file declares for it."""
    if type_.dtype in NARROW and type_.quantization and x.dtype == "float32":
        return b.quantize(x, type_.dtype, type_.quantization)
    return x


def bias_quantization(x: Quantization, weights: Quantization) -> Quantization:
    """The accumulator's quantisation, which the kernels give a bias whatever its own says."""
    if weights.block_size:
        raise Unsupported("it has blockwise weights and quantised data, which no kernel takes")
    return Quantization(weights.scales * x.scale, 0, None if weights.axis is None else 0)


def real_operands(b: Builder, *operands: Value | None) -> list[Any]:
    """The operands as real numbers. Those after the first may be its weights."""
    is_float = operands[0] and operands[0].type.dtype == "float32"
    scaled = {x.type.dtype for x in operands if x and is_quantized(x.type)}

    def real(x: Value) -> Value:
        if x.type.dtype in scaled and x.type.quantization is None:
            return b.fill(b.shape(x), 0.0)  # Converters give zeros a scale of zero.
        if is_float and x.type.dtype == "uint8" and (q := x.type.quantization) and x.const:
            # Early dynamic-range files hold signed weights under an unsigned type.
            return b.dequantize(b.bitcast(x, "int8"), q.replace(zero_points=0))
        is_narrow = is_quantized(x.type) or (is_float and x.type.dtype == "float16")
        return b.dequantize(x) if is_narrow else x

    return [x and real(x) for x in operands]


def weighted_operands(b: Builder, x: Value, weights: Value, bias: Value | None) -> list[Any]:
    """A layer's data, weights and bias as real numbers."""
    if bias and x.type.quantization and weights.type.quantization and bias.dtype != "float32":
        bias = b.dequantize(bias, bias_quantization(x.type.quantization, weights.type.quantization))
    return real_operands(b, x, weights, bias)


def on_reals(function: Rule, operands: Rule = real_operands) -> Rule:
    """Extends a lowering for floats to quantised operands and fused activations."""
    inner = Lowering(function)

    @forwards(function)
    @wraps(function)
    def lower(
        b: Builder,
        *inputs: Value | None,
        output_types: Types,
        fused_activation_function: str = "NONE",
        **attrs: Any,
    ) -> Value:
        y = function(b, *operands(b, *inputs), **inner.arguments(attrs, output_types=output_types))
        return stored_as(b, activate(b, y, fused_activation_function), output_types[0])

    return lower


def computes(*names: str) -> Callable[[Rule], Rule]:
    """Registers a lowering that takes and gives real numbers."""
    return lambda function: tfl.op(*names)(on_reals(function))


def selects(*names: str) -> Callable[[Rule], Rule]:
    """Like `computes`, for kernels that work on the stored integers and never rescale them."""
    KEEP_RANGE.update(names)

    def register(function: Rule) -> Rule:
        real = on_reals(function)

        @forwards(real)
        @wraps(function)
        def lower(b: Builder, *inputs: Value, **attrs: Any) -> Any:
            type_ = attrs["output_types"][0]
            return real(b, *[relabelled(b, x, type_) for x in inputs], **attrs)

        return tfl.op(*names)(lower)

    return register


def moves(*names: str) -> Callable[[Rule], Rule]:
    """Registers a lowering that only moves elements, so quantised ones stay integers."""
    KEEP_RANGE.update(names)

    def register(function: Rule) -> Rule:
        inner = Lowering(function)

        @forwards(function)
        @wraps(function)
        def lower(
            b: Builder, *inputs: Value | None, output_types: Types, **attrs: Any
        ) -> list[Value]:
            # Circle's GATHER gives the reals of a blockwise table, as blocks cannot be moved.
            inputs = tuple([b.dequantize(x) if x and x.type.is_blockwise else x for x in inputs])
            arguments = inner.arguments(attrs, output_types=output_types)

            def moved(*operands: Value | None) -> Sequence[Value]:
                results = function(b, *operands, **arguments)
                return [results] if isinstance(results, Value) else results

            is_complex = output_types[0].dtype in PART
            results = by_parts(b, moved, inputs) if is_complex else moved(*inputs)
            return [relabelled(b, y, type_) for y, type_ in zip(results, output_types)]

        tfl.op(*names)(lower)
        return function

    return register


def relabelled(b: Builder, x: Value, type_: TensorType) -> Value:
    """The same integers, with the scale that `type_` gives them."""
    own = x.type.quantization
    if x.type.dtype != type_.dtype or not own or type_.quantization in (None, own):
        return x
    x = b.identity(x)
    x.type = TensorType.of(x.dtype, x.type.shape, type_.quantization)
    return x
