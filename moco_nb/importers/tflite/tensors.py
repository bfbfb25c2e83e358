"""The types and the constant data of a subgraph's tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from moco_nb import limits
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_reader import Flatbuffer, Table, damaged
from moco_nb.formats.packing import (
    SparseLayout,
    check_implied_size,
    checked_shape,
    from_ggml_q4_0,
    stored,
)
from moco_nb.ir import Array, Constant, Quantization, TensorType, Value
from moco_nb.ir.dtypes import FLOATS, INTEGERS, OPAQUE, SUB_BYTE, in_bytes, numpy_dtype, value_range

_Item = TypeVar("_Item")


def entry(items: Sequence[_Item], index: int, what: str) -> _Item:
    """The item at an index that the file gives, which may be out of range."""
    if not 0 <= index < len(items):
        raise damaged(f"there is no {what} {index}")
    return items[index]


def buffer_content(file: Flatbuffer, buffer: Table) -> memoryview:
    """A buffer's bytes. An offset above 1 says that they come after the flatbuffer."""
    content: memoryview = buffer["data"]
    return file.view(buffer["offset"], buffer["size"]) if buffer["offset"] > 1 else content


def tensor_type(tensor: Table) -> TensorType:
    """The declared type of a computed tensor. One of under 8 bits is held in 8."""
    shape = tensor["shape_signature"] or tensor["shape"]
    if min(shape, default=0) < -1:
        raise damaged(f"tensor {tensor['name']!r} has the shape {list(shape)}")
    dtype = _dtype(tensor)
    quantization = _quantization(tensor, shape) if dtype in INTEGERS else None
    return TensorType(in_bytes(dtype), shape, quantization)


def _dtype(tensor: Table) -> str:
    dtype = tensor["type"]
    if not isinstance(dtype, str):
        raise damaged(f"tensor {tensor['name']!r} has the unknown type {dtype}")
    if dtype.startswith(("ggml", "mx")):
        raise _unreadable(tensor, f"has the block type {dtype}")
    return dtype


def _unreadable(tensor: Table, reason: str) -> Unsupported:
    return Unsupported(f"Tensor {tensor['name']!r} {reason}, which cannot be read.")


def _quantization(tensor: Table, shape: tuple[int, ...]) -> Quantization | None:
    if not (parameters := tensor["quantization"]):
        return None
    if parameters["details"]:
        raise _unreadable(tensor, f"uses {parameters['details_type']}")
    scales, zero_points = parameters["scale"], parameters["zero_point"] or (0,)
    if not any(scales):
        return None
    zero_points *= len(scales) if len(zero_points) == 1 else 1
    # Older files give a bias the axis of its weights.
    axis = parameters["quantized_dimension"] if len(shape) > 1 else 0
    fits = len(scales) == 1 or (axis >= 0 and shape[axis : axis + 1] == (len(scales),))
    if not fits or len(zero_points) != len(scales) or not all(0 <= s < math.inf for s in scales):
        raise damaged(f"the scales of tensor {tensor['name']!r} are not valid for {list(shape)}")
    low, high = value_range(in_bytes(tensor["type"]))
    if not all(low <= zero <= high for zero in zero_points):
        raise damaged(f"a zero point of tensor {tensor['name']!r} is outside its type's range")
    return Quantization(scales, zero_points, axis if len(scales) > 1 else None)


def constant_value(
    tensors: Sequence[Table], index: int, buffer: Callable[[int], memoryview], name: str
) -> Value | None:
    """One of a subgraph's tensors as a constant, or None if it has no data."""

    def data_of(index: int) -> Constant | None:
        other = entry(tensors, index, "tensor")
        return constant(other, buffer(other["buffer"]))

    tensor = entry(tensors, index, "tensor")
    if tensor["type"] == "ggml_q4_0":
        return from_ggml_q4_0(buffer(tensor["buffer"]), tensor["shape"], name)
    if not (data := data_of(index)):
        return None
    parameters = tensor["quantization"]
    if parameters and parameters["details_type"] == "BlockwiseQuantization":
        return Value.constant(data, name, _blockwise(tensor, data_of))
    return Value.constant(data, name, tensor_type(tensor).quantization)


