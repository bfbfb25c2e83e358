"""Matrix products, convolutions, linear solvers and Fourier transforms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings import linear
from moco_nb.canonical.lowerings.complex import joined, parts
from moco_nb.canonical.lowerings.fourier import dft, dft_along, inverse_real_dft
from moco_nb.canonical.lowerings.operands import Ints, Types, dilated
from moco_nb.canonical.windows import Window
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.dialects.stablehlo.lower.operands import (
    from_order,
    others,
    padded,
    pairs,
    result_dtype,
)
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, forwards
from moco_nb.ir.dtypes import FLOATS


@stablehlo.op("dot_general")
def dot_general(
    b: Builder,
    x: Value,
    y: Value,
    *,
    lhs_batching_dimensions: Ints = (),
    rhs_batching_dimensions: Ints = (),
    lhs_contracting_dimensions: Ints = (),
    rhs_contracting_dimensions: Ints = (),
    output_types: Types,
) -> Value:
    """The result has the batch axes, then the other free axes of `x`, then those of `y`."""
    shared = lhs_batching_dimensions + lhs_contracting_dimensions
    partners = rhs_batching_dimensions + rhs_contracting_dimensions
    require(len(shared) == len(partners), "its operands differ in their batch or summed axes")
    left = [chr(ord("a") + axis) for axis in range(x.rank)]
    right = [chr(ord("A") + axis) for axis in range(y.rank)]
    result = [left[axis] for axis in (*lhs_batching_dimensions, *others(shared, x.rank))]
    result += [right[axis] for axis in others(partners, y.rank)]
    for axis, partner in zip(shared, partners):
        right[partner] = left[axis]
    equation = "{},{}->{}".format(*map("".join, (left, right, result)))
    return b.einsum(equation, [b.cast_weights(v, result_dtype(output_types)) for v in (x, y)])


def _convolve(
    b: Builder,
    x: Value,
    weights: Value,
    *,
    window_strides: Ints = (),
    padding: Sequence[Any] = (),
    lhs_dilation: Ints = (),
    rhs_dilation: Ints = (),
    window_reversal: Sequence[bool] = (),
    feature_group_count: int = 1,
) -> Value:
    """Takes channels last. Dilating the input is what a transposed convolution does."""
    axes = range(1, x.rank - 1)
    window = Window.of(weights.static_shape[1:-1], window_strides, rhs_dilation)
    amounts, gaps = pairs(padding, len(axes)), lhs_dilation or (1,) * len(axes)
    is_reversed = list(map(bool, window_reversal)) or [False] * len(axes)
    how: dict[str, Any] = {"dilations": window.dilations, "groups": feature_group_count or 1}
    is_fixed = all(isinstance(n, int) for pair in amounts for n in pair)
    if is_fixed and max(gaps) > 1 == max(window.strides):
        crops = [[extent - 1 - n for n in pair] for extent, pair in zip(window.extents, amounts)]
        if all(before >= 0 and after > -gap for (before, after), gap in zip(crops, gaps)):
            weights = b.reverse(weights, [axis for axis, it in zip(axes, is_reversed) if not it])
            return b.conv(x, weights, strides=gaps, padding=crops, transposed=True, **how)
    x = dilated(b, x, (1, *gaps, 1))
    if not is_fixed or min(map(min, amounts)) < 0:
        x, amounts = padded(b, x, [(0, 0), *amounts, (0, 0)], None), pairs((), len(axes))
    weights = b.reverse(weights, [axis for axis, it in zip(axes, is_reversed) if it])
    return b.conv(x, weights, strides=window.strides, padding=amounts, **how)


@stablehlo.op("convolution", "dynamic_conv")
@forwards(_convolve)
def convolution(
    b: Builder,
    x: Value,
    weights: Value,
    amounts: Value | None = None,
    *,
    input_batch_dimension: int = 0,
    input_feature_dimension: int = 0,
    input_spatial_dimensions: Ints = (),
    kernel_input_feature_dimension: int = 0,
    kernel_output_feature_dimension: int = 0,
    kernel_spatial_dimensions: Ints = (),
    output_batch_dimension: int = 0,
    output_feature_dimension: int = 0,
    output_spatial_dimensions: Ints = (),
    batch_group_count: int = 1,
    output_types: Types,
    **attrs: Any,
) -> Value:
    if (dtype := result_dtype(output_types)) not in FLOATS:
        raise Unsupported(f"it convolves in {dtype}")
    if batch_group_count > 1 or not 1 <= len(input_spatial_dimensions) <= 3:
        raise Unsupported("it has groups in its batch, or not 1 to 3 spatial axes")
    x = b.transpose(x, [input_batch_dimension, *input_spatial_dimensions, input_feature_dimension])
    ends = kernel_output_feature_dimension, kernel_input_feature_dimension
    weights = b.transpose(weights, [ends[0], *kernel_spatial_dimensions, ends[1]])
    if amounts:
        attrs["padding"] = b.elements(b.reshape(amounts, [-1]))
    y = _convolve(b, b.cast(x, dtype), b.cast_weights(weights, dtype), **attrs)
    order = output_batch_dimension, *output_spatial_dimensions, output_feature_dimension
    return from_order(b, y, order)


@stablehlo.op("fft")
def fft(b: Builder, x: Value, *, fft_type: str, fft_length: Ints) -> Value:
    outer = range(-len(fft_length), -1)
    if fft_type == "RFFT":
        return joined(b, *dft_along(b, dft(b, (x, None), one_sided=True), outer, False))
    if fft_type == "IRFFT":
        return inverse_real_dft(b, *dft_along(b, parts(b, x), outer, True), fft_length[-1])
    return joined(b, *dft_along(b, parts(b, x), [*outer, -1], fft_type == "IFFT"))


@stablehlo.op("cholesky")
def cholesky(b: Builder, x: Value, *, lower: bool = False) -> Value:
    return linear.transposed(b, linear.cholesky(b, linear.transposed(b, x, not lower)), not lower)
