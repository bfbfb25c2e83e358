"""TensorFlow's ops: `dialect` holds them, and `lower` takes them to Canonical."""
