"""What the ops that only Circle has mean in Canonical. Importing this registers the lowerings."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.circle.dialect import circle
from moco_nb.dialects.tfl.lower.operands import on_reals
from moco_nb.errors import Unsupported
from moco_nb.ir import Value


@circle.op("INSTANCE_NORM")
@on_reals
def instance_norm(
    b: Builder, x: Value, scale: Value, offset: Value, *, epsilon: float = 0
) -> Value:
    """An image has its channels last, but a sequence has them first."""
    channels = 1 if x.rank == 3 else x.rank - 1
    reals = (b.dequantize(v) if v.type.quantization else v for v in (scale, offset))
    scale, offset = (b.along(b.reshape(v, [-1]), channels, x.rank) for v in reals)
    return b.layer_norm(x, scale, offset, set(range(1, x.rank)) - {channels}, epsilon)


@circle.op("RMS_NORM")
@on_reals
def rms_norm(
    b: Builder, x: Value, scale: Value, offset: Value | None = None, *, epsilon: float = 0
) -> Value:
    y = b.rms_norm(x, scale, [-1], epsilon)
    return y + offset if offset else y


@circle.op("ROPE")
@on_reals
def rope(b: Builder, x: Value, sines: Value, cosines: Value, *, mode: str = "GPT_NEOX") -> Value:
    """Rotary position embedding (Su et al. 2021), pairing the two halves of the last axis."""
    if mode != "GPT_NEOX":
        raise Unsupported(f"no runtime defines the mode {mode}")
    first, second = b.split(x, -1, 2)
    return x * cosines + b.concat([-second, first], -1) * sines
