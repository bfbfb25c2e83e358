from moco_nb.dialects.onnx.lower.windows import *  # noqa: F403
