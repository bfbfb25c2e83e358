"""Takes Canonical graphs to a runtime's operators and writes them, as its profile directs."""

from __future__ import annotations

from moco_nb import collector
from moco_nb.errors import Unsupported
from moco_nb.ir import Node
from moco_nb.ir.dtypes import SUB_BYTE
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Pass
from moco_nb.targets.integer_notes import note_float_operators
from moco_nb.targets.profile import NO_KERNEL, Profile

PROFILE_MODULES = {
    ("tflite", "cpu"): "moco_nb.targets.profiles.litert",
    ("tflite", "gpu"): "moco_nb.targets.profiles.litert_gpu",
    ("tflite", "micro"): "moco_nb.targets.profiles.tflite_micro",
    ("tflite", "npu"): "moco_nb.targets.profiles.ethos_u",
    ("circle", "cpu"): "moco_nb.targets.profiles.onert",
    ("circle", "npu"): "moco_nb.targets.profiles.one_compiler",
    ("onnx", "cpu"): "moco_nb.targets.profiles.onnxruntime",
}
"""By `to=` and `device=`, the module that defines the profile. Only the one in use is imported."""
_DATA_IS_SECOND = "SPLIT SELECT_V2 FILL SCATTER_ND TRANSPOSE_CONV CONV_3D_TRANSPOSE Where Loop"
"""The operators whose first operand is an axis, a shape, an index or a mask."""


def profile_for(options: Options) -> Profile:
    """The profile of the runtime that a conversion with these options is for."""
    profile: Profile = collector.imported(PROFILE_MODULES[options.to, options.device]).PROFILE
    return profile


def final_passes(profile: Profile, options: Options, has_state: bool) -> list[Pass]:
    """The format's passes, and then those that report on the graph that will be written."""
    passes = [make(profile, options) for make in profile.rewrites.quantized]
    passes += profile.format.passes(profile, options)
    passes += [make(profile, options) for make in profile.rewrites.final]
    if has_state and options.to == "tflite":
        from moco_nb.targets.tflite.variables import keep_state_inside

        passes.append(keep_state_inside(options))
    if profile.screen:
        from moco_nb.targets.screening import screen_for_device

        passes.append(screen_for_device(profile.screen, options))
    elif not profile.has_every_operator:
        passes.append(report_missing_kernels(profile))
    return [*passes, note_float_operators(profile.integer_for(options))]


def report_missing_kernels(profile: Profile) -> GraphPass:
    """The pass that refuses each operator which the runtime cannot run."""

    def checked(node: Node) -> Node:
        if node.blocker or node.op.dialect not in profile.format.dialect_names:
            return node
        reason = _why_too_many_axes(node, profile)
        if not reason and node.op.name != "CUSTOM" and (dtype := _missing_dtype(node, profile)):
            reason = f"{profile.runtime} has no kernel for {node.op.name} in {dtype}"
        return node.replace(blocker=Unsupported(reason)) if reason else node

    description = "Finds what the runtime cannot run."
    return GraphPass("report_missing_kernels", description, lambda g, _: g.map_nodes(checked))


def _why_too_many_axes(node: Node, profile: Profile) -> str | None:
    limit = profile.kernels.get(node.op.name, NO_KERNEL).max_rank
    rank = max(len(value.type.shape or ()) for value in (*node.inputs, *node.outputs) if value)
    return f"{profile.runtime}'s {node.op.name} stops at rank {limit}" if rank > limit else None


def _missing_dtype(node: Node, profile: Profile) -> str | None:
    """The dtype of the node's data, or of a cast's result, if the runtime has no kernel for it."""
    operator = node.op.name
    first = int(operator in _DATA_IS_SECOND.split())
    data = [value for value in node.inputs[first : first + 1] if value]
    for value in [*data, *node.outputs] if operator in ("CAST", "Cast") else data or node.outputs:
        dtype = value.type.dtype or "unknown"
        is_quantized = value.type.quantization and profile.has_integer_kernel(operator, dtype)
        is_low_bit = value.const and dtype in SUB_BYTE  # Only a kernel that takes it is given it.
        if not (is_quantized or is_low_bit or profile.has_kernel(operator, dtype)):
            return dtype
    return None
