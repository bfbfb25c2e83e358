"""TensorFlow's ops, by their names in a GraphDef."""

from moco_nb.ir import Dialect

tf = Dialect("tf")
