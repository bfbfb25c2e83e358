"""Type inference and constant folding for one Canonical node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from moco_nb import limits
from moco_nb.errors import InvalidModel, UnknownType
from moco_nb.ir.constant import Array, Constant, Lineage
from moco_nb.ir.dims import Sym
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.graph import Origin, Value
from moco_nb.ir.lowering import Rule
from moco_nb.ir.op import Attrs, Op
from moco_nb.ir.types import TensorType

Inputs = Sequence[Value | None]

EAGER_BYTES = 2**14
"""A folded constant of up to this size is computed at once. A larger one is lazy."""
_MOST_LAZY_STEPS = 24
MOST_SYMBOLIC_ELEMENTS = 64
_SHAPE_DTYPES = ("int32", "int64", "bool")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


def output_types(op: Op, inputs: Inputs, attrs: Attrs) -> list[TensorType]:
    """The types that the op's rules give. A shape that depends on an unknown one is unknown."""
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
    """New output values, which are constants if all inputs are and folding is worth the room."""
    if op.name == "Identity" and (x := inputs[0]) and x.const:
        # Nearly every weight of a TensorFlow graph is read through one.
        same = Value(TensorType.of(x.dtype, x.shape, x.type.quantization), "", x.const, "inferred")
        same.origin = x.origin, origin
        return (same,)
    types = output_types(op, inputs, attrs)
    outputs = tuple([Value(type_, "", None, "inferred") for type_ in types])
    if not op.folds:
        return outputs
    for value in inputs:
        if value and not value.const:
            break
    else:
        _fold(op, inputs, attrs, outputs, origin)
        return outputs
    if op.symbolic and all(map(_is_shape_sized, outputs)):
        # Following shape arithmetic element by element resolves it even for dynamic shapes.
        for value, elements in zip(outputs, _symbolic_results(op.symbolic, inputs, attrs)):
            set_elements(value, np.asarray(elements, object), origin)
    return outputs


@np.errstate(all="ignore")
def evaluate(
    op: Op, arrays: Sequence[Array | None], attrs: Attrs, dtypes: Sequence[str]
) -> list[Array]:
    """The op's results on arrays, in these dtypes."""
    assert op.evaluate, f"{op} has no evaluation"
    results = op.evaluate(*arrays, **attrs)
    results = results if isinstance(results, list) else [results]
    return [np.asarray(r, numpy_dtype(dtype)) for r, dtype in zip(results, dtypes)]


def _fold(op: Op, inputs: Inputs, attrs: Attrs, outputs: Sequence[Value], origin: Origin) -> None:
    consts = [value.const if value else None for value in inputs]
    present = list(filter(None, consts))
    origin = (*[value.origin for value in inputs if value], origin)
    dtypes: list[str] = []
    sizes: list[int | None] = []
    nbytes = 0
    for value in outputs:
        dtypes.append(value.dtype)
        sizes.append(value.type.size)
        nbytes += (sizes[-1] or 0) * numpy_dtype(dtypes[-1]).itemsize
    parents = tuple(dict.fromkeys([const.traced() for const in present]))
    if len(parents) == 1:
        lineage = parents[0]
    else:
        lineage = Lineage(max([parent.at_least for parent in parents], default=0), parents)
    if nbytes > EAGER_BYTES and _outgrows(present, lineage, sum(filter(None, sizes)), nbytes):
        return
    steps = sum([const.steps for const in present])
    is_cheap = nbytes <= EAGER_BYTES or (op.is_view and not steps)
    if is_cheap or None in sizes or len(outputs) > 1 or steps > _MOST_LAZY_STEPS:
        arrays = [const and const.numpy() for const in consts]
        folded = list(map(Constant.of, _computed(op, arrays, attrs, dtypes)))
    elif op.name == "Transpose":
        folded = [present[0].transposed(attrs["perm"])]
    elif op.name in _RESHAPES:
        folded = [present[0].reshaped(outputs[0].static_shape)]
    else:
        call = op, tuple(attrs.items()), dtypes[0], *consts
        folded = [Constant.lazy(dtypes[0], outputs[0].static_shape, folded_op, *call)]
    if None in sizes:  # Only now is it known how large the results are.
        size, nbytes = sum(const.size for const in folded), sum(const.nbytes for const in folded)
        if _outgrows(present, lineage, size, nbytes):
            return
    for value, const in zip(outputs, folded):
        const.lineage = const.lineage or lineage
        _make_constant(value, const, origin)


def folded_op(op: Op, attrs: Iterable[tuple[str, Any]], dtype: str, *arrays: Array | None) -> Array:
    """The function of the lazy constants that folding makes."""
    return _computed(op, arrays, dict(attrs), [dtype])[0]


def _computed(op: Op, arrays: Sequence[Any], attrs: Attrs, dtypes: Sequence[str]) -> list[Array]:
    try:
        return evaluate(op, arrays, attrs, dtypes)
    except (ValueError, IndexError) as error:
        raise InvalidModel(f"{op} cannot be computed on its constants ({error})") from None


def _outgrows(operands: Sequence[Constant], lineage: Lineage, size: int, nbytes: int) -> bool:
    """Whether a result is too much larger than its operands, or than the data stored behind them.

    The second is counted in elements, so that weights which were widened can still be joined.
    """
    growth = limits.FOLD_GROWTH_BYTES if lineage.may_grow else 0
    if nbytes <= max(growth, EAGER_BYTES) or any(nbytes <= const.nbytes for const in operands):
        return False
    if nbytes - sum(const.nbytes for const in set(operands)) > growth:
        return True
    return not lineage.stores(size - size * growth // nbytes)


def _make_constant(value: Value, const: Constant, origin: Origin) -> None:
    value.const, value.origin = const, origin
    value.type = TensorType.of(const.dtype, const.shape, value.type.quantization)


def _is_shape_sized(value: Value) -> bool:
    size = value.type.size if value.type.dtype in _SHAPE_DTYPES else None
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
    """Records what is known of the value's elements. If all are numbers, it becomes a constant."""
    kinds = set(map(type, elements.flat))
    if not kinds & {Sym, type(None)}:
        array = elements.astype(np.int64).astype(numpy_dtype(value.dtype))
        _make_constant(value, Constant.of(array), origin)
    elif kinds != {type(None)}:
        value.elements = elements if kinds <= {Sym, type(None), int, bool} else _plain(elements)


def _plain(elements: Array) -> Array:
    """The elements as Python's numbers. Some of numpy's functions put their own scalars in."""
    listed = [item.item() if isinstance(item, np.generic) else item for item in elements.flat]
    return np.array(listed, object).reshape(elements.shape)


def _symbolic_results(rule: Rule, inputs: Inputs, attrs: Attrs) -> list[Any]:
    try:
        results = rule(*inputs, **attrs)
    except UnknownType:
        return []
    return [] if results is None else results if isinstance(results, list) else [results]
