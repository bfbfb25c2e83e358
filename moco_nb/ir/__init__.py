"""The one graph type that every dialect shares."""

from moco_nb.ir.constant import Array, Constant
from moco_nb.ir.dims import Dim, Shape, Sym
from moco_nb.ir.graph import Graph, Node, Origin, Value
from moco_nb.ir.lowering import Rule, forwards
from moco_nb.ir.model import Model
from moco_nb.ir.op import AxisMap, Dialect, Op
from moco_nb.ir.types import Quantization, TensorType

__all__ = [
    "Array",
    "AxisMap",
    "Constant",
    "Dialect",
    "Dim",
    "Graph",
    "Model",
    "Node",
    "Op",
    "Origin",
    "Quantization",
    "Rule",
    "Shape",
    "Sym",
    "TensorType",
    "Value",
    "forwards",
]
