"""Moved to `fusion`."""

from moco_nb.targets.tflite.quantized.fusion import LAYERS

__all__ = ["LAYERS"]
