"""Convolutions, pools and resizing. The layout pass has made them channels first."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import interpreter, ops
from moco_nb.canonical.windows import Padding, Pads, Window, kernel_of
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Value, dims
from moco_nb.ir.dtypes import value_range
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import NATIVE_FLOATS, Site, writes

Ints = tuple[int, ...]
_LONGEST_CHECKED = 2**20
_STOP_TRANSPOSES = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Shape"}
_FARTHEST_TRANSPOSE = 256


@writes(ops.Conv, ops.TransposedConv, ops.MaxPool, ops.AvgPool, ops.Resize, ops.LocalResponseNorm)
def require_channels_first(t: Site, *_: Any, channels_last: bool, **__: Any) -> Replacement:
    if channels_last:
        raise Unsupported("ONNX takes it only channels first, which the layout passes arrange")
    return None


def _geometry(window: Window, padding: Padding) -> dict[str, Any]:
    attrs: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.strides}
    if max(window.dilations) > 1:
        attrs["dilations"] = window.dilations
    if padding == "same":
        return attrs | {"auto_pad": "SAME_UPPER"}
    return attrs | {"pads": tuple(amount for side in zip(*padding) for amount in side)}


def _pads_by_itself(window: Window) -> bool:
    """onnxruntime's SAME takes no dilation, and crops where the stride exceeds the kernel."""
    return max(window.dilations) == 1 and all(map(int.__ge__, window.kernel, window.strides))


def _padded(t: Site, x: Value, window: Window, padding: Padding, fill: float = 0) -> Value:
    return t.b.pad(x, [(0, 0), (0, 0), *t.b.window_pads(x, window, padding, False)], fill)


@writes(ops.Conv)
def conv(
    t: Site,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    strides: Ints,
    dilations: Ints,
    padding: Padding,
    groups: int,
    **_: Any,
) -> Replacement:
    window = Window(kernel_of(weights, False), strides, dilations)
    if padding == "same" and not _pads_by_itself(window):
        x, padding = _padded(t, x, window, padding), ((0, 0),) * len(strides)
    operands = filter(None, (x, weights, bias))
    return t.become("Conv", *operands, **_geometry(window, padding), group=groups)


