"""Convolutions, pools and resizing. The layout pass has made them channels first."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import Trait, interpreter, ops, ops_with
from moco_nb.canonical.windows import Padding, Pads, Window
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, dims
from moco_nb.ir.dtypes import value_range
from moco_nb.rewrite import Replacement
from moco_nb.targets.fitting import window_of
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.onnx.operands import int64, transposed
from moco_nb.targets.onnx.quantization import widened_once

rules = Rules()


_LONGEST_CHECKED = 2**20
_STOP_TRANSPOSES = {"Conv", "ConvTranspose", "MatMul", "Gemm", "Shape"}
_FARTHEST_TRANSPOSE = 256


@rules.rule(*ops_with(Trait.SPATIAL) - {ops.DepthToSpace, ops.SpaceToDepth})
def require_channels_first(m: TargetMatch) -> Replacement:
    """Channels can still be last if the layout passes were skipped."""
    if m.attrs["channels_last"]:
        raise Unsupported("ONNX takes it only channels first, which the layout passes arrange")
    return None


def geometry_attributes(window: Window, padding: Padding) -> dict[str, Any]:
    """A window and its padding, as the attributes of a convolution or a pool."""
    attrs: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.strides}
    if max(window.dilations) > 1:
        attrs["dilations"] = window.dilations
    if padding == "same":
        return attrs | {"auto_pad": "SAME_UPPER"}
    return attrs | {"pads": tuple(amount for side in zip(*padding) for amount in side)}


def _pads_by_itself(window: Window) -> bool:
    """onnxruntime's SAME takes no dilation, and crops where the stride exceeds the kernel."""
    return max(window.dilations) == 1 and all(map(int.__ge__, window.kernel, window.strides))


def _padded(m: TargetMatch, x: Value, window: Window, fill: float = 0) -> tuple[Value, Padding]:
    """The input padded by an operator of its own, and the padding that is then left to do."""
    pads = m.b.window_pads(x, window, m.attrs["padding"], False)
    return m.b.pad(x, [(0, 0), (0, 0), *pads], fill), ((0, 0),) * len(pads)


@rules.kernel({ops.Conv: "Conv"})
def conv(m: TargetMatch, x: Value, weights: Value, bias: Value | None) -> Replacement:
    """Padding that the runtime would get wrong takes an operator of its own."""
    window, padding = window_of(m), m.attrs["padding"]
    if padding == "same" and not _pads_by_itself(window):
        x, padding = _padded(m, x, window)
    operands = filter(None, (x, widened_once(m, weights), bias))
    return m.write(
        "Conv", *operands, **geometry_attributes(window, padding), group=m.attrs["groups"]
    )


