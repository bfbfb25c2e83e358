"""ONNX files, and the passes that lead to them."""

from __future__ import annotations

import numpy as np

from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import UsageError
from moco_nb.ir import Graph
from moco_nb.ir.names import UniqueNames
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass
from moco_nb.targets.legalizer import Legalizer, common_rules
from moco_nb.targets.onnx import (
    control,
    draws,
    elementwise,
    fusions,
    movement,
    quantization,
    spatial,
)
from moco_nb.targets.onnx.complex import real_ports
from moco_nb.targets.onnx.integer_products import write_integer_products
from moco_nb.targets.onnx.low_bit import keep_low_bit_nodes, low_bit_weights
from moco_nb.targets.onnx.opsets import OPSETS, at_opset, needed_opset
from moco_nb.targets.onnx.unsigned import (
    separate_shared_weights,
    unsigned_activations,
    unsigned_weights,
)
from moco_nb.targets.onnx.writer import export
from moco_nb.targets.profile import Format, Profile

_MODULES = quantization, fusions, elementwise, movement, spatial, control, draws
RULES = common_rules, *[module.rules for module in _MODULES]
"""An op's rules are tried in this order."""


def _passes(profile: Profile, options: Options) -> list[Pass]:
    asked, description = options.opset, "Turns Canonical ops into ONNX's."
    if asked is not None and (not isinstance(asked, int | np.integer) or asked not in OPSETS):
        raise UsageError(f"opset={asked!r} is not a number from {OPSETS[0]} to {OPSETS[-1]}.")

    def legalize(graph: Graph, log: Log) -> Graph:
        opset = int(asked or needed_opset(graph, log))
        legalizer = Legalizer("legalize", description, RULES, at_opset(profile, opset), options)
        return legalizer.run(graph, log).replace(opset=opset)

    return [
        real_ports,
        low_bit_weights(profile, options),
        write_integer_products(profile, options),
        unsigned_activations,
        unsigned_weights,
        GraphPass("legalize", description, legalize),
        separate_shared_weights,
        GraphPass("name_outputs", "Keeps outputs' names apart from inputs'.", _name_outputs),
    ]


def _name_outputs(graph: Graph, log: Log) -> Graph:
    """Renames an output that has no name, or an input's, since in ONNX a name is one tensor.

    The new name is "x:0", which this library reads as "x".
    """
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
    "ONNX",
    (onnx,),
    has_signatures=False,
    has_quantized_tensors=False,
    index_dtype="int64",
    passes=_passes,
    passes_before_lowering=lambda _, options: [keep_low_bit_nodes(options)],
    write=export,
)
