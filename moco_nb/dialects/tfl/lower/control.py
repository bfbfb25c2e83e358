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


@tfl.op("IF")
def if_(b: Builder, test: Value, *arguments: Value, regions: Regions) -> Values:
    require(len(regions) == 2, "it needs two branches")
    then, otherwise = (partial(Builder.inline, graph=g, arguments=arguments) for g in regions)
    return b.cond(test, then, otherwise)


@tfl.op("WHILE")
def while_(b: Builder, *state: Value, regions: Regions) -> Values:
    require(len(regions) == 2, "it needs a condition and a body")
    pairs = enumerate(zip(regions[1].inputs, regions[1].outputs, strict=True))
    changing = [i for i, (before, after) in pairs if before is not after] or range(len(state))
    return replaced(state, changing, while_regions(b, regions, state, changing, Builder.scalar))


@tfl.op("STABLEHLO_COMPOSITE", "CALL")
def call(b: Builder, *arguments: Value, regions: Regions) -> Values:
    return b.inline(regions[0], arguments)


@tfl.op("CUSTOM")
def custom(b: Builder, *inputs: Value | None, custom_code: str = "", **attrs: Any) -> Any:
    """A custom op is opaque, unless a lowering is registered under its own name."""
    if custom_code in schema("tflite").enums["BuiltinOperator"] or not tfl[custom_code].lowering:
        raise Unsupported(f"there is no lowering for the custom op {custom_code!r}")
    context = {key: attrs.pop(key) for key in ("op_name", "regions", "output_types")}
    return tfl[custom_code].lower(b, inputs, attrs, **context)


@tfl.op("READ_VARIABLE")
def read_variable(b: Builder, *handle: Value) -> Value:
    """The importer has made state of every variable that it can follow."""
    if handle:
        raise Unsupported("the model chooses its variables at run time, or gives one to another op")
    raise Unsupported("the state of a fused op inside a branch or a loop is not supported")
