"""The types, and where possible the values, of one Canonical node's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from moco_nb import limits
from moco_nb.errors import InvalidModel, UnknownType
from moco_nb.ir.constant import Array, Constant, Lineage
from moco_nb.ir.dims import Sym
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.graph import Origin, Value
from moco_nb.ir.op import Op
from moco_nb.ir.types import TensorType

Inputs = Sequence[Value | None]
Attrs = Mapping[str, Any]

_EAGER_BYTES = 2**14
_LONGEST_RECIPE = 24
MOST_SYMBOLIC_ELEMENTS = 64
_SHAPE_DTYPES = ("int32", "int64", "bool")


def output_types(op: Op, inputs: Inputs, attrs: Attrs) -> list[TensorType]:
    assert op.shape, f"{op} has no shape rule"
    if op.dtype is None:
        dtypes: Any = inputs[0] and inputs[0].type.dtype
    else:
        dtypes = op.dtype if isinstance(op.dtype, str) else op.dtype(*inputs, **attrs)
    try:
        shapes = op.shape(*inputs, **attrs)
    except UnknownType:
        shapes = [None] * len(dtypes) if isinstance(dtypes, list) else None
    if isinstance(dtypes, list):
        return list(map(TensorType.of, dtypes, shapes))
    return [TensorType.of(dtypes, shapes, op.quantization and op.quantization(*inputs, **attrs))]


def infer_outputs(op: Op, inputs: Inputs, attrs: Attrs, origin: Origin) -> tuple[Value, ...]:
    types = output_types(op, inputs, attrs)
    outputs = tuple([Value(type_, "", None, "inferred") for type_ in types])
    if not op.folds:
        return outputs
    for value in inputs:
        if value is not None and value.const is None:
            if op.symbolic:
                _track_elements(op, inputs, attrs, outputs, origin)
            return outputs
    _fold(op, inputs, attrs, outputs, origin)
    return outputs


def evaluate(
    op: Op, arrays: Sequence[Array | None], attrs: Attrs, dtypes: Sequence[str]
) -> list[Array]:
    assert op.evaluate, f"{op} has no evaluation"
    with np.errstate(all="ignore"):
        results = op.evaluate(*arrays, **attrs)
        results = results if isinstance(results, list) else [results]
        return [np.asarray(r, numpy_dtype(dtype)) for r, dtype in zip(results, dtypes)]


def _fold(op: Op, inputs: Inputs, attrs: Attrs, outputs: Sequence[Value], origin: Origin) -> None:
    consts = [value.const if value else None for value in inputs]
    present = [const for const in consts if const]
    origin = (*[value.origin for value in inputs if value], origin)
    dtypes = [value.dtype for value in outputs]  # holding `outputs` would make a reference cycle
    sizes = [value.type.size for value in outputs]
    nbytes = sum([(size or 0) * numpy_dtype(d).itemsize for size, d in zip(sizes, dtypes)])
    lineage = Lineage.joining([const.traced() for const in present])
    if _outgrows(present, lineage, sum(filter(None, sizes)), nbytes):
        return

    def compute() -> list[Array]:
        try:
            return evaluate(op, [c.numpy() if c else None for c in consts], attrs, dtypes)
        except (ValueError, IndexError) as error:
            raise InvalidModel(f"{op} cannot be computed on its constants ({error})") from error

    steps = sum([const.steps for const in present])
    is_cheap = nbytes <= _EAGER_BYTES or (op.is_view and not steps)
    if is_cheap or None in sizes or len(outputs) > 1 or steps > _LONGEST_RECIPE:
        folded = list(map(Constant.of, compute()))
    else:
        folded = [Constant(dtypes[0], outputs[0].static_shape, lambda: compute()[0], steps + 1)]
    if None in sizes:  # Only now is it known how large the results are.
        size, nbytes = sum(const.size for const in folded), sum(const.nbytes for const in folded)
        if _outgrows(present, lineage, size, nbytes):
            return
    for value, const in zip(outputs, folded):
        const.lineage = lineage
        _make_constant(value, const, origin)


def _outgrows(operands: Sequence[Constant], lineage: Lineage, size: int, nbytes: int) -> bool:
    """Whether a result is too much larger than its operands, or than the data stored behind them.

    The second is counted in elements, so that weights which were widened can still be joined.
    """
    growth = limits.FOLD_GROWTH_BYTES
    if nbytes <= growth or any(nbytes <= const.nbytes for const in operands):
        return False
    if nbytes - sum(const.nbytes for const in set(operands)) > growth:
        return True
    return not lineage.stores(size - size * growth // nbytes)


def _make_constant(value: Value, const: Constant, origin: Origin) -> None:
    value.const, value.origin = const, origin
    value.type = TensorType.of(const.dtype, const.shape, value.type.quantization)


def _is_shape_sized(value: Value) -> bool:
    if value.type.dtype not in _SHAPE_DTYPES:
        return False
    size = value.type.size
    return size is not None and size <= MOST_SYMBOLIC_ELEMENTS


def elements_of(value: Value) -> Array:
    """What is known of each element of a small integer tensor: a Dim, or None."""
    if value.const:
        return value.array.astype(object)
    if value.elements is not None:
        return value.elements
    if not _is_shape_sized(value):
        raise UnknownType(f"the length of {value.name or 'a shape operand'!r} is not known")
    return np.full(value.static_shape, None, object)


def set_elements(value: Value, elements: Array, origin: Origin) -> None:
    kinds = set(map(type, elements.flat))
    if not kinds & {Sym, type(None)}:
        array = elements.astype(np.int64).astype(numpy_dtype(value.dtype))
        _make_constant(value, Constant.of(array), origin)
    elif kinds != {type(None)}:
        value.elements = elements if kinds <= {Sym, type(None), int, bool} else _plain(elements)


def _plain(elements: Array) -> Array:
    """With Python's numbers in place of numpy's, which some of numpy's functions slip in."""
    listed = [item.item() if isinstance(item, np.generic) else item for item in elements.flat]
    return np.array(listed, object).reshape(elements.shape)


def _track_elements(
    op: Op, inputs: Inputs, attrs: Attrs, outputs: Sequence[Value], origin: Origin
) -> None:
    assert op.symbolic
    if not all(map(_is_shape_sized, outputs)):
        return
    try:
        results = op.symbolic(*inputs, **attrs)
    except UnknownType:
        return
    if results is not None:
        for value, result in zip(outputs, results if isinstance(results, list) else [results]):
            set_elements(value, np.asarray(result, object), origin)
