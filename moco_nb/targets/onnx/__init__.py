"""From Canonical to ONNX's operators."""
