"""The passes that end in the ONNX dialect."""

from __future__ import annotations

import operator

import numpy as np

from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import UsageError
from moco_nb.ir import Graph
from moco_nb.ir.names import UniqueNames
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass
from moco_nb.targets.onnx import OPSETS, OnnxLegalizer
from moco_nb.targets.onnx.unsigned import unsigned_activations, unsigned_weights
from moco_nb.targets.onnx.writer import export
from moco_nb.targets.profile import Format, Profile


def _passes(profile: Profile, options: Options) -> list[Pass]:
    opset = options.opset
    if opset is not None and (not isinstance(opset, int | np.integer) or opset not in OPSETS):
        raise UsageError(f"opset={opset!r} is not a number from {OPSETS[0]} to {OPSETS[-1]}.")
    naming = GraphPass("name_outputs", "Keeps outputs' names apart from inputs'.", _name_outputs)
    return [
        unsigned_activations,
        unsigned_weights,
        OnnxLegalizer(opset and operator.index(opset), options.quantize == "dynamic"),
        naming,
    ]


def _name_outputs(graph: Graph, log: Log) -> Graph:
    """In ONNX one name is one tensor, and "" is none. This library reads "x:0" as "x"."""
    inputs = dict(zip(graph.input_names, graph.inputs))
    unique, renamed = UniqueNames([*inputs, *graph.output_names]), dict[str, str]()
    for name, value in zip(graph.output_names, graph.outputs):
        if not name:
            renamed[name] = unique.claim("output")
            log.notes.append(f"The output with no name is {renamed[name]!r}, as ONNX needs one.")
        elif inputs.get(name, value) is not value:
            renamed[name] = unique.claim(f"{name}:0")
            log.notes.append(f"The output {name!r} is {renamed[name]!r}, as an input has its name.")
    names = [renamed.get(name, name) for name in graph.output_names]
    return graph.replace(output_names=names) if renamed else graph


ONNX = Format(
    "onnx", (onnx,), has_signatures=False, has_quantized_tensors=False, passes=_passes, write=export
)
