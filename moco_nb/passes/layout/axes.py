"""Which ops care about the order of their axes."""

from __future__ import annotations

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import AxisMap, Node, Value

SPATIAL = ops_with(Trait.SPATIAL)
SOFTMAXES = ops.Softmax, ops.LogSoftmax


def axis_map(node: Node) -> AxisMap | None:
    """How the node can be given another axis order, if it can."""
    if any(value and value.type.shape is None for value in (*node.inputs, *node.outputs)):
        return None
    if node.op is ops.Gather:
        return AxisMap() if node.inputs[1].rank <= 1 and not node.attrs["batch_dims"] else None
    return AxisMap() if node.op in SOFTMAXES or node.op is ops.ShapeOf else node.op.axis_map


def data_inputs(node: Node, mapping: AxisMap) -> list[Value]:
    """The operands that are transposed when the node takes another axis order."""
    return [value for value in node.inputs[: mapping.data] if value]


def kept_axes(node: Node, rank: int) -> list[int]:
    """The data's axes that the outputs still have."""
    if node.op is ops.ShapeOf:
        return []
    dropped = node.attrs.get("axes") or [node.attrs.get("axis")] if node.output.rank < rank else []
    return [axis for axis in range(rank) if axis not in dropped]
