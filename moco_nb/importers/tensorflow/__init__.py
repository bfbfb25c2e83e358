"""TensorFlow: a GraphDef, a MetaGraphDef, a SavedModel, or a live function or module."""

from __future__ import annotations

from moco_nb.errors import InvalidModel
from moco_nb.formats.tensorflow import graphs
from moco_nb.importers.source import Source
from moco_nb.importers.tensorflow.program import Program, to_graph
from moco_nb.ir import Graph
from moco_nb.options import Selection


def read(source: Source, selection: Selection) -> Graph:
    data = source.data
    if data is None:
        data = memoryview(source.live.SerializeToString())
    try:
        kind, message, payload = graphs.parse(data)
    except InvalidModel as error:
        raise InvalidModel(f"{source.label} is not a readable model: {error}.") from None
    if not message.node:
        raise InvalidModel(f"{source.label} is not a model: it has no nodes.")
    return to_graph(Program(message, payload, {"format": "graphdef"}), selection)
