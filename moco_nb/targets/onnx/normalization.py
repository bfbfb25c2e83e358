"""Layer, instance and RMS normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import ops
from moco_nb.ir import Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()


def _varies_only_on(value: Value | None, axes: Sequence[int], rank: int) -> bool:
    sizes = enumerate(value.shape, rank - value.rank) if value else ()
    return all(size == 1 or axis in axes for axis, size in sizes)


@rules.kernel({ops.LayerNorm: "LayerNormalization"})
def normalization(m: TargetMatch) -> Replacement:
    """The operators normalise the last axes, with a scale along those or along the channels."""
    b, (x, scale, offset), axes, epsilon = m.b, m.inputs, m.attrs["axes"], m.attrs["epsilon"]
    rank = x.rank
    if axes != tuple(range(axes[0], rank)):
        return None

    def fits(own_axes: Sequence[int]) -> bool:
        return all(_varies_only_on(value, own_axes, rank) for value in (scale, offset))

    def spread(value: Value | None, absent: int, own_axes: Sequence[int]) -> Value:
        sizes = [b.dim(x, axis) for axis in own_axes]
        if value is None:
            return b.fill(sizes, absent, x.dtype)
        value = b.squeeze(b.at_rank(value, rank), set(range(rank)) - set(own_axes))
        is_whole = value.shape == tuple(x.shape[axis] for axis in own_axes)
        return value if is_whole else b.broadcast_to(value, sizes)

    is_image = axes[0] == 2 and fits([1]) and m.has_kernel("InstanceNormalization")
    if m.opset >= 17 and fits(axes) and not (is_image and rank > 3):
        operands = [spread(scale, 1, axes), *([spread(offset, 0, axes)] if offset else [])]
        return m.write("LayerNormalization", x, *operands, axis=axes[0] - rank, epsilon=epsilon)
    if is_image:
        operands = [spread(scale, 1, [1]), spread(offset, 0, [1])]
        return m.write("InstanceNormalization", x, *operands, epsilon=epsilon)
    if m.opset < 17 or not (scale or offset):
        return None
    y = b.layer_norm(x, None, None, axes, epsilon)
    y = y * scale if scale else y
    return y + offset if offset else y
