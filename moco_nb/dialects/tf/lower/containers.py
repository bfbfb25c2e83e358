"""Variables, lists and TensorArrays are inferred as the tensors that they hold.

TensorFlow itself passes a handle, a variant or a flow in their place. Tables show that type.
"""

from __future__ import annotations

from moco_nb.dialects.tf.lower.control import LOOPS, forwarded
from moco_nb.ir import Graph, TensorType, Value


class Container(TensorType):
    """A declared type that says nothing to inference."""

    __slots__ = ("own",)

    def __init__(self, dtype: str, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.own = TensorType.of(dtype, shape)


def own_types(graph: Graph) -> dict[Value, TensorType]:
    """TensorFlow's type for each value that is inferred as its content."""
    own: dict[Value, TensorType] = {}
    for node in graph.walk():
        for value, declared in zip(node.outputs, node.declared or ()):
            if isinstance(declared, Container):
                own[value] = declared.own
        passed = forwarded(node)
        if node.op.name in LOOPS:
            for values in (node.outputs, *(region.inputs for region in node.regions)):
                passed += zip(values, node.inputs)
        own |= {value: own[source] for value, source in passed if source in own}
    return own
