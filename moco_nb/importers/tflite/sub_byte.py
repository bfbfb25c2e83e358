"""Computed 2-bit and 4-bit tensors, which are held in 8 bits but must keep their own range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moco_nb.canonical.quantization import UNIT, real_limits
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import KEEP_RANGE
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_reader import Table
from moco_nb.importers.tflite.tensors import tensor_type
from moco_nb.ir import Node, TensorType, Value
from moco_nb.ir.dtypes import SUB_BYTE, in_bytes, value_range
from moco_nb.ir.names import UniqueNames


def saturating(node: Node, tensors: Sequence[Table], names: UniqueNames) -> list[Node]:
    """The node, and any that it needs to give such a tensor. `tensors` are those of its outputs."""
    narrow = next((tensor for tensor in tensors if tensor["type"] in SUB_BYTE), None)
    if narrow is None or node.regions:
        return [node]
    x, type_, added = next(iter(node.inputs), None), tensor_type(narrow), list[Node]()

    def add(op_name: str, *operands: Value | None, **attrs: object) -> Value:
        y = Value(TensorType("float32"), names.claim(f"{node.name}/{op_name.lower()}"))
        added.append(Node(tfl[op_name], operands, (y,), attrs, (), y.name))
        return y

    if node.op.name == "GATHER" and x and x.const and x.type.quantization and type_.quantization:
        # Read as real numbers, the table stays packed.
        rows = add("GATHER", add("DEQUANTIZE", x), *node.inputs[1:], **node.attrs)
        return [*added, Node(tfl["QUANTIZE"], (rows,), node.outputs, {}, (), node.name)]
    if node.op.name in KEEP_RANGE:
        return [node.replace(inputs=tuple(map(_widened, node.inputs)))]
    if node.op.name not in ("QUANTIZE", "CAST") or not x or x.type.dtype != "float32":
        raise Unsupported(
            f"Node {node.name!r} ({node.op.name}) gives {narrow['type']}, which can be read only "
            "from a QUANTIZE or a CAST of float32. Export the model with 8-bit activations."
        )
    quantization = (type_.quantization if node.op.name == "QUANTIZE" else None) or UNIT
    limits = real_limits(quantization, value_range(narrow["type"]), len(type_.shape or ()))
    for op_name, limit in zip(("MAXIMUM", "MINIMUM"), limits):
        x = add(op_name, x, Value.constant(np.asarray(limit)))
    return [*added, node.replace(inputs=(x, *node.inputs[1:]))]


def _widened(x: Value | None) -> Value | None:
    if not x or x.type.dtype not in SUB_BYTE:
        return x
    return Value.constant(x.array.astype(in_bytes(x.dtype)), x.name, x.type.quantization)


def widening_notes(subgraph: Table) -> list[str]:
    """Tells the user of the inputs and outputs that an application must no longer pack."""
    tensors = [subgraph.element("tensors", i) for i in (*subgraph["inputs"], *subgraph["outputs"])]
    return [
        f"{tensor['name']!r} is {tensor_type(tensor).dtype}, with the values that it had as "
        f"{tensor['type']}, one to a byte."
        for tensor in tensors
        if tensor["type"] in SUB_BYTE
    ]
