"""Computes an op exactly in another dtype, where the runtime has no kernel for its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import chain, repeat
from operator import indexOf

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Node, Op, Value
from moco_nb.rewrite import Match

_SMALL_INTEGERS = "bool", "int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16"
_WIDER = {
    **dict.fromkeys(_SMALL_INTEGERS, ("int32", "int64")),
    **dict.fromkeys(["int32", "uint32"], ("int64",)),
    **dict.fromkeys(["float16", "bfloat16", "float8"], ("float32",)),
}
"""The dtypes that hold every value of another, and in which its arithmetic wraps alike."""
_NEVER_WRAP = ops_with(Trait.MOVES) | ops_with(Trait.MERGES) | {ops.MaxPool, ops.Resize}
"""Their results stay within their operands' range, so float32 will do for small integers."""
_SIGN_DEPENDENT = ops_with(Trait.WHOLE_DIVISION) | {ops.ReduceMean}


def data_dtype(node: Node) -> str:
    """The dtype that a kernel is chosen by, as opposed to those of sizes, indices and masks."""
    dtype: str = node.inputs[_first_data_position(node.op)].dtype
    return dtype


def data_operands(node: Node) -> list[Value]:
    """The operands that have that dtype by their op's declaration."""
    return [value for value, is_data in zip(node.inputs, _data_flags(node.op)) if value and is_data]


def _data_flags(op: Op) -> Iterator[bool]:
    """Whether each operand is data. The last one that is declared may repeat."""
    assert op.declaration
    flags = [operand.is_data for operand in op.declaration.operands]
    return chain(flags, repeat(flags[-1]))


@cache
def _first_data_position(op: Op) -> int:
    return indexOf(_data_flags(op), True)


def widen(m: Match, dtypes: Collection[str]) -> list[Value] | None:
    """The node computed in one of these dtypes, if one gives the same results."""
    dtype = data_dtype(m.node)
    if dtype == "uint64" and "int64" in dtypes and m.node.op not in _SIGN_DEPENDENT:
        return _as_signed(m)
    choices = _WIDER.get(dtype.partition("_")[0], ())
    if dtype in _SMALL_INTEGERS and m.node.op in _NEVER_WRAP:
        choices += ("float32",)
    wider = next((choice for choice in choices if choice in dtypes), None)
    return computed_in(m, wider) if wider else None


def computed_in(m: Match, dtype: str) -> list[Value]:
    """The same op on data that is cast to `dtype`, with its results cast back."""
    results = _on_converted(m, lambda value: m.b.cast(value, dtype))
    return [m.b.cast(new, old.dtype) for new, old in zip(results, m.node.outputs)]


def _as_signed(m: Match) -> list[Value]:
    """uint64 wraps as int64 does, and is ordered like it once its top bit is flipped."""

    def flip(value: Value) -> Value:
        return value + -(2**63) if Trait.ORDERING in m.node.op.traits else value

    results = _on_converted(m, lambda value: flip(m.b.bitcast(value, "int64")))
    return [
        m.b.bitcast(flip(new), "uint64") if old.dtype == "uint64" else new
        for new, old in zip(results, m.node.outputs)
    ]


def _on_converted(m: Match, convert: Callable[[Value], Value]) -> Sequence[Value]:
    flags = _data_flags(m.node.op)
    inputs = [convert(x) if x and is_data else x for x, is_data in zip(m.inputs, flags)]
    return m.b.emit(m.node.op, inputs, m.attrs)
