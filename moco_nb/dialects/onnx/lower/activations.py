from moco_nb.dialects.onnx.lower.elementwise import *  # noqa: F403
