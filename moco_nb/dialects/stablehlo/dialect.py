"""StableHLO's ops, as in its specification, for JAX's programs and for TFLite's files alike.

Dimension numbers are spread into attributes of their own, named as in TFLite's schema, and a list
of pairs is flat. A custom call is named after its target. The outer values that a node's regions
use are the node's last inputs, and the last inputs of each region.
"""

from moco_nb.ir import Dialect

_HARMLESS = {
    # These allow a kernel to be less exact, or promise it something about its operands.
    "precision_config", "result_accuracy", "algorithm", "indices_are_sorted", "unique_indices",
    "known_expanding_dimensions", "known_nonexpanding_dimensions",
    # Our sort is always stable, and the operands' dtype says how they compare.
    "is_stable", "compare_type",
}  # fmt: skip
SHAPED = "reshape", "broadcast_in_dim", "iota"
"""The ops that take their shape from the type of their result."""

stablehlo = Dialect("stablehlo", lambda op_name, attribute, attrs: attribute in _HARMLESS)
