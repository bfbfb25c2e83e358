"""What each of TFLite Micro's reference kernels takes from the arena, in a 64-bit build."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import byte_count

ALIGNMENT = 16
"""Every tensor, and all that a kernel allocates, starts at a multiple of this."""
TENSOR_STRUCT, NODE_STRUCT = 24, 64
"""What the interpreter keeps for each tensor and for each operator."""


def _by_operator(table: dict[str, int]) -> dict[str, int]:
    return {name: size for names, size in table.items() for name in names.split()}


_OPTIONS = _by_operator(
    {
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL": 1,
        "CUMSUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": 2,
        "BATCH_MATMUL": 3,
        "ARG_MAX ARG_MIN CALL_ONCE DEPTH_TO_SPACE DIV L2_NORMALIZATION LEAKY_RELU MIRROR_PAD": 4,
        "MUL SHAPE SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V": 4,
        "ADD CAST CONCATENATION GATHER IF PACK SUB UNPACK WHILE": 8,
        "SVDF": 12,
        "UNIDIRECTIONAL_SEQUENCE_LSTM VAR_HANDLE": 16,
        "TRANSPOSE_CONV": 20,
        "STRIDED_SLICE": 24,
        "CONV_2D DEPTHWISE_CONV_2D": 28,
        "FULLY_CONNECTED": 32,
        "RESHAPE SQUEEZE": 36,
        "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": 40,
    }
)
"""The size of each operator's parsed options."""
_OP_DATA = _by_operator(
    {
        "SELECT_V2": 1,
        "ASSIGN_VARIABLE L2_NORMALIZATION SPACE_TO_BATCH_ND VAR_HANDLE": 4,
        "CALL_ONCE IF RELU6 WHILE": 8,
        "LOGISTIC TANH": 16,
        "HARD_SWISH MIRROR_PAD": 20,
        "LEAKY_RELU": 24,
        "ABS DIV PRELU RELU RSQRT": 28,
        "AVERAGE_POOL_2D BATCH_MATMUL DEQUANTIZE MAX_POOL_2D QUANTIZE": 32,
        "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL": 32,
        "MUL SVDF": 36,
        "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL": 44,
        "SUB": 52,
        "PAD PADV2": 56,
        "ADD": 60,
        "FULLY_CONNECTED": 72,
        "CONCATENATION CONV_2D DEPTHWISE_CONV_2D SOFTMAX": 80,
        "STRIDED_SLICE": 84,
        "TRANSPOSE_CONV": 88,
        DETECTION: 112,
        "SQUARED_DIFFERENCE": 112,
        "ELU": 256,
        "UNIDIRECTIONAL_SEQUENCE_LSTM": 688,
    }
)
"""The size of the struct that each kernel keeps, whatever its operands."""
_INTEGER_OP_DATA = {"ADD_N": 40, "BATCH_MATMUL": 28, "CUMSUM": 36, "LOG_SOFTMAX": 40}
_CONVOLUTIONS = "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"
_REDUCTIONS = "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL"
_SHAPE_WRITERS = (
    "BATCH_MATMUL", "DEPTH_TO_SPACE", "EMBEDDING_LOOKUP", "GATHER", "GATHER_ND", "L2_POOL_2D",
    "SPACE_TO_DEPTH",
)  # fmt: skip
"""These kernels keep a copy of their result's shape."""
_SOFTMAX_TABLE = 2 * 513


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    """The size, rounded up to a multiple of the alignment."""
    return size + -size % alignment


def elements(value: Value) -> int:
    """The number of elements of a tensor whose shape is fixed."""
    return value.type.size or 0


def kernel_name(node: Node) -> str:
    """The operator's name, or a custom operator's code."""
    return str(node.attrs.get("custom_code", node.op.name))


def detection_options(node: Node) -> dict[str, Any]:
    """The options of a `DETECTION` operator. Like the kernel, it reads a missing count as 0."""
    from moco_nb.formats.flexbuffer import options_of  # It is slow to import.

    options = options_of(bytes(node.attrs.get("custom_options") or b""))
    counts = "max_detections", "max_classes_per_detection", "num_classes"
    return options | {name: int(options.get(name, 0)) for name in counts}


def uncounted(graph: Graph) -> str:
    """Says which kernels take memory of their own that the arena's size leaves out, if any do."""
    codes = {kernel_name(node) for node in graph.walk() if node.op.name == "CUSTOM"} - {DETECTION}
    names = ", ".join(map(repr, sorted(codes)))
    return names and (
        f"The arena's size leaves out what the custom kernels allocate for themselves: {names}. "
        "Start with a larger arena, and read the interpreter's arena_used_bytes()."
    )


def options_size(node: Node) -> tuple[int, int]:
    """The size and the alignment of the operator's parsed options."""
    size = _OPTIONS.get(node.op.name, 0)
    has_pointer = node.op.name in ("FULLY_CONNECTED", "VAR_HANDLE")
    return size, 8 if has_pointer else 1 if size < 4 else 4


