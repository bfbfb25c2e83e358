"""The ONNX dialect.

An op is named by its op_type, after "domain." outside the default domain. Attributes are plain
Python, and `opset` is the model's version of the op's domain. A subgraph is a closed region, in
the order then, else for If. The outer values that a node's regions use are the node's last
`captures` inputs, and the last inputs of each region.
"""

from moco_nb.ir import Dialect

onnx = Dialect("onnx")
