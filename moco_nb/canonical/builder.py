"""The builder, with a method for every Canonical op."""

from __future__ import annotations

from moco_nb.canonical.attention import Attending
from moco_nb.canonical.blocks import Blocks
from moco_nb.canonical.draws import Drawing
from moco_nb.canonical.normalization import Normalization
from moco_nb.canonical.quantization import Quantizing
from moco_nb.canonical.recurrent import Recurrent
from moco_nb.canonical.resize import Resizing
from moco_nb.canonical.window_layers import Windows
from moco_nb.ir import Graph, Value
from moco_nb.ir.emitter import apply_hint


class Builder(Recurrent, Attending, Resizing, Windows, Normalization, Blocks, Drawing, Quantizing):
    """Makes graphs by hand, and the replacements in lowerings and rules.

    >>> b = Builder()
    >>> x = b.input("x", "float32", ["batch", 3])
    >>> graph = b.graph({"y": b.relu(x + 1)})
    """


def infer(graph: Graph) -> Graph:
    """The graph with the shape and dtype of every value inferred, and its hints honoured."""
    inputs = [Value(value.type, value.name, basis=value.basis) for value in graph.inputs]
    for value in (*inputs, *graph.constants) if graph.hints else ():
        if value.name in graph.hints:
            apply_hint(value, graph.hints[value.name])
    return Builder().replay(graph, inputs)
