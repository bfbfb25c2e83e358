"""onnxruntime's ops on blockwise weights of 2, 4 or 8 bits."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.registry import normal_axis, require
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.quantization import dequantize
from moco_nb.errors import Unsupported
from moco_nb.formats.packing import unpacked
from moco_nb.ir import Value


def _unpacked(b: Builder, data: Value, bits: int, length: int | None = None) -> Value:
    """The integers that are packed along the last axis of `data`, less any past `length`."""
    require(data.dtype == "uint8" and bits in (2, 4, 8), f"{data.dtype} cannot hold {bits} bits")
    shape = (*data.static_shape[:-1], data.static_dim(-1) * 8 // bits)
    if bits == 8:
        integers = data
    elif data.const:
        integers = Value.constant(unpacked(data.const, f"uint{bits}", shape), data.name)
    else:
        digits = b.unsqueeze(b.cast(data, "int32"), [-1]) // [2**n for n in range(0, 8, bits)]
        integers = b.reshape(digits % 2**bits, shape)
    if length is None or length == shape[-1]:
        return integers
    require(0 <= length < shape[-1], f"a row of {shape[-1]} integers cannot hold {length}")
    return b.slice_axis(integers, -1, 0, length)


@onnx.op("com.microsoft.MatMulNBits", harmless=["accuracy_level"])
def matmul_n_bits(
    b: Builder,
    x: Value,
    weights: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` only allows the kernel to round `x`, so the exact product is right too."""
    if groups or weight_prepacked or weights.type.size == 0:
        raise Unsupported("its weights are reordered by g_idx, prepacked for a GPU, or empty")
    require(block_size > 0, f"its block_size is {block_size}")
    integers = _unpacked(b, b.reshape(weights, [N, -1]), bits, K)
    integers.name, scales = weights.name, b.reshape(scales, [N, -1])
    zeros = b.reshape(zeros, [N, -1]) if zeros else b.const(2 ** (bits - 1))
    if zeros.dtype == "uint8":
        zeros = _unpacked(b, zeros, bits, scales.static_dim(1))
    return b.dense(x, dequantize(b, integers, scales, zeros, block_size=block_size), bias)


@onnx.op("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    b: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    """An index that is out of range gives zeros."""
    axis = normal_axis(gather_axis, table.rank)
    if table.dtype == "uint8":
        table = _unpacked(b, table, bits)
        zeros = (
            _unpacked(b, zeros, bits, scales.static_dim(-1)) if zeros else b.const(2 ** (bits - 1))
        )
    block_size = block_size or table.static_dim(normal_axis(quantize_axis, table.rank))
    real = dequantize(b, table, scales, zeros, axis=quantize_axis, block_size=block_size)
    count = table.static_dim(axis)
    is_inside = b.logical_and(b.greater_equal(indices, -count), b.less(indices, count))
    places = b.wrap_indices(b.cast(indices, "int32") * b.cast(is_inside, "int32"), count)
    kept = b.unsqueeze(b.cast(is_inside, real.dtype), range(axis + 1 - table.rank, 0))
    return b.gather(real, places, axis) * kept
