"""ONNX's ops: `lower` takes them to Canonical and `legalize` makes them from it."""
