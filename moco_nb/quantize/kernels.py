"""Until verify/advice.py reads `operators`."""

from moco_nb.ir import Graph, Node
from moco_nb.quantize import operators
from moco_nb.targets.integer_kernels import IntegerKernels

WEIGHTED = operators.WEIGHTED


def fused_activation(graph: Graph, node: Node) -> Node | None:
    return operators.fused_activation(graph, node, IntegerKernels({}))