def _blockwise(tensor: Table, data_of: Callable[[int], Constant | None]) -> Quantization:
    """The scales and zero points are other tensors. The kernels take blocks on the last axis."""
    details, shape = tensor["quantization"]["details"], tensor["shape"]
    invalid = damaged(f"the blocks of tensor {tensor['name']!r} are not valid for {list(shape)}")
    if not details or not shape or tensor["type"] not in INTEGERS:
        raise invalid
    sizes = details.get("block_shape") or (*[1] * (len(shape) - 1), details["block_size"])
    if len(sizes) != len(shape) or min(sizes) < 1 or 0 in shape:
        raise invalid
    counts, axis = [-(-n // size) for n, size in zip(shape, sizes)], int(np.argmax(sizes))

    def parameter(index: int) -> Array:
        data = data_of(index)
        if not data or data.size != math.prod(counts) or data.dtype not in FLOATS | INTEGERS:
            raise invalid
        numbers = data.numpy().astype(np.float32).reshape(counts)
        if not np.isfinite(numbers).all():
            raise invalid
        # Blocks that span other axes too become several blocks with the same parameters.
        for other, size in enumerate(sizes):
            if other != axis and size > 1:
                numbers = numbers.take(np.arange(shape[other]) // size, other)
        return numbers

    zero_points = parameter(details["zero_points"]) if details["zero_points"] >= 0 else 0
    return Quantization(parameter(details["scales"]), zero_points, axis, sizes[axis])


def constant(tensor: Table, content: memoryview) -> Constant | None:
    """A view of the tensor's data in the file, or None if it has none."""
    if tensor.get("external_buffer"):
        raise _unreadable(tensor, "has its data in another file")
    if tensor.get("compression_type") not in (None, "NONE"):
        raise _unreadable(tensor, "is compressed")
    shape, dtype = tensor["shape"], _dtype(tensor)
    if not content and 0 not in shape:
        return None
    TensorType(dtype, shape)  # This checks the rank against its limit.
    try:
        if min(shape, default=0) < 0 or dtype in OPAQUE - {"string"}:
            raise ValueError
        if dtype == "string":
            return Constant.of(_strings(content).reshape(shape))
        if not (sparsity := tensor["sparsity"]):
            return stored(content, dtype, shape)
        if dtype in SUB_BYTE:
            raise _unreadable(tensor, f"is both sparse and {dtype}")
        return _densified(np.frombuffer(content, numpy_dtype(dtype)), sparsity, shape)
    except (ValueError, IndexError, OverflowError):
        name = tensor["name"]
        raise damaged(f"the data of tensor {name!r} is not a {dtype}{list(shape)}") from None


def initial_state(type_: TensorType, shape: tuple[int, ...]) -> Constant:
    """The zeros that a variable tensor starts from."""
    if type_.dtype in OPAQUE:
        raise damaged(f"a variable tensor is {type_.dtype}{list(shape)}")
    check_implied_size(checked_shape(shape), 4, "A variable tensor")
    zero = type_.quantization.zero_point if type_.quantization else 0
    return Constant.of(np.broadcast_to(np.array(zero).astype(numpy_dtype(type_.dtype)), shape))


def _strings(content: memoryview) -> Array:
    """The buffer holds a count, the offset of each string and of the end, and then the text."""
    (count,) = np.frombuffer(content, np.uint32, 1).tolist() if content else (0,)
    bounds = np.frombuffer(content, np.uint32, count + 1, 4).tolist() if count else []
    if bounds != sorted(bounds) or max(bounds, default=0) > len(content):
        raise ValueError
    return np.array([bytes(content[start:end]) for start, end in pairwise(bounds)], object)


def _densified(values: Array, sparsity: Table, shape: tuple[int, ...]) -> Constant:
    """Each level of the sparse tree, dense or compressed, gives one coordinate of every value."""
    check_implied_size(shape, 4, "A sparse tensor")
    order, blocked = sparsity["traversal_order"], sparsity["block_map"]
    levels = sparsity["dim_metadata"]
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(order) > 2 * limits.RANK:
        raise ValueError
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for block, axis in enumerate(blocked, len(shape)):
        strides.append(strides[axis])
        strides[axis] *= levels[order.index(block)]["dense_size"]
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level["format"] == "DENSE":
            if not 0 <= len(positions) * level["dense_size"] <= max(math.prod(shape), 1):
                raise ValueError
            steps = np.arange(level["dense_size"] if len(positions) else 0) * strides[axis]
            positions = (positions[:, None] + steps).reshape(-1)
            continue
        segments, indices = (_indices(level[f"array_{part}"]) for part in ("segments", "indices"))
        if segments[0] or segments[-1] != len(indices):
            raise ValueError
        positions = positions.repeat(np.diff(segments)) + indices * strides[axis]
    if len(positions) != len(values) or ((positions < 0) | (positions >= math.prod(shape))).any():
        raise ValueError
    return SparseLayout(positions, shape, sparsity.as_dict()).constant(values)


def _indices(vector: Table | None) -> Array:
    return np.array(list(vector["values"]) if vector else [], np.int64)
