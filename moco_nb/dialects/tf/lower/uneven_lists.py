"""Lists whose items differ in their number of rows, and that a loop fills to be concatenated.

In the loop, such a list is a tensor of all its rows so far, shaped [rows, 2, ...]. Beside each row
is its owner: the index of its item, plus one. A row whose owner is zero is no item's, and the list
starts with one such, so that it is never empty.
"""

from __future__ import annotations

from collections.abc import Collection

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import ordered
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.control import LOOPS, forwarded
from moco_nb.dialects.tf.lower.sequences import sized
from moco_nb.errors import Unsupported
from moco_nb.ir import Graph, Node, Value

_WRITES = {
    "TensorArrayWriteV3": (3, 2, 1),
    "TensorListSetItem": (0, 2, 1),
    "TensorListPushBack": (0, 1),
}
"""For each op, the positions of the list, the item and any index among its inputs."""
_COUNTING_DTYPES = "float32", "float64", "int32", "int64"


def appending_rows(region: Graph, lists: Collection[Value]) -> tuple[Graph, set[int]]:
    """The region with these inputs held as rows, and the positions of the outputs that are too."""
    lists, nodes = set(lists), []
    for node in region.nodes:
        if not lists.isdisjoint(node.inputs):
            node, outputs = _on_rows(node, lists)
            lists.update(outputs)
        nodes.append(node)
    return region.replace(nodes=nodes), {i for i, y in enumerate(region.outputs) if y in lists}


def _on_rows(node: Node, lists: set[Value]) -> tuple[Node, list[Value]]:
    """The node that takes its place, and those of its outputs that are lists."""
    if positions := _WRITES.get(node.op.name):
        inputs = tuple([node.inputs[i] for i in positions])
        attrs = {"overwrites": node.op.name == "TensorListSetItem"}
        return node.replace(op=tf["_AppendRows"], inputs=inputs, attrs=attrs), [node.output]
    if passed := forwarded(node):
        return node, [output for output, source in passed if source in lists]
    if not node.regions:
        raise Unsupported(f"the items of its list differ in shape, and {node.op.name} reads it")
    arguments = node.inputs[node.op.name not in LOOPS :]
    inner = [
        appending_rows(region, [p for p, x in zip(region.inputs, arguments) if x in lists])
        for region in node.regions
    ]
    outputs = [node.outputs[i] for i in inner[-1][1]]
    return node.replace(regions=tuple([region for region, _ in inner])), outputs


def _owners(b: Builder, rows: Value) -> Value:
    corner = b.slice(
        rows, [0, 1, *[0] * (rows.rank - 2)], [b.dim(rows, 0), 2, *[1] * (rows.rank - 2)]
    )
    return b.cast(b.reshape(corner, [b.dim(rows, 0)]), "int32")


@tf.op("_AppendRows")
def append_rows(
    b: Builder, rows: Value, item: Value, index: Value | None = None, *, overwrites: bool
) -> Value:
    if item.dtype not in _COUNTING_DTYPES or not item.rank:
        raise Unsupported(f"the items of its list differ in shape, and are {item.type}")
    owner, (count, *rest) = b.scalar(index) + 1 if index else b.const(1), b.dims(item)
    rows = sized(b, rows, [2, *rest])
    if overwrites:
        is_kept = b.cast(b.not_equal(_owners(b, rows), owner), item.dtype)
        is_kept = b.stack([b.fill_like(is_kept, 1), is_kept], 1)
        rows = rows * b.unsqueeze(is_kept, range(2, rows.rank))
    beside = b.fill([count, 1, *rest], b.cast(owner, item.dtype))
    return b.concat([rows, b.concat([b.unsqueeze(item, [1]), beside], 1)], 0)


def as_one_item(b: Builder, rows: Value) -> Value:
    """A list whose only item is all the rows, in the order of their owners."""
    owners = _owners(b, rows)
    order = ordered(b, owners, b.dim(owners, 0), largest=False)[1]
    spare = b.reduce_sum(b.cast(b.equal(owners, 0), "int32"))
    return b.unsqueeze(b.slice_axis(b.gather(b.index(rows, 0, 1), order), 0, spare), [0])
