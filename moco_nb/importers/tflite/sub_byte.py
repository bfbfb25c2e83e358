"""Computed 2-bit and 4-bit tensors, which are read as bytes but must keep their own range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moco_nb.canonical.quantization import SUB_BYTE_RANGES, real_limits
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_reader import Table
from moco_nb.importers.tflite.tensors import tensor_type
from moco_nb.ir import Node, Quantization, TensorType, Value
from moco_nb.ir.names import UniqueNames
from moco_nb.targets.tflite.quantized.kernels import SELECTING

_UNIT = Quantization(1.0, 0)


def saturating(node: Node, tensors: Sequence[Table], names: UniqueNames) -> list[Node]:
    """The node, after a clamp if it makes such a tensor. `tensors` are those of its outputs."""
    narrow = next((tensor for tensor in tensors if tensor["type"] in SUB_BYTE_RANGES), None)
    if narrow is None or node.op.name in SELECTING or node.regions:
        return [node]
    x = node.inputs[0] if node.inputs else None
    if node.op.name not in ("QUANTIZE", "CAST") or not x or x.type.dtype != "float32":
        raise Unsupported(
            f"Node {node.name!r} ({node.op.name}) gives {narrow['type']}, which can be read only "
            "from a QUANTIZE or a CAST of float32. Export the model with 8-bit activations."
        )
    type_ = tensor_type(narrow)
    grid = (type_.quantization if node.op.name == "QUANTIZE" else None) or _UNIT
    limits = real_limits(grid, SUB_BYTE_RANGES[narrow["type"]], len(type_.shape or ()))
    clamps = []
    for op_name, limit in zip(("MAXIMUM", "MINIMUM"), limits):
        name = names.claim(f"{node.name}/{op_name.lower()}")
        operands = x, Value.constant(np.asarray(limit))
        x = Value(TensorType("float32"), name)
        clamps.append(Node(tfl[op_name], operands, (x,), {}, (), name))
    return [*clamps, node.replace(inputs=(x, *node.inputs[1:]))]


def widening_notes(subgraph: Table) -> list[str]:
    """Tells the user of the inputs and outputs that an application must no longer pack."""
    tensors = (subgraph["tensors"][i] for i in (*subgraph["inputs"], *subgraph["outputs"]))
    return [
        f"{tensor['name']!r} is {tensor_type(tensor).dtype}, with the values that it had as "
        f"{tensor['type']}, one to a byte."
        for tensor in tensors
        if tensor["type"] in SUB_BYTE_RANGES
    ]