def multiplier_bytes(node: Node) -> int:
    """A layer's multiplier and shift for each channel. Even a float convolution reserves them."""
    if node.op.name in _CONVOLUTIONS:
        return 2 * aligned(4 * node.output.static_dim(-1))
    if node.op.name == "FULLY_CONNECTED" and (quantization := node.inputs[1].type.quantization):
        return 2 * aligned(4 * quantization.scales.size) if quantization.scales.size > 1 else 0
    return 0


def op_data_size(node: Node) -> int:
    """The struct that the kernel allocates before it has seen its operands."""
    return _OP_DATA.get(kernel_name(node), 0)


def prepared_sizes(node: Node) -> list[int]:
    """What the kernel keeps once it has seen its operands, apart from multipliers."""
    name = node.op.name
    sizes = [16] if name == "EMBEDDING_LOOKUP" else []
    if name in _INTEGER_OP_DATA and node.inputs[0].dtype in ("int8", "int16"):
        sizes.append(_INTEGER_OP_DATA[name])
    if name in _SHAPE_WRITERS:
        sizes.append(4 + 4 * node.output.rank)
    if name == "SOFTMAX" and node.output.dtype == node.inputs[0].dtype == "int16":
        sizes += [_SOFTMAX_TABLE] * 2
    if name == "BATCH_MATMUL":
        transposed = bool(node.attrs.get("adj_x")), not node.attrs.get("adj_y")
        for x in (x for x, is_copied in zip(node.inputs, transposed) if is_copied):
            sizes += TENSOR_STRUCT, 4 + 4 * x.rank, x.type.nbytes
    return sizes


def persistent_bytes(node: Node) -> int:
    """About what one more such operator adds to the arena for good, with its results' structs."""
    structs = NODE_STRUCT + options_size(node)[0] + TENSOR_STRUCT * len(node.outputs)
    data = sum(map(aligned, (op_data_size(node), *prepared_sizes(node))))
    return structs + data + multiplier_bytes(node)


def looked_up(node: Node) -> list[Value]:
    """The tensors that the kernel may unpack while it is prepared, once for each time it does."""
    if node.regions:
        return []
    tensors = [value for value in (*node.inputs, *node.outputs) if value]
    if node.op.name in ("FULLY_CONNECTED", "UNIDIRECTIONAL_SEQUENCE_LSTM"):
        return tensors
    # No kernel unpacks a tensor more than twice, and a join only its first part and its result.
    return tensors + ([tensors[0], tensors[-1]] if node.op.name == "CONCATENATION" else tensors)


def scratch_sizes(node: Node) -> list[int]:
    """The buffers that the kernel needs only while it runs, in the order that it asks for them."""
    name, inputs = kernel_name(node), node.inputs
    if name == DETECTION:
        return _detection_scratch(node)
    if name in _REDUCTIONS:
        has_sums = name in ("MEAN", "SUM") and inputs[0].dtype in ("int8", "int16")
        indices = [4 * inputs[0].rank, 4 * elements(inputs[1])]
        return [4 * elements(node.output)] * has_sums + indices
    if name in (*_CONVOLUTIONS, "FULLY_CONNECTED"):
        return _layer_scratch(node)
    if name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        return [inputs[19].type.nbytes] * 4
    if name == "SVDF":
        filters = 4 * inputs[0].static_dim(0) * inputs[1].static_dim(0)
        return [filters, 4 * elements(node.output)] if inputs[0].dtype == "int8" else [filters]
    if name == "MIRROR_PAD":
        return [4 * node.output.rank] * 2
    return [8 * len(inputs)] if name == "ADD_N" else []


def _detection_scratch(node: Node) -> list[int]:
    """It keeps a flag and several lists of 4-byte numbers for each box."""
    options, boxes = detection_options(node), node.inputs[0].static_dim(1)
    scores = node.inputs[1].static_dim(-1)
    most, classes = options["max_detections"], options["num_classes"]
    numbers = 4, scores, 1, 1, most, most, 1, most, max(classes, most), min(boxes, most)
    return [boxes, *[4 * boxes * count for count in numbers]]


def _layer_scratch(node: Node) -> list[int]:
    weights, sizes = node.inputs[1], list[int]()
    if weights.dtype == "int4":
        sizes.append(elements(weights))
    if node.op.name == "TRANSPOSE_CONV" and node.output.dtype in ("int8", "int16"):
        sums = "int32" if node.output.dtype == "int8" else "int64"
        sizes.append(byte_count(sums, elements(node.output)))
        bias = node.inputs[3] if len(node.inputs) > 3 else None
        sizes += [8 * elements(bias)] if bias and bias.dtype == "int16" else []
    return sizes
