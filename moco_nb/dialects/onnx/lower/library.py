"""Composite ops that Canonical has no reason to keep, from the onnx package's own definitions."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.registry import require
from moco_nb.dialects.onnx.dialect import onnx, schema_of
from moco_nb.dialects.onnx.lower.control import run_region
from moco_nb.dialects.onnx.reader import Reader
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.formats.onnx import DTYPE_CODES, NEWEST_OPSET
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.ir import Value, dims


@onnx.op(
    "AffineGrid", "Attention", "BlackmanWindow", "CausalConvWithState", "CenterCropPad", "GeGLU",
    "GroupedMatMul", "HammingWindow", "HannWindow", "LinearAttention", "LogCumSumExp",
    "NegativeLogLikelihoodLoss", "Pack", "RotaryEmbedding", "SoftmaxCrossEntropyLoss", "SwiGLU",
    "Unpack",
)  # fmt: skip
def expand(b: Builder, *inputs: Value | None, **attrs: Any) -> list[Value]:
    """Inlines the op's function body, which is given every attribute that its schema has."""
    from onnx import FunctionProto, helper

    name, count = attrs["op_name"], len(attrs["output_types"])
    opset, reader = attrs.get("opset", NEWEST_OPSET), Reader(Tensors())
    require(schema := schema_of(name, attrs), f"opset {opset} has no {name}")
    given = {key: attrs[key] for key in schema.attributes if key in attrs}
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((n for n in versions if n <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        operands = [f"x{i}" if x else "" for i, x in enumerate(inputs)]
        node = helper.make_node(name, operands, [f"y{i}" for i in range(count)], **given)
        types = [_type_message(x) if x else b"" for x in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except Exception as error:  # the package has its own kinds
            raise InvalidModel(str(error)) from None
    else:
        body = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(body)
    if not function.node:
        raise Unsupported("ONNX does not define it for these types and attributes")
    defaults = {
        key: reader.attribute(attr.default_value)
        for key, attr in schema.attributes.items()
        if attr.default_value.type
    }
    graph = reader.body(function, list(map(bool, inputs)), count, defaults | given)
    return run_region(b, graph, list(filter(None, inputs)))


def _type_message(x: Value) -> bytes:
    from onnx import helper

    shape = dims.plain_shape(x.type.shape)
    return helper.make_tensor_type_proto(DTYPE_CODES[x.dtype], shape).SerializeToString()
