"""TensorList and TensorArray, each as one tensor with its items along the first axis.

Until the shape of its items is known, a list is blank: it has the shape [length, 0]. A
TensorArray's items travel in its flow; its handle is a constant that says whether it may grow.
"""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import Builder, Size
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, dims
from moco_nb.ir.inference import elements_of

Declared = tuple[int | None, ...] | None


def is_blank(items: Value) -> bool:
    """Whether this is a list whose item shape is not known yet."""
    return items.type.shape is not None and items.shape[1:] == (0,)


def is_filled(items: Value) -> bool:
    """Whether this has a known rank, and is not a blank list."""
    return items.type.shape is not None and not is_blank(items)


def _zeros(b: Builder, length: Size, item: Sequence[Size] | None, dtype: str) -> Value:
    return b.fill([length, *([0] if item is None else item)], 0, dtype)


def sized(b: Builder, items: Value, item: Sequence[Size] | None) -> Value:
    """Turns a blank list into zeros of this item shape, and leaves any other as it is."""
    if item is None or not is_blank(items):
        return items
    return _zeros(b, b.dim(items, 0), item, items.dtype)


def _item_sizes(b: Builder, shape: Value | Declared) -> Sequence[Size] | None:
    """The sizes in a declared element shape, or None unless it is sure to be complete."""
    if not isinstance(shape, Value):
        return None if shape is None or None in shape else [size or 0 for size in shape]
    if not shape.is_static or shape.rank != 1:
        return None
    known = all(d is not None and dims.is_nonnegative(d) for d in elements_of(shape).tolist())
    return b.elements(shape) if known else None


def _matched(b: Builder, items: Value, block: Value) -> tuple[Value, Value]:
    """Gives a list and a block of new items the same item shape."""
    if is_blank(items):
        return sized(b, items, b.dims(block)[1:]), block
    pairs = list(zip(items.shape, block.shape))[1:]
    if items.rank != block.rank or any(a != c and dims.is_static((a, c)) for a, c in pairs):
        raise Unsupported("the items of its list differ in shape")
    if items.shape[1:] != block.shape[1:]:  # fails when run, where a write would be silently short
        block = b.reshape(block, [b.dim(block, 0), *b.dims(items)[1:]])
    return items, block


def _grown(b: Builder, items: Value, length: Size) -> Value:
    """Appends items of zeros until a list has at least this length."""
    extra = b.size(b.maximum(b.const(length) - b.dim(items, 0), 0))
    if extra == 0:
        return items
    return b.concat([items, _zeros(b, extra, b.dims(items)[1:], items.dtype)], 0)


def _write(b: Builder, items: Value, index: Value, item: Value, grows: bool) -> Value:
    items, block = _matched(b, items, b.unsqueeze(item, [0]))
    index = b.scalar(index)
    if grows:
        items = _grown(b, items, index + 1)
    return b.update_slice(items, block, [index, *[0] * item.rank])


def _counts_up(indices: Value, is_range: bool) -> bool:
    """Whether the indices are 0, 1, 2... The importer sets `is_range` where a Range says so."""
    return is_range or bool(indices.const and indices.ints == list(range(len(indices.ints))))


def _scatter(
    b: Builder, items: Value, indices: Value, block: Value, grows: bool, is_range: bool
) -> Value:
    counts_up = _counts_up(indices, is_range)
    if counts_up and (items.shape[0] == block.shape[0] or (grows and items.shape[0] == 0)):
        return block
    items, block = _matched(b, items, block)
    if grows:
        length = b.dim(block, 0) if counts_up else b.reduce_max(indices, [0]) + 1
        items = _grown(b, items, length)
    if counts_up:
        return b.update_slice(items, block, [0] * block.rank)
    return b.scatter_nd(items, b.unsqueeze(indices, [1]), block)


def _gather(b: Builder, items: Value, indices: Value, is_range: bool) -> Value:
    if not _counts_up(indices, is_range):
        return b.gather(items, indices)
    is_whole = indices.shape[0] == items.shape[0]
    return items if is_whole else b.slice_axis(items, 0, 0, b.dim(indices, 0))


def _concatenated(b: Builder, items: Value, declared: Declared) -> list[Value]:
    """The items joined, and their lengths. If none was written, the op declares their shape."""
    if declared:
        items = sized(b, items, _item_sizes(b, (declared[0] or 0, *declared[1:])))
    if items.shape[0] != 1 and not dims.knowledge(items.shape[1]):
        raise Unsupported("the items of its list may differ in shape")
    count, length, *rest = b.dims(items)
    joined = b.reshape(items, [b.product([count, length]), *rest])
    return [joined, b.cast(b.fill([count], b.const(length)), "int64")]


def _pieces(b: Builder, x: Value, lengths: Value) -> Value:
    if len(set(lengths.ints)) != 1:
        raise Unsupported("the items of its list differ in shape")
    return b.reshape(x, [len(lengths.ints), lengths.ints[0], *b.dims(x)[1:]])


@tf.op("TensorListReserve")
def reserve(b: Builder, shape: Value, length: Value, *, element_dtype: str) -> Value:
    return _zeros(b, b.size(length), _item_sizes(b, shape), element_dtype)


