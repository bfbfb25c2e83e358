"""What the CPU backend of onert can run."""

from __future__ import annotations

from moco_nb.errors import Unsupported
from moco_nb.ir import Graph, Node, dims
from moco_nb.rewrite import GraphPass, Log
from moco_nb.targets.tflite.quantized import LITERT, Kernels

_VIEWS = "RESHAPE SQUEEZE EXPAND_DIMS SHAPE"
_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
_INTEGERS = f"{_VIEWS} {_COMPARISONS} ADD SUB MUL NEG CAST CONCATENATION SPLIT STRIDED_SLICE"
_QUANTIZED = (
    f"{_VIEWS} ADD SUB MUL CONV_2D DEPTHWISE_CONV_2D AVERAGE_POOL_2D SOFTMAX PAD CONCATENATION "
    "DEPTH_TO_SPACE QUANTIZE DEQUANTIZE"
)
_NAMES = {
    "float32": (
        f"{_INTEGERS} {_QUANTIZED} ABS ADD_N ARG_MAX ARG_MIN BATCH_MATMUL BATCH_TO_SPACE_ND "
        "BROADCAST_TO COS DIV ELU EXP FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GELU "
        "L2_NORMALIZATION LEAKY_RELU LOG LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM "
        "PACK PADV2 POW RANGE REDUCE_MAX REDUCE_PROD RELU RELU6 RESIZE_BILINEAR REVERSE_V2 ROUND "
        "RSQRT SELECT_V2 SIN SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQRT SQUARE SQUARED_DIFFERENCE "
        "SUM TANH TILE TRANSPOSE UNPACK"
    ),
    "int32": (
        f"{_INTEGERS} ARG_MAX ARG_MIN BROADCAST_TO DEPTH_TO_SPACE FLOOR_DIV GATHER MINIMUM PACK "
        "RANGE REDUCE_PROD TRANSPOSE UNPACK"
    ),
    "int64": f"{_INTEGERS} DEPTH_TO_SPACE FLOOR_MOD",
    "bool": (
        f"{_VIEWS} CAST EQUAL NOT_EQUAL LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL REDUCE_ANY"
    ),
    "int8": _QUANTIZED,
    "uint8": (
        f"{_QUANTIZED} ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CAST FULLY_CONNECTED GATHER LOGISTIC "
        "MAXIMUM MAX_POOL_2D MEAN MINIMUM SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT TANH "
        "TRANSPOSE"
    ),
}
_KERNELS = {dtype: frozenset(names.split()) for dtype, names in _NAMES.items()}
"""By the dtype of the operator's data. Kernels that run but give wrong results are left out."""
_CAST_TO = "float32", "int32", "int64", "bool", "uint8"
_HIGHEST_RANK = 6
_DATA_POSITIONS = {"SPLIT": 1, "SELECT_V2": 1, "FILL": 1}


def _has(op_name: str, dtype: str) -> bool:
    return op_name in _KERNELS.get(dtype, ())


def data_dtype(node: Node) -> str:
    data = node.inputs[_DATA_POSITIONS.get(node.op.name, 0) :][:1]
    return data[0].type.dtype or "unknown" if data and data[0] else "unknown"


def is_only_unsigned(op_name: str) -> bool:
    return _has(op_name, "uint8") and not _has(op_name, "int8")


def _has_open_control_flow(graph: Graph) -> bool:
    """onert frees such a loop's tensors too early, and cuts such a branch's results short."""
    owners = (node for node in graph.walk() if node.regions)
    return not all(value.is_static for node in owners for value in (*node.inputs, *node.outputs))


def declares_open_outputs(graph: Graph) -> bool:
    """onert fails on an open output whose size it learns only while running. With open control
    flow, that is better than the wrong result that it would give."""
    return _has_static_shapes(graph) or _has_open_control_flow(graph)


def _has_static_shapes(graph: Graph) -> bool:
    """Whether every size follows from the inputs' without running anything."""
    sizes = [size for value in graph.outputs for size in value.type.shape or ()]
    return all(map(dims.knowledge, sizes)) and all(op.name != "SHAPE" for op in graph.ops)


def _is_int8_convolution(node: Node) -> bool:
    return node.op.name.endswith("CONV_2D") and data_dtype(node) == "int8"


def has_kernel(node: Node) -> bool:
    if node.op.name == "CAST" and node.output.type.dtype not in _CAST_TO:
        return False
    return node.op.name in ("IF", "WHILE") or _has(node.op.name, data_dtype(node))


INTEGER_KERNELS = Kernels(
    {
        # int8 can always borrow a uint8 kernel. onert has none for int16, but ONE's compilers do.
        name: [dtype for dtype in dtypes if _has(name, "uint8") or dtype == "int16"]
        for name, dtypes in LITERT.dtypes.items()
    },
    LITERT.requantizes,
    hybrid=(),  # onert's hybrid convolutions overrun their buffers on a batch of two
)


def _why_wrong(node: Node) -> str | None:
    """What onert would run without complaint, and get wrong."""
    shapes = [value.type.shape or () for value in (*node.inputs, *node.outputs) if value]
    if max(map(len, shapes)) > _HIGHEST_RANK:
        return f"onert drops the axes past the first {_HIGHEST_RANK}"
    sizes = (size for value in node.outputs for size in value.type.shape or ())
    if node.op.name == "IF" and not all(map(dims.knowledge, sizes)):
        return "its results' sizes depend on the branch, and onert would cut them short"
    return None


def _with_wrong_nodes_refused(graph: Graph) -> Graph:
    def checked(node: Node) -> Node:
        if not node.blocker and (reason := _why_wrong(node)):
            return node.replace(blocker=Unsupported(reason))
        regions = tuple(map(_with_wrong_nodes_refused, node.regions))
        return node if regions == node.regions else node.replace(regions=regions)

    nodes = tuple(map(checked, graph.nodes))
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes)


def _report_missing_kernels(graph: Graph, log: Log) -> Graph:
    written = (node for node in graph.walk() if not node.op.is_canonical and not node.blocker)
    missing = {f"{n.op.name} of {data_dtype(n)}" for n in written if not has_kernel(n)}
    if not _has_static_shapes(graph) and any(map(_is_int8_convolution, graph.walk())):
        missing.add("int8 convolutions whose sizes are computed")
    if _has_open_control_flow(graph):
        missing.add("loops and branches on open sizes")
    if listed := ", ".join(sorted(missing)):
        log.notes.append(f"The file is valid Circle, but onert has no CPU kernel for {listed}.")
    return _with_wrong_nodes_refused(graph)


report_missing_kernels = GraphPass(
    "report_missing_kernels", "Lists the operators that onert cannot run.", _report_missing_kernels
)
