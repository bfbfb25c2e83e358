"""The CPU backend of onert 0.1.0, the runtime of Samsung's ONE."""

from __future__ import annotations

from moco_nb.rewrite import GraphPass, Pass
from moco_nb.targets import emulation
from moco_nb.targets.circle import dtypes, empty_axes, open_sizes, operators
from moco_nb.targets.circle.format import CIRCLE
from moco_nb.targets.circle.refusals import refuse_unloadable
from moco_nb.targets.devices.integers import narrow_integers
from moco_nb.targets.integer_kernels import layer_forms
from moco_nb.targets.low_bit import BlockKernel, LowBitKernels
from moco_nb.targets.profile import Kernel, PassMaker, Profile, Rewrites, workarounds
from moco_nb.targets.profiles.litert import PROFILE as LITERT
from moco_nb.targets.tflite.aliasing import copy_read_outputs, protect_region_operands


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ON_EVERY_DTYPE = _names("RESHAPE SQUEEZE EXPAND_DIMS SHAPE IF WHILE")
_ON_NUMBERS = """EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL ADD SUB MUL NEG CAST
    CONCATENATION SPLIT STRIDED_SLICE DEPTH_TO_SPACE"""
_ON_BYTES = "CONCATENATION DEPTH_TO_SPACE DEQUANTIZE PAD QUANTIZE"
_OPERATORS = {
    "float32": f"""{_ON_NUMBERS} ABS ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
        BROADCAST_TO CONV_2D COS DEPTHWISE_CONV_2D DIV ELU EXP FLOOR FLOOR_MOD FULLY_CONNECTED
        GATHER GELU LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM PACK PAD PADV2 POW
        QUANTIZE RANGE REDUCE_MAX REDUCE_PROD RELU RELU6 RESIZE_BILINEAR REVERSE_V2 ROUND RSQRT
        SELECT_V2 SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQRT SQUARE SQUARED_DIFFERENCE
        SUM TANH TILE TRANSPOSE UNPACK""",
    "int32": f"""{_ON_NUMBERS} ARG_MAX ARG_MIN BROADCAST_TO FLOOR_DIV GATHER MINIMUM PACK RANGE
        REDUCE_MAX REDUCE_PROD SUM TRANSPOSE UNPACK""",
    "int64": f"{_ON_NUMBERS} FLOOR_MOD",
    "bool": "CAST EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL REDUCE_ANY",
    "int8": _ON_BYTES,
    "uint8": f"""{_ON_BYTES} BATCH_TO_SPACE_ND CAST GATHER SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH
        SPLIT TRANSPOSE""",
}
"""By the dtype of their data. Kernels that run but give wrong results are left out."""
_IN_INT8 = _names("""ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE
    EXPAND_DIMS MUL PAD RESHAPE SHAPE SOFTMAX SQUEEZE SUB""")
_IN_UINT8 = _IN_INT8 | _names("""ARG_MAX ARG_MIN BATCH_TO_SPACE_ND FULLY_CONNECTED GATHER LOGISTIC
    MAXIMUM MAX_POOL_2D MEAN MINIMUM SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT TANH TRANSPOSE""")
_HIGHEST_RANK = 6
"""It silently drops the axes past this."""
_UP_TO_RANK_4 = _names("""BATCH_MATMUL BROADCAST_TO SLICE STRIDED_SLICE PAD PADV2 SUM MEAN POW EQUAL
    REDUCE_PROD REDUCE_MAX REDUCE_ANY REDUCE_ALL MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV LESS
    FLOOR_MOD SELECT_V2 NOT_EQUAL LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR""")

# These kernels are set up before dynamic sizes are known.
_STATIC = {"static shapes": lambda m: all(x.is_static for x in (m.inputs[0], *m.graph.inputs))}
_STATIC_IMAGE = _STATIC | {"rank 4": lambda m: m.output.rank == 4}
_CONSTRAINTS = {
    "CONV_2D": {"a single group": lambda m: m.attrs["groups"] == 1},
    "SQUARED_DIFFERENCE": {"an axis": lambda m: m.output.type.shape != ()},
    "GATHER": {"no batch axes": lambda m: not m.attrs["batch_dims"]},
    "STRIDED_SLICE": {"constant bounds": lambda m: all(x.const for x in m.inputs[1:])},
    **dict.fromkeys(["DEPTH_TO_SPACE", "SPACE_TO_DEPTH"], _STATIC),
    **dict.fromkeys(["SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"], _STATIC_IMAGE),
}


def _kernel(operator: str) -> Kernel:
    in_litert = LITERT.kernels[operator]
    listed = frozenset(dtype for dtype, names in _OPERATORS.items() if operator in names.split())
    return in_litert._replace(
        dtypes=dtypes.LOADED if operator in _ON_EVERY_DTYPE else listed,
        max_rank=4 if operator in _UP_TO_RANK_4 else min(in_litert.max_rank, _HIGHEST_RANK),
        constraints={**in_litert.constraints, **_CONSTRAINTS.get(operator, {})},
    )


