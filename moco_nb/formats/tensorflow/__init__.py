"""TensorFlow's files: graphs, op signatures, tensors and checkpoints."""

from pathlib import Path

from moco_nb.formats.protos import Schema

SCHEMA = Schema(Path(__file__).with_name("messages.binpb"))
TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
"""The end of a checkpoint's index."""
