"""The ONNX dialect: `dialect` holds its ops, and `lower` takes them to Canonical."""

from moco_nb.dialects.onnx.dialect import onnx as onnx