def _if_wanted(workaround: Pass) -> PassMaker:
    idle = GraphPass(workaround.name, workaround.description, lambda graph, _: graph)
    return lambda profile, _: workaround if profile.wants(workaround.name) else idle


_KERNELS = {name: _kernel(name) for name in _ON_EVERY_DTYPE | _names(" ".join(_OPERATORS.values()))}
_KERNELS["RMS_NORM"] = Kernel(frozenset({"float32"}), max_rank=4, constraints=_STATIC)

# int8 can always borrow a uint8 kernel. Its hybrid convolutions overrun their buffers on a batch
# of two.
_INTEGER = (
    LITERT.integer.without_costs()
    .restricted(lambda operator, dtype: dtype != "int16" and operator in _IN_UINT8)
    ._replace(
        hybrid=(),
        gathers_int8=False,
        layers=layer_forms("int8", "int8") | layer_forms("uint8", "uint8"),
    )
)
_SHARED_WITH_LITERT = _names("""infinity_for_test softmax_of_masked_row nan_for_test
    strided_empty_slice clamp_empty_range copy_early_branch_outputs resize_loop_state_late
    copy_empty_outputs""")
"""Its kernels descend from LiteRT's, so the workarounds for those are kept as a precaution."""

# It cannot load INT4 tensors. These two operators read the block type GGML_Q4_0.
_LOW_BIT = LowBitKernels(
    dense=BlockKernel("FULLY_CONNECTED", ("int4",), (32,), has_bias=False),
    lookup=BlockKernel("GATHER", ("int4",), (32,)),
)

PROFILE = Profile(
    "onert",
    "onert",
    CIRCLE,
    channels_last=True,
    kernels=_KERNELS,
    integer=_INTEGER,
    low_bit=_LOW_BIT,
    rewrites=Rewrites(
        tuning=[narrow_integers],
        late=[dtypes.only_float32],
        quantized=[open_sizes.enter_loops],
        rules=[dtypes.rules, empty_axes.rules, open_sizes.rules, *emulation.RULES],
        final=[
            lambda *_: operators.widen_float16,
            operators.fitting_operators(_IN_UINT8 - _IN_INT8),
            open_sizes.size_inputs_late,
            open_sizes.fit_convolutions,
            _if_wanted(copy_read_outputs),
            protect_region_operands,
            _if_wanted(dtypes.isolate_uint8_casts),
            refuse_unloadable,
        ],
    ),
    fast_forms={
        "lift_to_two_dimensions": "It has no 1-D kernels, and reshapes between layers cancel.",
        "scale_before_relu": "It has no batch normalisation kernel.",
        "rms_normalization": "Its fused kernel is about four times as fast as the parts.",
        "small_power": "POW is slower than a product or a square root.",
    },
    workarounds={name: LITERT.workarounds[name] for name in sorted(_SHARED_WITH_LITERT)}
    | workarounds(
        "onert 0.1.0",
        constant_on_the_right="BATCH_MATMUL fails on a constant left operand.",
        pad_input_as_large_as_kernel="CONV_2D takes such an input for one window, unpadded.",
        keep_reduced_axes="A reduction can drop only an image's height and width, together.",
        dense_as_matrix="FULLY_CONNECTED always gives a matrix, and takes no int8.",
        dequantize_channels="DEQUANTIZE uses the first scale for every channel.",
        quantize_through_other_sign="QUANTIZE makes only uint8 of floats, or changes the sign.",
        overlong_range="RANGE fails where it would be empty.",
        slice_from_outside="STRIDED_SLICE moves a start that lies outside the axis into it.",
        broadcast_to_empty_axis="Arithmetic broadcasts the sizes 0 and 1 to 1.",
        mask_start_of_empty_axis="STRIDED_SLICE finds an element at index 0 of an empty axis.",
        reduce_empty_axis="A reduction over an empty axis crashes.",
        softmax_of_no_rows="SOFTMAX fails on an empty tensor.",
        unsigned_for_computed_sizes="Its int8 convolutions need their sizes beforehand.",
        float_for_computed_sizes="Per-channel convolutions crash without their sizes beforehand.",
        size_inputs_late="A uint8 CONV_2D keeps its first sizes when an input is resized.",
        loop_without_a_turn="A WHILE that makes no turn breaks the next one to run.",
        resize_branch_results_late="IF gives both branches' results the sizes of one.",
        isolate_uint8_casts="Its loader gives a CAST's uint8 tensors another type.",
        copy_shared_operands="It frees IF's and WHILE's operands early, and mixes up constants.",
        copy_read_outputs="It reuses the memory of an output that another operator reads.",
        run_first_signature="Its Python interface runs only a file's first subgraph.",
        hide_dynamic_inner_tensors="With dynamic shapes it frees even an output tensor early.",
    ),
)
