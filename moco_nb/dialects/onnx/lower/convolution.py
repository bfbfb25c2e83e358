"""Convolution and its transpose."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import END, Builder
from moco_nb.canonical.registry import require
from moco_nb.canonical.windows import Padding, Pads, Window, kernel_of
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import Ints, one_of
from moco_nb.ir import Value, dims


def paired(pads: Ints | None, count: int) -> Pads:
    """ONNX lists every beginning, then every end."""
    pads = pads or (0,) * 2 * count
    require(len(pads) == 2 * count and min(pads) >= 0, f"the pads {list(pads)} do not fit")
    return tuple(zip(pads[:count], pads[count:]))


def padding_of(x: Value, window: Window, auto_pad: str, pads: Ints | None) -> Padding:
    """It is "same" only where open sizes decide the amounts, which SAME_LOWER must then swap."""
    one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if not auto_pad.startswith("SAME"):
        return paired(None if auto_pad == "VALID" else pads, len(window.kernel))
    same = window.same_pads(x.shape[2:])
    if same and auto_pad == "SAME_LOWER":
        return tuple((after, before) for before, after in same)
    return same or "same"


def _window(weights: Value, attrs: dict[str, Any]) -> Window:
    return Window.of(kernel_of(weights, False), attrs.get("strides"), attrs.get("dilations"))


def _convolve(
    b: Builder, x: Value, weights: Value, bias: Value | None, window: Window, **how: Any
) -> Value:
    require(bias is None or bias.rank == 1, "its bias is not a vector")
    if bias:
        dims.unify(bias.shape[0], weights.shape[0])
    strides, dilations = window.strides, window.dilations
    return b.conv(
        x, weights, bias, strides=strides, dilations=dilations, channels_last=False, **how
    )


@onnx.op("Conv")
def conv(b: Builder, x: Value, weights: Value, bias: Value | None = None, **attrs: Any) -> Value:
    window, auto_pad = _window(weights, attrs), attrs.get("auto_pad", "")
    padding: Padding | str = padding_of(x, window, auto_pad, attrs.get("pads"))
    if padding == "same" and auto_pad == "SAME_LOWER":
        swapped = [(after, before) for before, after in b.window_pads(x, window, "same", False)]
        x, padding = b.pad(x, [(0, 0), (0, 0), *swapped]), "valid"
    return _convolve(b, x, weights, bias, window, padding=padding, groups=attrs.get("group", 1))


@onnx.op("ConvTranspose")
def conv_transpose(
    b: Builder, x: Value, weights: Value, bias: Value | None = None, **attrs: Any
) -> Value:
    window, groups = _window(weights, attrs), attrs.get("group", 1)
    inputs, outputs = weights.static_dim(0) // groups, weights.static_dim(1)
    if groups > 1:
        weights = b.reshape(weights, [groups, inputs, outputs, -1])
        weights = b.reshape(b.move_axis(weights, 1, 2), [groups * outputs, inputs, *window.kernel])
    else:
        weights = b.move_axis(weights, 0, 1)
    crops = _crops(x, window, attrs)
    return _convolve(b, x, weights, bias, window, padding=crops, groups=groups, transposed=True)


def _crops(x: Value, window: Window, attrs: dict[str, Any]) -> Pads:
    count, auto_pad = len(window.kernel), attrs.get("auto_pad", "")
    extras = attrs.get("output_padding") or (0,) * count
    wanted = attrs.get("output_shape", ())[-count:]
    pads = list(paired(None if auto_pad == "VALID" else attrs.get("pads"), count))
    if wanted or auto_pad.startswith("SAME"):
        for i, (extent, stride) in enumerate(zip(window.extents, window.strides)):
            total = extent + extras[i] - stride
            total = total + stride * x.static_dim(2 + i) - wanted[i] if wanted else max(total, 0)
            before = max(total + (auto_pad != "SAME_UPPER"), 0) // 2
            pads[i] = before, total - before
    return tuple((before, after - n) for (before, after), n in zip(pads, extras, strict=True))


@onnx.op("Col2Im")
def col2im(
    b: Builder,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """Adds each element of each block to its place in the padded image."""
    image, block = b.elements(image_shape), b.elements(block_shape)
    ones, pairs = (1,) * len(image), paired(pads, len(image))
    padded = [size + sum(pair) for size, pair in zip(image, pairs)]
    taps = starts = b.const([0])
    for size, kernel, stride, dilation in zip(
        padded, block, strides or ones, dilations or ones, strict=True
    ):
        offsets = b.range(0, kernel) * dilation
        steps = b.range(0, size - (kernel - 1) * dilation, stride)
        taps, starts = (
            _outer_sum(b, old * size, new) for old, new in ((taps, offsets), (starts, steps))
        )
    batch, rows, blocks = b.dims(x)
    channels = b.floor_div(rows, b.product(block))
    planes = batch * channels
    updates = b.transpose(b.reshape(x, [planes, b.product(block) * blocks]), (1, 0))
    blank = b.fill([b.product(padded), planes], 0, x.dtype)
    y = b.scatter_nd(blank, b.unsqueeze(_outer_sum(b, taps, starts), [1]), updates, "add")
    y = b.reshape(b.transpose(y, (1, 0)), [batch, channels, *padded])
    ends = [size + before for size, (before, _) in zip(image, pairs)]
    return b.slice(y, [0, 0, *(before for before, _ in pairs)], [END, END, *ends])


def _outer_sum(b: Builder, slow: Value, fast: Value) -> Value:
    return b.reshape(b.unsqueeze(slow, [1]) + fast, [-1])
