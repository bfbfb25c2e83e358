"""Defines Canonical ops, and holds the small checks that their rules share."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from moco_nb.errors import InvalidModel
from moco_nb.ir import Array, Op, Quantization, Shape, Value, dims
from moco_nb.ir.declaration import Declaration, Kind, Trait
from moco_nb.ir.op import OPS, Family

CANONICAL = OPS["canonical"]


def define(
    signature: str, description: str, family: Family = "other", dtypes: Kind = "any", **rules: Any
) -> Op:
    """Registers a new Canonical op.

    `Declaration` explains `signature` and `dtypes`, and `rules` are the keywords of `Op`. By
    default the result has the dtype of the data, and a composite is evaluated by decomposing it.
    """
    declared = Declaration(signature, dtypes)
    if not declared.operands[0].is_data or sum(p.is_data for p in declared.operands) > 1:
        rules.setdefault("dtype", declared.data_dtype)
    rules |= {"declaration": declared, "description": description}
    op = Op("canonical", declared.name, family, **rules)
    op.evaluate = op.evaluate or partial(_evaluate_by_parts, op)
    CANONICAL[op.name], op.module = op, __name__
    return op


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
    return x.shape


def dtype_attribute(x: Value, *, dtype: str, **_: Any) -> str:
    return dtype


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
