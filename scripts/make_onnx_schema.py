"""Regenerates the messages that let moco_nb read and write models without the onnx package.

python -m scripts.make_onnx_schema
"""

from pathlib import Path

import onnx

from scripts.descriptors import trimmed

PATH = Path(__file__).parents[1] / "moco_nb" / "formats" / "onnx" / "messages.binpb"


def messages() -> bytes:
    return trimmed([onnx.ModelProto.DESCRIPTOR], ["onnx.ModelProto.training_info"])


if __name__ == "__main__":
    PATH.write_bytes(messages())
