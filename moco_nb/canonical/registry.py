"""Defines Canonical ops, and holds the small checks that their rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeAlias, get_args, get_origin

from moco_nb.errors import InvalidModel
from moco_nb.ir import Array, Op, Quantization, Rule, Shape, Value, dims
from moco_nb.ir.declaration import Declaration, Kind, Trait
from moco_nb.ir.op import OPS, Family

CANONICAL = OPS["canonical"]

Ints: TypeAlias = tuple[int, ...]
Integers: TypeAlias = Array
Floats: TypeAlias = Array
Flags: TypeAlias = Array
Mask: TypeAlias = Value
_OPERAND_TEXTS = {
    "Array | None": "?",
    "Value | None": "?",
    "Integers": ": integer",
    "Floats": ": float",
    "Flags": ": bool",
    "Mask | None": "?: any",
}
"""What each annotation of an operand declares, in the notation of `Declaration`."""
_HAS_VARIADIC = 0x04  # This is inspect.CO_VARARGS, but `inspect` is slow to import.


def define(
    signature: str, description: str, family: Family = "other", dtypes: Kind = "any", **rules: Any
) -> Op:
    """Registers a new Canonical op. It suits a row in a table of similar ops; see also `declare`.

    `Declaration` explains `signature` and `dtypes`, and `rules` are the fields of `Op`. By default
    the result has the shape of the first operand, and the dtype of the data or the one that the
    attribute `dtype` names. A composite is evaluated by decomposing it.
    """
    declared = Declaration(signature, dtypes)
    op = Op("canonical", declared.name, family, **{"shape": same_shape} | rules)
    op.declaration, op.description, op.module = declared, description, __name__
    op.evaluate = op.evaluate or partial(_evaluate_by_parts, op)
    if "dtype" in declared.attributes:
        op.dtype = lambda *_, dtype, **__: dtype
    elif not declared.operands[0].is_data or sum(p.is_data for p in declared.operands) > 1:
        op.dtype = op.dtype or declared.data_dtype
    if "channels_last" in declared.attributes:
        op.traits = {*op.traits, Trait.SPATIAL}
    facts = f"dtypes: {dtypes}\ntraits: {op.trait_names or 'none'}"
    op.__doc__ = f"{signature}\n\n{description}\n\n{facts}"
    CANONICAL[op.name] = op
    return op


def declare(definer: Callable[..., Op] = define, **rules: Any) -> Callable[[Rule], Op]:
    """Turns the function that computes an op into that op, by calling `define` or a variant of it.

    The function evaluates the op on arrays, or decomposes it if it first takes a builder `b`. Its
    positional parameters are the operands, and its keywords the attributes, whose choices a Literal
    may list. Its docstring is the description.
    """

    def register(function: Rule) -> Op:
        code, hints, parts = function.__code__, function.__annotations__, []
        for name in filter(lambda name: name not in ("b", "return"), hints):
            hint = function.__globals__.get(hints[name])
            choices = ": " + "|".join(get_args(hint)) if get_origin(hint) is Literal else ""
            parts.append(name + _OPERAND_TEXTS.get(hints[name], choices))
        if (count := code.co_argcount - ("b" in hints)) < len(parts):
            parts[count] = ("*" if code.co_flags & _HAS_VARIADIC else "*, ") + parts[count]
        description = " ".join((function.__doc__ or "").split())
        computes = {"decompose" if "b" in hints else "evaluate": function}
        return definer(f"{function.__name__}({', '.join(parts)})", description, **rules, **computes)

    return register


def ops_with(trait: Trait) -> frozenset[Op]:
    """The Canonical ops that have this trait."""
    return frozenset([op for op in CANONICAL.values() if trait in op.traits])


def _evaluate_by_parts(op: Op, *arrays: Array | None, **attrs: Any) -> Any:
    from moco_nb.canonical import Builder, interpreter

    assert op.decompose, f"{op} has neither an evaluation nor a decomposition"
    b = Builder()
    results = b.build(op.decompose, *[None if a is None else b.const(a) for a in arrays], **attrs)
    results = [results] if isinstance(results, Value) else results
    return interpreter.run(b.graph({str(i): value for i, value in enumerate(results)}), [])


def require(condition: object, complaint: str, *parts: object) -> None:
    """Raises InvalidModel unless the condition holds. `parts` fill the complaint's braces."""
    if not condition:
        raise InvalidModel(complaint.format(*parts) if parts else complaint)


def require_shape(value: Value | None, shape: Shape, name: str) -> None:
    """Raises InvalidModel if an operand is present and cannot have this shape."""
    if value and value.type.shape not in (None, shape):
        fits = all(a == b or not dims.is_static((a, b)) for a, b in zip(value.shape, shape))
        complaint = "its {} is {}, but must have the shape {}"
        require(fits and value.rank == len(shape), complaint, name, value.type, list(shape))


def require_broadcast(value: Value | None, shape: Shape) -> None:
    """Raises InvalidModel if an operand is present and cannot be broadcast to this shape."""
    if value and value.type.shape is not None:
        pairs = zip(value.shape[::-1], shape[::-1])
        fits = all(a in (1, b) or not dims.is_static((a, b)) for a, b in pairs)
        complaint = "{} does not broadcast to {}"
        require(fits and value.rank <= len(shape), complaint, value.type, list(shape))


def shape_at_rank(x: Value, rank: int) -> Shape:
    """The shape of an operand that must have this rank."""
    require(x.rank == rank, "it needs an operand of rank {}, not {}", rank, x.type)
    return x.shape


def normal_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    require(-rank <= axis < rank, "axis {} does not exist at rank {}", axis, rank)
    return int(axis) % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    """The axes counted from the front, in order and once each."""
    return tuple(sorted({normal_axis(axis, rank) for axis in axes}))


def same_shape(x: Value, *_: Any, **__: Any) -> Shape:
    """The shape rule of an op whose result is shaped like its first operand."""
    return x.shape


def same_quantization(x: Value, *_: Any, **__: Any) -> Quantization | None:
    """For ops that only move elements. Per-channel scales would not follow, so they are lost."""
    quantization = x.type.quantization
    return quantization if quantization and quantization.axis is None else None


def common_dtype(*values: Value | None, **_: Any) -> str | None:
    """The dtype that the values must share, or None if none of theirs is known."""
    dtype = None
    for value in values:
        if value and (other := value.type.dtype) and other != dtype:
            require(dtype is None, "its operands are {} and {}, but must be alike", dtype, other)
            dtype = other
    return dtype
