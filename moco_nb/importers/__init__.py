"""From a file or a live object to a graph in its own framework's dialect.

An importer is a module with `read(source, selection) -> Graph`, which reads one signature and lists
the others in the graph's provenance. Its values carry the types that the file declares. It must
keep every tensor that the selection names, and may drop what they do not need. Cutting the graph
and shape inference are the same for every format, and happen here.
"""

from __future__ import annotations

from contextlib import nullcontext
from importlib import import_module

from moco_nb import collector
from moco_nb.canonical import infer
from moco_nb.errors import InvalidModel
from moco_nb.importers.selection import select
from moco_nb.importers.source import open_source
from moco_nb.ir import Graph
from moco_nb.ir.provenance import Selection, Source

__all__ = ["import_graph", "open_source", "typed_part"]


def import_graph(source: Source, selection: Selection) -> Graph:
    """One signature of the source, cut down to the selection, with its types inferred."""
    importer = import_module(f"moco_nb.importers.{source.importer}")
    may_trace_users_code = source.live is not None or source.importer == "keras"
    with collector.as_usual() if may_trace_users_code else nullcontext():
        graph = importer.read(source, selection)

    def finished(graph: Graph, selection: Selection) -> Graph:
        name = graph.name or (source.path.stem if source.path else "model")
        graph = graph.replace(name=name).with_provenance(source=source, selection=selection)
        return typed_part(graph, selection)

    graph = finished(graph, selection)
    companions = [finished(each, Selection()) for each in graph.provenance.companions]
    return graph.with_provenance(companions=tuple(companions))


def typed_part(graph: Graph, selection: Selection) -> Graph:
    """The selected part with its types inferred. A node that is not valid raises InvalidModel."""
    graph = infer(select(graph, selection))
    for node in graph.nodes:
        if isinstance(node.blocker, InvalidModel):
            types = ", ".join(str(value.type) for value in node.inputs[:6] if value)
            where = f"Node {node.name!r} ({node.op.name} of {types})"
            raise InvalidModel(f"{where} is not valid: {node.blocker}.") from node.blocker.__cause__
    return graph
