"""The StableHLO ops that a TFLite file can hold. Their options have StableHLO's own names."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import Builder, ops, require
from moco_nb.canonical.lowerings import generators
from moco_nb.canonical.lowerings.operands import Types, flat
from moco_nb.dialects.stablehlo import lower, stablehlo  # noqa: F401  (registers the lowerings)
from moco_nb.dialects.stablehlo.lower.operands import result_dtype, result_shape
from moco_nb.dialects.stablehlo.lower.reductions import reduce_windows
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import real_operands, stored_as
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import TensorType, Value
from moco_nb.ir.dtypes import bit_width

PREFIX = "STABLEHLO_"
_OPERATORS = [
    name
    for name in schema("tflite").enums["BuiltinOperator"]
    if name.startswith(PREFIX) and stablehlo[name.removeprefix(PREFIX).lower()].lowering
]
_WINDOW_FUNCTIONS = {
    "ADD": ops.Add, "MUL": ops.Mul, "MINIMUM": ops.Minimum, "MAXIMUM": ops.Maximum, "ALL": ops.And,
    "ANY": ops.Or,
}  # fmt: skip


@tfl.op(*_OPERATORS)
def as_stablehlo(
    b: Builder, *inputs: Value, op_name: str, output_types: Types, **attrs: Any
) -> list[Value]:
    """Quantised operands are computed with as real numbers."""
    context = {
        "regions": attrs.pop("regions"),
        "output_types": [
            TensorType("float32", t.shape) if t.quantization else t for t in output_types
        ],
    }
    require(all(inputs), "it lacks an input")
    options = {key: value for key, value in attrs.items() if key != "version" and value is not None}
    op = stablehlo[op_name.removeprefix(PREFIX).lower()]
    results = op.lower(b, real_operands(b, *inputs) if inputs else [], options, **context)
    results = [results] if isinstance(results, Value) else results
    return [stored_as(b, *pair) for pair in zip(results, output_types)]


@tfl.op("REDUCE_WINDOW")
def reduce_window(
    b: Builder, x: Value, start: Value, sizes: Value, *steps: Value, reduce_function: str = ""
) -> Value:
    require(reduce_function in _WINDOW_FUNCTIONS and len(steps) == 2, "its window is not valid")
    strides, dilations = (tuple(step.ints) for step in steps)
    op, start = _WINDOW_FUNCTIONS[reduce_function], b.scalar(start)
    return reduce_windows(
        b,
        op,
        x,
        start,
        window_dimensions=sizes.ints,
        window_strides=strides,
        window_dilations=dilations,
    )


@tfl.op("STABLEHLO_RNG_BIT_GENERATOR")
def random_bits(
    b: Builder, state: Value, *, algorithm: str = "DEFAULT", output_types: Types
) -> list[Value]:
    """StableHLO leaves the bits to each runtime, and these are LiteRT's. The key comes first."""
    dtype, shape = result_dtype(output_types[1:]), result_shape(output_types[1:])
    if dtype not in ("int32", "uint32", "int64", "uint64"):
        raise Unsupported(f"it draws {dtype}")
    words, count = generators.words_of(b, state), math.prod(shape) * bit_width(dtype) // 32
    require(len(words) in (4, 6), "its state does not have 2 or 3 numbers")
    key, is_philox = words[:2], algorithm != "THREEFRY"
    counter = (words[2:] + key)[: 4 if is_philox else 2]
    blocks = -(-count // len(counter))
    counters = generators.advanced(counter, b.cast(b.range(0, blocks), "int64"))
    mixed = (generators.philox if is_philox else generators.threefry)(b, counters, key)
    bits = b.slice_axis(flat(b, b.stack(mixed, 1)), 0, 0, count)
    after = b.stack(
        (key + generators.advanced(counter, b.const(blocks, "int64")) + words[4:])[: len(words)], 0
    )
    numbers = generators.joined_words(b, bits) if bit_width(dtype) == 64 else bits
    return [generators.joined_words(b, after), b.reshape(b.cast(numbers, dtype), shape)]
