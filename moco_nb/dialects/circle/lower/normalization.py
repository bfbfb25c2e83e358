"""The normalising layers that only Circle has."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.dialects.circle.dialect import circle
from moco_nb.dialects.tfl.lower.operands import on_reals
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