@tf.op("EmptyTensorList")
def empty(b: Builder, shape: Value, most: Value, *, element_dtype: str) -> Value:
    return _zeros(b, 0, _item_sizes(b, shape), element_dtype)


@tf.op("TensorListStack", harmless=["num_elements", "element_dtype"])  # The list restates these.
def stack(b: Builder, items: Value, shape: Value) -> Value:
    return sized(b, items, _item_sizes(b, shape))


@tf.op("TensorListLength")
def length(b: Builder, items: Value) -> Value:
    return b.const(b.dim(items, 0))


@tf.op("TensorListElementShape")
def element_shape(b: Builder, items: Value, *, shape_type: str) -> Value:
    return b.cast(-1 if is_blank(items) else b.vector(b.dims(items)[1:]), shape_type)


@tf.op("TensorListGetItem")
def get_item(b: Builder, items: Value, index: Value, shape: Value) -> Value:
    return b.gather(stack(b, items, shape), b.scalar(index))


@tf.op("TensorListSetItem")
def set_item(
    b: Builder, items: Value, index: Value, item: Value, *, resize_if_index_out_of_bounds: bool
) -> Value:
    return _write(b, items, index, item, resize_if_index_out_of_bounds)


@tf.op("TensorListPopBack")
def pop_back(b: Builder, items: Value, shape: Value) -> list[Value]:
    items = stack(b, items, shape)
    return [b.slice_axis(items, 0, 0, -1), b.index(items, -1)]


@tf.op("TensorListConcatLists", harmless=["element_dtype"])
def concat_lists(b: Builder, first: Value, second: Value) -> Value:
    if first.shape[0] == 0:
        return second
    return b.concat(_matched(b, first, sized(b, second, b.dims(first)[1:])), 0)


@tf.op("TensorListResize")
def resize(b: Builder, items: Value, length: Value) -> Value:
    return b.slice_axis(_grown(b, items, b.size(length)), 0, 0, b.size(length))


@tf.op("TensorListGather")
def gather(
    b: Builder, items: Value, indices: Value, shape: Value, *, is_range: bool = False
) -> Value:
    return _gather(b, stack(b, items, shape), indices, is_range)


@tf.op("TensorListScatter", "TensorListScatterV2")
def scatter(
    b: Builder, x: Value, indices: Value, shape: Value, length: Value | None = None
) -> Value:
    least = b.size(b.maximum(length, 0)) if length else 0
    return _scatter(b, _zeros(b, least, None, x.dtype), indices, x, True, False)


@tf.op("TensorListScatterIntoExistingList")
def scatter_into(
    b: Builder, items: Value, x: Value, indices: Value, *, is_range: bool = False
) -> Value:
    return _scatter(b, items, indices, x, True, is_range)


@tf.op("TensorListConcat", "TensorListConcatV2")
def concat(b: Builder, items: Value, *shapes: Value, element_shape: Declared = None) -> list[Value]:
    if shapes and shapes[0].const and shapes[0].rank:
        element_shape = tuple(None if size < 0 else size for size in shapes[0].ints)
    return _concatenated(b, items, element_shape)


@tf.op("TensorArrayV3", harmless=["tensor_array_name"])
def array(
    b: Builder, size: Value, *, dtype: str, element_shape: Declared, dynamic_size: bool
) -> list[Value]:
    return [b.const(dynamic_size), _zeros(b, b.size(size), _item_sizes(b, element_shape), dtype)]


@tf.op("TensorArrayWriteV3")
def array_write(b: Builder, grows: Value, index: Value, item: Value, items: Value) -> Value:
    return _write(b, items, index, item, grows.item)


@tf.op("TensorArrayGatherV3")
def array_gather(
    b: Builder, *inputs: Value, element_shape: Declared, is_range: bool = False
) -> Value:
    _, indices, items = inputs
    return _gather(b, sized(b, items, _item_sizes(b, element_shape)), indices, is_range)


@tf.op("TensorArrayScatterV3")
def array_scatter(
    b: Builder, grows: Value, indices: Value, x: Value, items: Value, *, is_range: bool = False
) -> Value:
    return _scatter(b, items, indices, x, grows.item, is_range)


@tf.op("TensorArrayConcatV3")
def array_concat(
    b: Builder, grows: Value, items: Value, *, element_shape_except0: Declared
) -> list[Value]:
    return _concatenated(b, items, element_shape_except0 and (0, *element_shape_except0))


tf.op("TensorListFromTensor")(lambda b, x, shape: x)
tf.op("TensorListPushBack")(lambda b, items, item: concat_lists(b, items, b.unsqueeze(item, [0])))
tf.op("TensorListSplit")(lambda b, x, shape, lengths: _pieces(b, x, lengths))
tf.op("TensorArrayReadV3")(lambda b, grows, index, items: b.gather(items, b.scalar(index)))
tf.op("TensorArraySizeV3")(lambda b, grows, items: length(b, items))
tf.op("TensorArraySplitV3")(lambda b, grows, x, lengths, items: _pieces(b, x, lengths))
