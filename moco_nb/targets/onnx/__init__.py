"""From Canonical to ONNX's operators."""

from moco_nb.targets.onnx.opsets import DEFAULT_OPSET as DEFAULT_OPSET
from moco_nb.targets.onnx.opsets import OPSETS as OPSETS
