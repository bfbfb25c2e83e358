from moco_nb.dialects.onnx.lower.reductions import *  # noqa: F403
