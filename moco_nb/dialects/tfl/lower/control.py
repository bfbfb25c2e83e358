"""Branches, loops, composite ops and variables."""

from __future__ import annotations

from functools import partial
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.control import Regions, replaced, while_regions
from moco_nb.canonical.lowerings.operands import Values
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Value

COMPILED = {
    "ethos-u": "Vela, for an Ethos-U NPU",
    "edgetpu-custom-op": "the Edge TPU compiler",
    "DISPATCH_OP": "LiteRT's compiler for an NPU",
    "NeutronGraph": "NXP's compiler, for a Neutron NPU",
}
"""The custom operators that hold a whole compiled network, each with what wrote it."""
UNCOMPILED = "Convert the file from which it was compiled."


def _with_lists(b: Builder, op_name: str, inputs: Values, regions: Regions) -> Any:
    """TensorFlow's control flow finds the shape of the items in its lists, which Flex ops fill."""
    from moco_nb.dialects.tf import lower, tf  # noqa: F401  (Most models have no lists.)

    return tf[op_name].lower(b, inputs, {}, regions=regions)


@tfl.op("IF")
def if_(
    b: Builder, test: Value, *arguments: Value, regions: Regions, has_lists: bool = False
) -> Any:
    require(len(regions) == 2, "it needs two branches")
    if has_lists:
        return _with_lists(b, "If", [b.scalar(test), *arguments], regions)
    then, otherwise = (partial(Builder.inline, graph=g, arguments=arguments) for g in regions)
    return b.cond(test, then, otherwise)


@tfl.op("WHILE")
def while_(b: Builder, *state: Value, regions: Regions, has_lists: bool = False) -> Any:
    require(len(regions) == 2, "it needs a condition and a body")
    if has_lists:
        return _with_lists(b, "While", state, regions)
    pairs = enumerate(zip(regions[1].inputs, regions[1].outputs, strict=True))
    changing = [i for i, (before, after) in pairs if before is not after] or range(len(state))
    return replaced(state, changing, while_regions(b, regions, state, changing, Builder.scalar))


@tfl.op("STABLEHLO_COMPOSITE", "CALL")
def call(b: Builder, *arguments: Value, regions: Regions) -> Values:
    return b.inline(regions[0], arguments)


@tfl.op("CUSTOM")
def custom(b: Builder, *inputs: Value | None, custom_code: str = "", **attrs: Any) -> Any:
    """A custom op is opaque, unless a lowering is registered under its own name."""
    if compiler := COMPILED.get(custom_code):
        raise Unsupported(f"it is machine code from {compiler}", UNCOMPILED)
    op = tfl[custom_code]
    op = tfl["Flex"] if custom_code.startswith("Flex") and not op.lowering else op
    if custom_code in schema("tflite").enums["BuiltinOperator"] or not op.lowering:
        raise Unsupported(f"there is no lowering for the custom op {custom_code!r}")
    context = {key: attrs.pop(key) for key in ("op_name", "regions", "output_types")}
    return op.lower(b, inputs, attrs, **context | {"op_name": custom_code})


@tfl.op("READ_VARIABLE")
def read_variable(b: Builder, *handle: Value) -> Value:
    """The importer has made state of every variable that it can follow."""
    if handle:
        raise Unsupported("the model chooses its variables at run time, or gives one to another op")
    raise Unsupported("the state of a fused op inside a branch or a loop is not supported")