@writes(ops.TransposedConv)
def transposed_conv(
    t: Site,
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    strides: Ints,
    dilations: Ints,
    padding: Pads,
    groups: int,
    **_: Any,
) -> Replacement:
    b, window = t.b, Window(kernel_of(weights, False), strides, dilations)
    crops = tuple((max(before, 0), max(after, 0)) for before, after in padding)
    extra = [(max(-before, 0), max(-after, 0)) for before, after in padding]
    if any(before or after >= stride for (before, after), stride in zip(extra, strides)):
        y = b.apply(t.op, x, weights, None, **{**t.match.attrs, "padding": crops})
        y = b.pad(y, [(0, 0), (0, 0), *extra])
        return b.add(y, b.along(bias, 1, y.rank)) if bias else y
    if groups == 1:
        weights = t.transpose(weights, (1, 0, *range(2, weights.rank)))
    else:
        outputs, inputs, *kernel = weights.static_shape
        weights = b.move_axis(b.reshape(weights, [groups, -1, inputs, *kernel]), 1, 2)
        weights = b.reshape(weights, [groups * inputs, outputs // groups, *kernel])
    attrs = _geometry(window, crops) | {"output_padding": tuple(after for _, after in extra)}
    return t.become("ConvTranspose", *filter(None, (x, weights, bias)), **attrs, group=groups)


@writes(ops.MaxPool, ops.AvgPool)
def pool(t: Site, x: Value, *, padding: Padding, channels_last: bool, **sizes: Ints) -> Replacement:
    window = Window(**sizes)
    if padding == "same":
        fits = _pads_by_itself(window)
    else:
        fits = all(max(pair) < size for pair, size in zip(padding, window.kernel))
    if len(window.kernel) > 3:
        return None
    if t.op is ops.AvgPool:
        is_native = fits and (t.opset >= 19 or max(window.dilations) == 1)
        return t.become("AveragePool", x, **_geometry(window, padding)) if is_native else None
    if not fits:
        if x.dtype == "uint8":
            return None
        x = _padded(t, x, window, padding, value_range(x.dtype)[0])
        padding = ((0, 0),) * len(window.kernel)
    return t.become("MaxPool", x, **_geometry(window, padding))


def _nearest_in_onnx(old: int, new: int, coordinates: str) -> Array:
    """The element that each output takes, with onnxruntime's float32 arithmetic."""
    at: Array = np.arange(new, dtype=np.float32)
    scale, half = np.float32(new) / np.float32(old), 0.5
    if coordinates == "asymmetric":
        at, half = at / scale, 0
    elif coordinates == "half_pixel":
        at = (at + 0.5) / scale - 0.5
    else:
        at = at * (old - 1) / max(new - 1, 1)
    return np.clip(np.floor(at.astype(np.float64) + half), 0, old - 1)


def _rounds_alike(t: Site, old: dims.Dim, new: dims.Dim, coordinates: Any) -> bool:
    """A position on the border of two elements falls on a side that depends on the arithmetic."""
    if not (isinstance(old, int) and isinstance(new, int)):
        return coordinates != "align_corners" and dims.divide_exactly(new, old) in range(1, 33)
    if not 0 < min(old, new) <= max(old, new) <= _LONGEST_CHECKED:
        return False
    b = t.b.child()
    line = b.resize(b.input("x", "int32", [1, old, 1]), [new], "nearest", coordinates)
    (taken,) = interpreter.run(b.graph(line), [np.arange(old, dtype=np.int32).reshape(1, -1, 1)])
    return np.array_equal(taken.ravel(), _nearest_in_onnx(old, new, coordinates))


def _follows_odd_transpose(t: Site, x: Value) -> bool:
    """onnxruntime moves such a transpose past a linear Resize, which then has no kernel."""
    pending, seen = [x], {x}
    for value in pending:
        node = t.match.producer(value)
        if node is None or node.op.name in _STOP_TRANSPOSES or len(seen) > _FARTHEST_TRANSPOSE:
            continue
        if node.op.name == "Transpose" and tuple(node.attrs["perm"]) != (0, 3, 1, 2):
            return True
        pending += (earlier for earlier in node.inputs if earlier and earlier not in seen)
        seen.update(node.inputs)
    return False


@writes(ops.Resize)
def resize(t: Site, x: Value, size: Value, *, mode: str, coordinates: str, **_: Any) -> Replacement:
    pairs = list(zip(x.shape[2:], t.output.shape[2:]))
    attrs = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if x.dtype not in NATIVE_FLOATS or x.rank > 5:
        return None
    if mode == "nearest":
        if not all(_rounds_alike(t, *pair, coordinates) for pair in pairs):
            return None
        attrs["nearest_mode"] = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    elif x.rank == 4 and _follows_odd_transpose(t, x):
        return None
    factors = [dims.divide_exactly(new, old) for old, new in pairs]
    if all(isinstance(factor, int) and factor for factor in factors):
        return t.become("Resize", x, None, t.b.const([1, 1, *factors], "float32"), **attrs)
    # All four sizes: onnxruntime ignores `axes` when it moves a transpose through a Resize.
    sizes = t.b.concat([t.b.slice_axis(t.b.shape(x, "int64"), 0, 0, 2), t.int64(size)], 0)
    return t.become("Resize", x, None, None, sizes, **attrs)


@writes(ops.LocalResponseNorm)
def local_response_norm(
    t: Site, x: Value, *, radius: int, bias: float, alpha: float, beta: float, **_: Any
) -> Replacement:
    if x.rank != 4 or alpha <= 0 or beta <= 0:
        return None
    size = 2 * radius + 1
    numbers = {"alpha": float(alpha * size), "beta": float(beta), "bias": float(bias)}
    return t.become("LRN", x, size=size, **numbers)
