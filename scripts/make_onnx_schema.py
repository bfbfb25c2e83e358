"""Regenerates the messages that let moco_nb read and write models without the onnx package.

python -m scripts.make_onnx_schema
"""

import json
from pathlib import Path

import onnx

from scripts.descriptors import trimmed

FOLDER = Path(__file__).parents[1] / "moco_nb" / "formats" / "onnx"


def attribute_types() -> bytes:
    """For each name of an attribute, the types that it has in any op."""
    fused_gemm = ("activation_alpha", "activation_beta")
    types = {name: {onnx.AttributeProto.FLOAT} for name in fused_gemm}
    types["bias"] = {onnx.AttributeProto.FLOATS}  # of ImageScaler, which only runtimes still know
    for schema in onnx.defs.get_all_schemas_with_history():
        for name, attribute in schema.attributes.items():
            types.setdefault(name, set()).add(int(attribute.type))
    return json.dumps({name: sorted(types[name]) for name in sorted(types)}).encode() + b"\n"


def files() -> dict[Path, bytes]:
    messages = trimmed([onnx.ModelProto.DESCRIPTOR], ["onnx.ModelProto.training_info"])
    return {FOLDER / "messages.binpb": messages, FOLDER / "attributes.json": attribute_types()}


if __name__ == "__main__":
    for path, content in files().items():
        path.write_bytes(content)