@rules.kernel({ops.TransposedConv: "ConvTranspose"})
def transposed_conv(m: TargetMatch, *, padding: Pads, groups: int) -> Replacement:
    """ConvTranspose has the input channels first in its weights, and can add little padding."""
    b, (x, weights, bias), window = m.b, m.inputs, window_of(m)
    crops = tuple((max(before, 0), max(after, 0)) for before, after in padding)
    extra = [(max(-before, 0), max(-after, 0)) for before, after in padding]
    if any(before or after >= stride for (before, after), stride in zip(extra, window.strides)):
        y = b.pad(m.redo(x, weights, None, padding=crops), [(0, 0), (0, 0), *extra])
        return b.add(y, b.along(bias, 1, y.rank)) if bias else y
    if groups == 1:
        weights = transposed(m, weights, (1, 0, *range(2, weights.rank)))
    else:
        outputs, inputs, *kernel = weights.static_shape
        weights = b.move_axis(b.reshape(weights, [groups, -1, inputs, *kernel]), 1, 2)
        weights = b.reshape(weights, [groups * inputs, outputs // groups, *kernel])
    attrs = geometry_attributes(window, crops) | {
        "output_padding": tuple(after for _, after in extra)
    }
    operands = filter(None, (x, widened_once(m, weights), bias))
    return m.write("ConvTranspose", *operands, **attrs, group=groups)


@rules.kernel({ops.MaxPool: "MaxPool", ops.AvgPool: "AveragePool"})
def pool(m: TargetMatch, x: Value, *, padding: Padding) -> Replacement:
    """Padding that the runtime would get wrong is done first, or left to the decomposition."""
    window = window_of(m)
    if padding == "same":
        fits = _pads_by_itself(window)
    else:
        fits = all(max(pair) < size for pair, size in zip(padding, window.kernel))
    if m.node.op is ops.AvgPool:
        is_native = fits and (m.opset >= 19 or max(window.dilations) == 1)
        return (
            m.write("AveragePool", x, **geometry_attributes(window, padding)) if is_native else None
        )
    if not fits and x.dtype == "uint8":
        return None
    x, padding = (x, padding) if fits else _padded(m, x, window, value_range(x.dtype)[0])
    return m.write("MaxPool", x, **geometry_attributes(window, padding))


def _nearest_in_onnx(old: int, new: int, coordinates: str) -> Any:
    """The element that each output takes, with onnxruntime's float32 arithmetic."""
    at, scale = np.arange(new, dtype=np.float32), np.float32(new) / np.float32(old)
    if coordinates == "asymmetric":
        return np.clip(np.floor(at / scale), 0, old - 1)
    is_centred = coordinates == "half_pixel"
    place = (at + 0.5) / scale - 0.5 if is_centred else at * (old - 1) / max(new - 1, 1)
    return np.clip(np.floor(place.astype(np.float64) + 0.5), 0, old - 1)


def _rounds_alike(m: TargetMatch, old: dims.Dim, new: dims.Dim, coordinates: Any) -> bool:
    """Whether nearest-neighbour resizing picks the same elements in ONNX as in Canonical.

    A position on the border of two elements falls on a side that depends on the arithmetic.
    """
    if not (isinstance(old, int) and isinstance(new, int)):
        return coordinates != "align_corners" and dims.divide_exactly(new, old) in range(1, 33)
    if not 0 < min(old, new) <= max(old, new) <= _LONGEST_CHECKED:
        return False
    b = m.b.child()
    line = b.resize(b.input("x", "int32", [1, old, 1]), [new], "nearest", coordinates)
    (taken,) = interpreter.run(b.graph(line), [np.arange(old, dtype=np.int32).reshape(1, -1, 1)])
    return np.array_equal(taken.ravel(), _nearest_in_onnx(old, new, coordinates))


def _follows_odd_transpose(m: TargetMatch, x: Value) -> bool:
    """Whether a transpose, other than one to channels first, is close enough to be moved past."""
    pending, seen = [x], {x}
    for value in pending:
        node = m.producer(value)
        if node is None or node.op.name in _STOP_TRANSPOSES or len(seen) > _FARTHEST_TRANSPOSE:
            continue
        if node.op.name == "Transpose" and tuple(node.attrs["perm"]) != (0, 3, 1, 2):
            return True
        pending += (earlier for earlier in node.inputs if earlier and earlier not in seen)
        seen.update(node.inputs)
    return False


@rules.kernel({ops.Resize: "Resize"})
def resize(m: TargetMatch, x: Value, size: Value, *, mode: str, coordinates: Any) -> Replacement:
    """It is left to the decomposition wherever the runtime might pick other elements."""
    pairs = list(zip(x.shape[2:], m.output.shape[2:]))
    attrs = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        if not all(_rounds_alike(m, *pair, coordinates) for pair in pairs):
            return None
        attrs["nearest_mode"] = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    elif x.rank == 4 and m.profile.wants("resize_after_transpose") and _follows_odd_transpose(m, x):
        return None
    factors = [dims.divide_exactly(new, old) for old, new in pairs]
    if all(isinstance(factor, int) and factor for factor in factors):
        return m.write("Resize", x, None, m.b.const([1, 1, *factors], "float32"), **attrs)
    # All four sizes: onnxruntime ignores `axes` when it moves a transpose through a Resize.
    sizes = m.b.concat([m.b.slice_axis(m.b.shape(x, "int64"), 0, 0, 2), int64(m, size)], 0)
    return m.write("Resize", x, None, None, sizes, **attrs)


@rules.kernel({ops.LocalResponseNorm: "LRN"})
def local_response_norm(m: TargetMatch, x: Value, *, radius: int) -> Replacement:
    """LRN divides alpha by the window's size, and needs positive parameters."""
    alpha, beta, bias = (float(m.attrs[key]) for key in ("alpha", "beta", "bias"))
    if x.rank != 4 or alpha <= 0 or beta <= 0:
        return None
    size = 2 * radius + 1
    return m.write("LRN", x, size=size, alpha=alpha * size, beta=beta, bias=bias)
