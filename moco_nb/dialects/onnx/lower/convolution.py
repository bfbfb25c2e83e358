"""Convolution and its transpose."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import END, Builder, require
from moco_nb.canonical.lowerings.indexing import scatter_add
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.lowerings.windows import Geometry
from moco_nb.canonical.windows import Padding, Pads, Window, kernel_of
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import one_of
from moco_nb.ir import Value, dims, forwards


def window_of(
    kernel: Sequence[int], *, dilations: Ints = (), pads: Ints = (), strides: Ints = ()
) -> tuple[Window, Pads]:
    """Reads a window's attributes. ONNX lists the pads of every beginning, then of every end."""
    count = len(kernel)
    pads = pads or (0,) * 2 * count
    require(count and len(pads) == 2 * count and min(pads) >= 0, "the pads {} do not fit", pads)
    return Window.of(kernel, strides, dilations), tuple(zip(pads[:count], pads[count:]))


def padding_of(x: Value, window: Window, auto_pad: str, pads: Pads) -> Padding:
    """Reads a window's padding.

    It is "same" only where dynamic shapes decide the amounts. The caller must then swap them for
    SAME_LOWER.
    """
    one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if not auto_pad.startswith("SAME"):
        return ((0, 0),) * len(pads) if auto_pad == "VALID" else pads
    same = window.same_pads(x.shape[2:])
    if same and auto_pad == "SAME_LOWER":
        return tuple((after, before) for before, after in same)
    return same or "same"


def _checked(bias: Value | None, weights: Value) -> Value | None:
    if bias:
        require(bias.rank == 1, "its bias is not a vector")
        dims.unify(bias.shape[0], weights.shape[0])
    return bias


@onnx.op("Conv")
@forwards(window_of)
def conv(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "",
    group: int = 1,
    **attrs: Any,
) -> Value:
    window, pads = window_of(kernel_of(weights, False), **attrs)
    padding: Padding | str = padding_of(x, window, auto_pad, pads)
    if padding == "same" and auto_pad == "SAME_LOWER":
        swapped = [(after, before) for before, after in b.window_pads(x, window, "same", False)]
        x, padding = b.pad(x, [(0, 0), (0, 0), *swapped]), "valid"
    geometry = Geometry(window.strides, window.dilations, padding, False)
    return b.conv(x, weights, _checked(bias, weights), groups=group, **geometry._asdict())


@onnx.op("ConvTranspose")
@forwards(window_of)
def conv_transpose(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "",
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **attrs: Any,
) -> Value:
    (window, pads), count = window_of(kernel_of(weights, False), **attrs), weights.rank - 2
    inputs, outputs = weights.static_dim(0) // group, weights.static_dim(1)
    if group > 1:
        weights = b.reshape(weights, [group, inputs, outputs, -1])
        weights = b.reshape(b.move_axis(weights, 1, 2), [group * outputs, inputs, *window.kernel])
    else:
        weights = b.move_axis(weights, 0, 1)
    extras, wanted = output_padding or (0,) * count, output_shape[-count:]
    crops = [(0, 0)] * count if auto_pad == "VALID" else list(pads)
    if wanted or auto_pad.startswith("SAME"):
        for i, (extent, stride) in enumerate(zip(window.extents, window.strides)):
            total = extent + extras[i] - stride
            total = total + stride * x.static_dim(2 + i) - wanted[i] if wanted else max(total, 0)
            before = max(total + (auto_pad != "SAME_UPPER"), 0) // 2
            crops[i] = before, total - before
    padding = tuple((before, after - n) for (before, after), n in zip(crops, extras, strict=True))
    keywords = Geometry(window.strides, window.dilations, padding, False)._asdict()
    return b.conv(x, weights, _checked(bias, weights), groups=group, transposed=True, **keywords)


@onnx.op("Col2Im")
@forwards(window_of)
def col2im(b: Builder, x: Value, image_shape: Value, block_shape: Value, **attrs: Any) -> Value:
    """Adds each element of each block to its place in the padded image."""
    image, block = b.elements(image_shape), b.elements(block_shape)
    (_, strides, dilations), pairs = window_of([1] * len(image), **attrs)
    padded = [size + sum(pair) for size, pair in zip(image, pairs)]
    taps = starts = b.const([0])
    for size, kernel, stride, dilation in zip(padded, block, strides, dilations, strict=True):
        offsets = b.range(0, kernel) * dilation
        steps = b.range(0, size - (kernel - 1) * dilation, stride)
        taps, starts = _outer_sum(b, taps * size, offsets), _outer_sum(b, starts * size, steps)
    batch, rows, blocks = b.dims(x)
    channels = rows // b.product(block)
    planes = batch * channels
    updates = b.transpose(b.reshape(x, [planes, b.product(block) * blocks]), (1, 0))
    places = b.unsqueeze(_outer_sum(b, taps, starts), [1])
    y = scatter_add(b, places, updates, b.vector([b.product(padded), planes]))
    y = b.reshape(b.transpose(y, (1, 0)), [batch, channels, *padded])
    ends = [size + before for size, (before, _) in zip(image, pairs)]
    return b.slice(y, [0, 0, *(before for before, _ in pairs)], [END, END, *ends])


def _outer_sum(b: Builder, slow: Value, fast: Value) -> Value:
    return b.reshape(b.unsqueeze(slow, [1]) + fast, [-1])
