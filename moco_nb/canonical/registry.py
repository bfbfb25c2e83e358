"""Defines Canonical ops, and holds the small checks that their rules share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any, TypeAlias, get_args

from moco_nb.errors import InvalidModel
from moco_nb.ir import Array, Op, Quantization, Rule, Shape, Value, dims
from moco_nb.ir.declaration import Declaration, Kind, Trait
from moco_nb.ir.op import OPS, Family

CANONICAL = OPS["canonical"]

Ints: TypeAlias = tuple[int, ...]
Integers: TypeAlias = Annotated[Array, "integer"]
"""An operand that holds indices or sizes, and so does not share the dtype of the data."""
_WIDER = {"float16": "float32"}
"""Kernels compute a composite in float32, where a sum of squares does not overflow."""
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
    op.declaration, op.description, op.module = declared, " ".join(description.split()), __name__
    op.evaluate = op.evaluate or partial(_evaluate_by_parts, op)
    if "dtype" in declared.attributes:
        op.dtype = lambda *_, dtype, **__: dtype
    elif not declared.operands[0].is_data or sum(p.is_data for p in declared.operands) > 1:
        op.dtype = op.dtype or declared.data_dtype
    if "channels_last" in declared.attributes:
        op.traits = {*op.traits, Trait.SPATIAL}
    facts = f"dtypes: {dtypes}\ntraits: {op.trait_names or 'none'}"
    op.__doc__ = f"{signature}\n\n{op.description}\n\n{facts}"
    CANONICAL[op.name] = op
    return op


def declare(definer: Callable[..., Op] = define, **rules: Any) -> Callable[[Rule], Op]:
    """Turns the function that computes an op into that op, by calling `define` or a variant of it.

    The function evaluates the op on arrays, or decomposes it if it first takes a builder `b`. Its
    positional parameters are the operands, and its keywords the attributes. An alias of `Annotated`
    gives an operand a kind of its own, and one of `Literal` lists an attribute's choices. The
    docstring is the description.
    """

    def register(function: Rule) -> Op:
        code, hints = function.__code__, function.__annotations__
        count, parts = code.co_argcount - ("b" in hints), list[str]()
        for name in [name for name in hints if name not in ("b", "return")]:
            hint = function.__globals__.get(hints[name].removesuffix(" | None"))
            kinds = [kind for kind in get_args(hint) if isinstance(kind, str)]
            mark = "?" if len(parts) < count and hints[name].endswith(" | None") else ""
            parts.append(name + mark + (f": {'|'.join(kinds)}" if kinds else ""))
        if count < len(parts):
            parts[count] = ("*" if code.co_flags & _HAS_VARIADIC else "*, ") + parts[count]
        computes = {"decompose" if "b" in hints else "evaluate": function}
        signature = f"{function.__name__}({', '.join(parts)})"
        return definer(signature, function.__doc__ or "", **rules, **computes)

    return register


def ops_with(trait: Trait) -> frozenset[Op]:
    """The Canonical ops that have this trait."""
    return frozenset([op for op in CANONICAL.values() if trait in op.traits])


def _evaluate_by_parts(op: Op, *arrays: Array | None, **attrs: Any) -> Any:
    from moco_nb.canonical import Builder, interpreter

    assert op.decompose, f"{op} has neither an evaluation nor a decomposition"
    b = Builder()
    inputs = [a if a is None else b.const(a, _WIDER.get(a.dtype.name)) for a in arrays]
    results = b.build(op.decompose, *inputs, **attrs)
    results = [results] if isinstance(results, Value) else results
    return interpreter.run(b.graph({str(i): value for i, value in enumerate(results)}), [])


def require(condition: object, complaint: str, *parts: object) -> None:
    """Raises InvalidModel unless the condition holds. `parts` fill the complaint's braces."""
    if not condition:
        raise InvalidModel(complaint.format(*parts) if parts else complaint)


def require_shape(value: Value | None, shape: Shape, name: str, broadcasts: bool = False) -> None:
    """Raises InvalidModel if an operand is present and cannot have, or broadcast to, this shape."""
    if value and value.type.shape not in (None, shape):
        pairs = [(a, b) for a, b in zip(value.shape[::-1], shape[::-1]) if dims.is_static((a, b))]
        fits = all(a == b or (broadcasts and a == 1) for a, b in pairs)
        fits &= value.rank <= len(shape) if broadcasts else value.rank == len(shape)
        fault = "does not broadcast to" if broadcasts else "must have the shape"
        require(fits, "its {} is {}, but {} {}", name, value.type, fault, list(shape))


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
    dtypes = list(dict.fromkeys(v.type.dtype for v in values if v and v.type.dtype))
    require(len(dtypes) < 2, "its operands are {} and {}, but must be alike", *dtypes)
    return dtypes[0] if dtypes else None
