"""The sizes at which an integer kernel is far worse than rounding the float result.

Such an op is left in float between its DEQUANTIZE and its QUANTIZE, which is what the quantised
graph means. The limits are those of LiteRT without XNNPACK, which TFLite Micro shares.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from moco_nb.ir import Node, dims
from moco_nb.ir.dims import Dim
from moco_nb.targets.saturation import MOST_BYTE_PRODUCTS
from moco_nb.targets.tflite.quantized.kernels import BYTES

_BILINEAR_STEPS = 2**10
"""RESIZE_BILINEAR rounds the distance between two outputs to this fraction of a pixel."""
_NEAREST_STEPS = 2**16
_HARMLESS_DRIFT = Fraction(1, 256)
"""In pixels. Between the lowest and the highest 8-bit value, this is one step."""
_LARGEST_OPEN_FACTOR = 16
_WIDEST_INT16_SOFTMAX = 16
"""The kernel takes any exp(x) below exp(-10) to be exp(-10), so its error grows with the width."""
_WIDEST_BYTE_SOFTMAX = 2**12 - 1
"""The sum of the exponentials has 12 integer bits."""
_MOST_TERMS = {"int8": 2**23, "uint8": 2**23, "int16": 2**16 - 1}
"""How many elements an int32 can sum."""


def is_accurate(node: Node, dtype: str) -> bool:
    """Whether the kernel of `dtype` can stand in for this float node."""
    check = _CHECKS.get(node.op.name)
    return check is None or check(node, dtype)


def _is_within(size: Dim | None, limit: int, dtype: str) -> bool:
    """An open size may well pass an int16 kernel's limit, but those for 8 bits are far off."""
    return size <= limit if isinstance(size, int) else dtype in BYTES


def _softmax(node: Node, dtype: str) -> bool:
    shape = node.output.type.shape
    widest = _WIDEST_BYTE_SOFTMAX if dtype in BYTES else _WIDEST_INT16_SOFTMAX
    return _is_within(shape[-1] if shape else None, widest, dtype)


def _reduction(node: Node, dtype: str) -> bool:
    x, axes = node.inputs
    is_known = axes.const and x.type.shape
    terms = dims.product([x.shape[axis] for axis in set(axes.ints)]) if is_known else None
    return _is_within(terms, _MOST_TERMS[dtype], dtype)


def _average_pool(node: Node, dtype: str) -> bool:
    return bool(node.attrs["filter_height"] * node.attrs["filter_width"] <= _MOST_TERMS[dtype])


def _resized_axes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    return zip(node.inputs[0].shape[1:3], node.output.shape[1:3])


def _bilinear(node: Node, dtype: str) -> bool:
    harmless = _HARMLESS_DRIFT if dtype in BYTES else 0
    return all(_bilinear_drift(node, old, new) <= harmless for old, new in _resized_axes(node))


def _bilinear_drift(node: Node, old: Dim, new: Dim) -> Fraction:
    """How many pixels the kernel's last output is from where it should be, or 1 if not known."""
    if old == 1 or new == old:
        return Fraction(0)
    is_aligned = bool(node.attrs.get("align_corners"))
    if not (isinstance(old, int) and isinstance(new, int)):
        up, down = dims.divide_exactly(new, old), dims.divide_exactly(old, new)
        is_exact = isinstance(down, int) or up in (2, 4, 8, 16, 32, 64)
        return Fraction(is_aligned or not is_exact)
    gaps = int(is_aligned and new > 1)
    stride = Fraction(old - gaps, max(new - gaps, 1)) * _BILINEAR_STEPS
    rounded = int(stride + Fraction(1, 2))
    drift = abs(rounded - stride) * (new - 1)
    if node.attrs.get("half_pixel_centers"):
        drift += abs(rounded // 2 - stride / 2)
    return drift / _BILINEAR_STEPS


def _nearest(node: Node, dtype: str) -> bool:
    """Only the plain 8-bit kernel steps in fixed point. The others find positions as floats do."""
    if (
        dtype not in BYTES
        or node.attrs.get("align_corners")
        or node.attrs.get("half_pixel_centers")
    ):
        return True
    return all(_takes_same_pixels(old, new) for old, new in _resized_axes(node))


def _takes_same_pixels(old: Dim, new: Dim) -> bool:
    if not (isinstance(old, int) and isinstance(new, int)):
        return dims.divide_exactly(new, old) in range(1, _LARGEST_OPEN_FACTOR + 1)
    if not 0 < new <= _NEAREST_STEPS:
        return False
    outputs = np.arange(new)
    in_fixed_point = outputs * (old * _NEAREST_STEPS // new + 1) // _NEAREST_STEPS
    in_float = np.floor(outputs.astype(np.float32) * (np.float32(old) / np.float32(new)))
    return np.array_equal(np.minimum(in_fixed_point, old - 1), np.minimum(in_float, old - 1))


def _matrix_product(node: Node, dtype: str) -> bool:
    """The int16 kernel sums in 64 bits."""
    shape = node.inputs[0].type.shape
    terms = shape[-2 if node.attrs.get("adj_x") else -1] if shape else None
    return dtype not in BYTES or _is_within(terms, MOST_BYTE_PRODUCTS, dtype)


_CHECKS: dict[str, Callable[[Node, str], bool]] = {
    "AVERAGE_POOL_2D": _average_pool,
    "BATCH_MATMUL": _matrix_product,
    "LOG_SOFTMAX": _softmax,
    "MEAN": _reduction,
    "RESIZE_BILINEAR": _bilinear,
    "RESIZE_NEAREST_NEIGHBOR": _nearest,
    "SOFTMAX": _softmax,
    "SUM": _reduction,
}
