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
    # The importer has made regions of these.
    "body", "cond", "branches", "then_branch", "else_branch", "frame_name", "is_constant",
    # These are the usual names of operands' dtypes and counts, for the ops that have no OpDef here.
    "T", "N", "Tindices", "dtype", "num_args",
}  # fmt: skip
_HARMLESS_IN = {
    # These say what to log and where. The op passes its input on, or has no output.
    "Assert CheckNumerics CheckNumericsV2 PreventGradient Print PrintV2": (
        "message summarize first_n end output_stream"
    ),
    "Copy CopyHost DebugIdentity DebugIdentityV2 DebugIdentityV3": """tensor_name device_name
        debug_ops_spec debug_urls gated_grpc io_index io_of_node is_input op_name output_slot
        circular_buffer_size tensor_debug_mode tfdbg_context_id tfdbg_run_id""",
    # These place a tensor on devices.
    "XlaSharding": "sharding unspecified_dims",
    # These identify and describe a resource, which the importer has already followed.
    "VarHandleOp Variable VariableV2": "container shared_name debug_name shape",
    "TensorArrayV3": "tensor_array_name",
    # These restate what the operands are, and TensorFlow fails if they do not agree.
    "AccumulateNV2 ParallelConcat PlaceholderWithDefault": "shape",
    "TensorListStack TensorListConcatLists": "num_elements element_dtype",
    # Its operand says where each maximum was, so the kernel does not look at the window.
    "MaxPoolGradWithArgmax": "ksize strides padding",
    # The kernels do not read these.
    "QuantizedMatMul": "Tactivation",
    "UniformDequantize": "quantization_min_val quantization_max_val",
    # Where these are false the order or the content is unspecified, so sorting or zeros will do.
    "TopK TopKV2 Empty": "sorted init",
    # Dropout is refused where it is active, so its seeds are never used.
    "CudnnRNN CudnnRNNV2 CudnnRNNV3": "seed seed2",
    # The packed parameters are opaque. The CudnnRNN that reads them has the same attributes.
    "CudnnRNNCanonicalToParams CudnnRNNCanonicalToParamsV2": (
        "rnn_mode input_mode direction dropout num_proj seed seed2"
    ),
}


@cache
def _implied(op_name: str) -> frozenset[str]:
    """The attributes that give the dtypes and counts of an op's inputs and outputs.

    The inputs have their own, and the results of a lowering are checked against the outputs'.
    """
    signature = signature_of(op_name)
    arguments = (*signature.inputs, *signature.outputs) if signature else ()
    return frozenset(
        name for a in arguments for name in (a.dtype_attr, a.count_attr, a.dtypes_attr)
    )


def _is_harmless(op_name: str, attribute: str, attrs: Attrs) -> bool:
    """An attribute at its default is harmless too, and so is one that the importer has added."""
    if attribute in _HARMLESS or attribute in _implied(op_name) or attribute.startswith("_"):
        return True
    defaults = signature.defaults if (signature := signature_of(op_name)) else {}
    return attribute in defaults and defaults[attribute] == attrs[attribute]


tf = Dialect("tf", _is_harmless)
for _ops, _attributes in _HARMLESS_IN.items():
    for _op in _ops.split():
        tf[_op].harmless.update(_attributes.split())
