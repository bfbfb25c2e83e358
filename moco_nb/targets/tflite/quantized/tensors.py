"""Moved to `fusion`."""

from moco_nb.targets.tflite.quantized.fusion import (
    dequantized,
    is_activation,
    is_alike,
    quantization_of,
    quantized,
)

__all__ = ["dequantized", "is_activation", "is_alike", "quantization_of", "quantized"]
