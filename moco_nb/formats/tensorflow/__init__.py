"""TensorFlow's files: graphs, op signatures, tensors and checkpoints."""

from pathlib import Path

from moco_nb.formats.protos import Schema

SCHEMA = Schema(Path(__file__).with_name("messages.binpb"))
