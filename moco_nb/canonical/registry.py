"""Defines Canonical ops, and holds the small checks that their rules share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from moco_nb.errors import InvalidModel
from moco_nb.ir import Array, Op, Quantization, Shape, Value
from moco_nb.ir.emitter import Identity
from moco_nb.ir.op import OPS, Family

CANONICAL = OPS["canonical"]
CANONICAL["Identity"] = Identity


def define(name: str, family: Family, **rules: Any) -> Op:
    """A new Canonical op; `rules` are the keywords of Op."""
    op = CANONICAL[name] = Op("canonical", name, family, **rules)
    op.evaluate = op.evaluate or (lambda *arrays, **attrs: _evaluate_by_parts(op, arrays, attrs))
    return op


def _evaluate_by_parts(op: Op, arrays: Iterable[Array | None], attrs: dict[str, Any]) -> Any:
    from moco_nb.canonical import Builder, interpreter

    assert op.decompose, f"{op} has neither an evaluation nor a decomposition"
    b = Builder()
    results = b.build(op.decompose, *[None if a is None else b.const(a) for a in arrays], **attrs)
    results = [results] if isinstance(results, Value) else results
    return interpreter.run(b.graph({str(i): value for i, value in enumerate(results)}), [])


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise InvalidModel(complaint)


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} does not exist at rank {rank}")
    return int(axis) % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({normal_axis(axis, rank) for axis in axes}))


def same_shape(x: Value, *_: Any, **__: Any) -> Shape:
    return x.shape


def same_quantization(x: Value, *_: Any, **__: Any) -> Quantization | None:
    """For ops that only move elements. Per-axis parameters would not follow, so they are lost."""
    quantization = x.type.quantization
    return quantization if quantization and quantization.axis is None else None


def common_dtype(*values: Value | None, **_: Any) -> str | None:
    dtype = None
    for value in values:
        if value and (other := value.type.dtype) and other != dtype:
            require(dtype is None, f"its operands are {dtype} and {other}, but must be alike")
            dtype = other
    return dtype
