"""The CPU backend of onert, the runtime of Samsung's ONE.

ONE's compilers read the same files and take more than onert does. So what onert cannot run in any
form is written as LiteRT would take it, and the result says so.
"""

from __future__ import annotations

from moco_nb.targets.circle.format import CIRCLE
from moco_nb.targets.circle.kernels import INTEGER_KERNELS
from moco_nb.targets.profile import Constraint, Kernel, Profile, workarounds
from moco_nb.targets.profiles.litert import PROFILE as LITERT

_ON_ANY_DTYPE = "RESHAPE SQUEEZE EXPAND_DIMS SHAPE IF WHILE"
_ON_NUMBERS = """EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL ADD SUB MUL NEG CAST
    CONCATENATION SPLIT STRIDED_SLICE DEPTH_TO_SPACE"""
_OPERATORS = {
    "float32": f"""{_ON_NUMBERS} ABS ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
        BROADCAST_TO CONV_2D COS DEPTHWISE_CONV_2D DIV ELU EXP FLOOR FLOOR_MOD FULLY_CONNECTED
        GATHER GELU LEAKY_RELU LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM PACK PAD PADV2 POW
        QUANTIZE RANGE REDUCE_MAX REDUCE_PROD RELU RELU6 RESIZE_BILINEAR REVERSE_V2 ROUND RSQRT
        SELECT_V2 SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQRT SQUARE SQUARED_DIFFERENCE
        SUM TANH TILE TRANSPOSE UNPACK""",
    "int32": f"""{_ON_NUMBERS} ARG_MAX ARG_MIN BROADCAST_TO FLOOR_DIV GATHER MINIMUM PACK RANGE
        REDUCE_PROD TRANSPOSE UNPACK""",
    "int64": f"{_ON_NUMBERS} FLOOR_MOD",
    "bool": "CAST EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL REDUCE_ANY",
    "int8": "CONCATENATION DEPTH_TO_SPACE PAD",
    "uint8": """BATCH_TO_SPACE_ND CAST CONCATENATION DEPTH_TO_SPACE GATHER PAD SLICE
        SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT TRANSPOSE""",
}
"""By the dtype of their data. Kernels that run but give wrong results are left out."""
_ALWAYS_REWRITTEN = """ATAN2 CEIL CONV_3D CONV_3D_TRANSPOSE FILL GATHER_ND HARD_SWISH LOG_SOFTMAX
    LOCAL_RESPONSE_NORMALIZATION MIRROR_PAD PRELU RESIZE_NEAREST_NEIGHBOR SIGN SPLIT_V
    TRANSPOSE_CONV"""
"""Operators that it lacks, and that have another form in every dtype."""
_UP_TO_RANK_4 = """BATCH_MATMUL BROADCAST_TO SLICE STRIDED_SLICE PAD PADV2 SUM MEAN REDUCE_PROD
    REDUCE_MAX REDUCE_ANY REDUCE_ALL MAXIMUM MINIMUM SQUARED_DIFFERENCE POW FLOOR_DIV FLOOR_MOD
    SELECT_V2 EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_OR"""

# These kernels are set up before dynamic sizes are known.
_STATIC_MODEL = Constraint(
    "static shapes", lambda m: all(x.is_static for x in (m.inputs[0], *m.graph.inputs))
)
_IMAGE = Constraint("rank 4", lambda m: m.output.rank == 4)
_CONSTRAINTS = {
    "BATCH_MATMUL": (
        Constraint(
            "a constant to be on the right",
            lambda m: bool(m.inputs[1].const or not m.inputs[0].const),
        ),
    ),
    "CONV_2D": (Constraint("a single group", lambda m: m.attrs["groups"] == 1),),
    "GATHER": (Constraint("no batch axes", lambda m: not m.attrs["batch_dims"]),),
    "STRIDED_SLICE": (Constraint("constant bounds", lambda m: all(x.const for x in m.inputs[1:])),),
    "DEPTH_TO_SPACE": (_STATIC_MODEL,),
    "SPACE_TO_DEPTH": (_STATIC_MODEL,),
    "SPACE_TO_BATCH_ND": (_STATIC_MODEL, _IMAGE),
    "BATCH_TO_SPACE_ND": (_STATIC_MODEL, _IMAGE),
}


def _kernel(operator: str, in_litert: Kernel) -> Kernel:
    dtypes = frozenset(dtype for dtype, names in _OPERATORS.items() if operator in names.split())
    return in_litert._replace(
        dtypes=in_litert.dtypes if operator in _ON_ANY_DTYPE.split() else dtypes,
        fallback_dtypes=in_litert.dtypes,
        max_rank=4 if operator in _UP_TO_RANK_4.split() else in_litert.max_rank,
        constraints=in_litert.constraints + _CONSTRAINTS.get(operator, ()),
    )


PROFILE = Profile(
    "onert",
    "0.1.0",
    CIRCLE,
    channels_last=True,
    has_fallback=True,
    kernels={
        operator: _kernel(operator, kernel)
        for operator, kernel in LITERT.kernels.items()
        if operator not in _ALWAYS_REWRITTEN.split()
    },
    integer=INTEGER_KERNELS,
    fast_forms={
        "lift_to_two_dimensions": "It has no 1-D kernels, and reshapes between layers cancel.",
        "scale_before_relu": "It has no batch normalisation kernel.",
        "small_power": "POW is slower than a product or a square root.",
    },
    workarounds=workarounds("onert 0.1.0"),
)
