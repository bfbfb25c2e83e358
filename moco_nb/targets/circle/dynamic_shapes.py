"""The dynamic shapes that onert cannot follow, whichever kernels it has."""

from __future__ import annotations

from collections.abc import Iterator

from moco_nb.ir import Graph, Node, dims


def _has_dynamic_control_flow(graph: Graph) -> bool:
    """onert frees such a loop's tensors too early, and cuts such a branch's results short."""
    owners = (node for node in graph.walk() if node.regions)
    return not all(value.is_static for node in owners for value in (*node.inputs, *node.outputs))


def _has_computed_sizes(graph: Graph) -> bool:
    """Whether some size is known only once an operator has run."""
    sizes = [size for value in graph.outputs for size in value.type.shape or ()]
    return not all(map(dims.knowledge, sizes)) or any(op.name == "SHAPE" for op in graph.ops)


def declares_dynamic_outputs(graph: Graph) -> bool:
    """Whether the file is to say which sizes of the outputs are dynamic.

    onert fails on such an output if it learns the size only while running. With dynamic control
    flow, that is better than the wrong result that it would give.
    """
    return not _has_computed_sizes(graph) or _has_dynamic_control_flow(graph)


def unrunnable_shapes(graph: Graph, is_first: bool) -> Iterator[str]:
    """What in the graph keeps onert from running it, though it has a kernel for each operator."""
    convolutions = (node for node in graph.walk() if node.op.name.endswith("CONV_2D"))
    if _has_computed_sizes(graph) and any(n.output.dtype == "int8" for n in convolutions):
        yield "int8 convolutions whose sizes are computed"
    if _has_dynamic_control_flow(graph):
        yield "loops and branches on open sizes"
    if not is_first and not all(value.is_static for value in graph.inputs):
        yield "open input sizes in a signature after the first (give them with inputs=)"


def why_cut_short(node: Node) -> str | None:
    """The reason to refuse a branch that onert would run without complaint, and get wrong."""
    sizes = (size for value in node.outputs for size in value.type.shape or ())
    if node.op.name == "IF" and not all(map(dims.knowledge, sizes)):
        return "its results' sizes depend on the branch, and onert would cut them short"
    return None
