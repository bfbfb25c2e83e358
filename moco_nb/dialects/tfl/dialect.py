"""TFLite's operators, named as in its schema.

Inputs are in the file's order. Attributes are the fields of the operator's options, with enums as
their names and tensor types as dtypes. Subgraphs are regions. A custom operator is "CUSTOM", with
the attributes `custom_code` and `custom_options`.
"""

from moco_nb.ir import Dialect

tfl = Dialect("tfl")
