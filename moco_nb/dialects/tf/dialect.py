"""The TensorFlow dialect, whose ops and attributes are named as in a GraphDef."""

from __future__ import annotations

from functools import cache

from moco_nb.formats.tensorflow.signatures import signature_of
from moco_nb.ir import Dialect
from moco_nb.ir.op import Attrs

_HARMLESS = {
    # These choose how or where a kernel runs, and not what it computes.
    "use_cudnn_on_gpu", "use_locking", "parallel_iterations", "a_is_sparse", "b_is_sparse",
    "allowed_devices", "partial_pivoting",
    # These matter only to the gradient.
    "grad_a", "grad_b", "grad_x", "grad_y", "sparse_gradient",
    # These only make the op fail on inputs that are not valid, or restate its results' shapes.
    "validate_indices", "validate_shape", "clear_after_read", "identical_element_shapes",
    "output_shapes",
    # The importer has made regions of these, or adds them for the lowerings that need them.
    "body", "cond", "branches", "then_branch", "else_branch", "frame_name", "is_constant",
    "is_range", "concatenated",
    # These are the usual names of operands' dtypes and counts, for the ops that have no OpDef here.
    "T", "N", "dtype", "num_args",
}  # fmt: skip


@cache
def _implied(op_name: str) -> frozenset[str]:
    """The attributes that give the dtypes and counts of an op's inputs and outputs.

    The inputs have their own, and the results of a lowering are checked against the outputs'.
    """
    signature = signature_of(op_name)
    arguments = (*signature.inputs, *signature.outputs) if signature else ()
    return frozenset(key for a in arguments for key in (a.dtype_attr, a.count_attr, a.dtypes_attr))


def _is_harmless(op_name: str, attribute: str, attrs: Attrs) -> bool:
    """An attribute at its default is harmless too, and so is a private one, which starts with _.

    One that no OpDef here declares is a custom op's, or a newer TensorFlow's. It is harmless if it
    is empty, or if it is named like a dtype, as Tidx and Tout are.
    """
    if attribute in _HARMLESS or attribute in _implied(op_name) or attribute.startswith("_"):
        return True
    signature, value = signature_of(op_name), attrs[attribute]
    if signature and attribute in signature.kinds:
        return attribute in signature.defaults and signature.defaults[attribute] == value
    return isinstance(value, str | tuple) and (not value or attribute.startswith("T"))


tf = Dialect("tf", _is_harmless)
