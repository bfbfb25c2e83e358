"""TensorFlow: a GraphDef, a MetaGraphDef, a SavedModel, or a live function or module."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from moco_nb.errors import InvalidModel, UsageError
from moco_nb.formats.tensorflow import graphs
from moco_nb.importers.source import read_file
from moco_nb.importers.tensorflow.program import Program, to_graph
from moco_nb.importers.tensorflow.scopes import Library
from moco_nb.ir import Graph
from moco_nb.ir.provenance import Provenance, Selection, Source


def read(source: Source, selection: Selection) -> Graph:
    return to_graph(_program(source, selection), selection)


def _program(source: Source, selection: Selection) -> Program:
    data, path, read = source.data, source.path, partial(read_file, source)
    if data is None and path:
        path = _saved_model_file(path)
        data = read(path)
    if data is None:
        from moco_nb.importers.tensorflow.live import trace

        traced = trace(source.live, selection)
        source.traces[traced.provenance.signature] = traced
        return traced.program("function")
    try:
        kind, message, payload = graphs.parse(data)
    except InvalidModel as error:
        raise InvalidModel(f"{path or source.label} is not a readable model: {error}.") from None
    if kind != "GraphDef":
        from moco_nb.importers.tensorflow.saved_model import saved_program

        return saved_program(message, payload, path, read, selection)
    if not message.node:
        raise InvalidModel(f"{source.label} is not a model: it has no nodes.")
    if selection.signature not in (None, "*") or selection.tags:
        raise UsageError("A GraphDef has no signatures or tags; use inputs= and outputs=.")
    return Program(Library(message, payload), Provenance("graphdef"))


def _saved_model_file(folder: Path) -> Path:
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (folder / name).is_file():
            return folder / name
    nearby = [*folder.glob("*/saved_model.pb"), *folder.glob("*.meta"), *folder.glob("*.pb")]
    advice = f" Did you mean {max(nearby)}?" if nearby else ""
    raise UsageError(f"{folder} is not a SavedModel: it has no saved_model.pb.{advice}")
