"""Layer, instance and RMS normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import Builder, ops
from moco_nb.ir import Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()


def _varies_only_on(value: Value | None, axes: Sequence[int], rank: int) -> bool:
    sizes = enumerate(value.shape, rank - value.rank) if value else ()
    return all(size == 1 or axis in axes for axis, size in sizes)


def _parameter(
    b: Builder, x: Value, given: Value | None, absent: int, axes: Sequence[int]
) -> Value:
    """A scale or an offset in the shape that these axes of `x` have."""
    sizes = [b.dim(x, axis) for axis in axes]
    if given is None:
        return b.fill(sizes, absent, x.dtype)
    given = b.squeeze(b.at_rank(given, x.rank), set(range(x.rank)) - set(axes))
    is_whole = given.shape == tuple(x.shape[axis] for axis in axes)
    return given if is_whole else b.broadcast_to(given, sizes)


@rules.kernel({ops.LayerNorm: "LayerNormalization"})
def normalization(m: TargetMatch) -> Replacement:
    """The operators normalise the last axes, with a scale along those or along the channels."""
    b, (x, scale, offset), axes, epsilon = m.b, m.inputs, m.attrs["axes"], m.attrs["epsilon"]
    rank = x.rank
    if axes != tuple(range(axes[0], rank)):
        return None

    def fits(own_axes: Sequence[int]) -> bool:
        return all(_varies_only_on(value, own_axes, rank) for value in (scale, offset))

    is_image = axes[0] == 2 and fits([1]) and m.has_kernel("InstanceNormalization")
    if m.opset >= 17 and fits(axes) and not (is_image and rank > 3):
        operands = [
            _parameter(b, x, scale, 1, axes),
            *([_parameter(b, x, offset, 0, axes)] if offset else []),
        ]
        return m.write("LayerNormalization", x, *operands, axis=axes[0] - rank, epsilon=epsilon)
    if is_image:
        operands = [_parameter(b, x, scale, 1, [1]), _parameter(b, x, offset, 0, [1])]
        return m.write("InstanceNormalization", x, *operands, epsilon=epsilon)
    if m.opset < 17 or not (scale or offset):
        return None
    y = b.layer_norm(x, None, None, axes, epsilon)
    y = y * scale if scale else y
    return y + offset if offset else y


@rules.kernel({ops.RMSNorm: "RMSNormalization"})
def rms_normalization(m: TargetMatch) -> Replacement:
    """Before opset 23, it is spelt in the very pattern that onnxruntime fuses."""
    b, (x, scale), axes, epsilon = m.b, m.inputs, m.attrs["axes"], m.attrs["epsilon"]
    if axes != (x.rank - 1,) or not _varies_only_on(scale, axes, x.rank):
        return None
    scale = _parameter(b, x, scale, 1, axes)
    if m.opset >= 23:
        return m.write("RMSNormalization", x, scale, axis=-1, epsilon=epsilon)
    if x.dtype != "float32":
        return None  # Unfused, the squares could overflow.
    return b.mul(scale, x / b.sqrt(b.reduce_mean(b.pow(x, 2), axes, True) + epsilon))
