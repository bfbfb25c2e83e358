"""Whether a layer's weights can take a scale without overflowing or losing their digits."""

from __future__ import annotations

import numpy as np

from moco_nb.ir import Array, Value
from moco_nb.ir.dtypes import float_limits

_SAMPLES = 256
_FAR_FROM_LIMITS = 2.0**-50, 2.0**50
_FEW_STEPS, _MILD_FACTORS = 4, (2.0**-12, 2.0**12)
"""Weights far from the limits stay within them after this many factors in this range."""
_DEAD_SHARE = 2.0**-10
"""A channel whose weights are this much smaller than the largest may have died in training."""


def weights_can_take(
    weights: Value, factors: Array, axis: int, input_axis: int, stored_as: str | None
) -> bool:
    """Whether every input and output channel keeps its digits when the weights are scaled.

    Even a channel of small weights matters, since it may meet large inputs. `factors` run along
    `axis`, which is 0 for the outputs or `input_axis`. `stored_as` is the dtype that the file will
    narrow the weights to, if any.
    """
    dtype, sizes = stored_as or weights.dtype, np.abs(factors)
    if not weights.type.size or (dtype != "float16" and _is_far_from_limits(weights, sizes)):
        return True
    kernel_axes = tuple(set(range(weights.rank)) - {0, input_axis})
    before = np.abs(weights.array).max(kernel_axes).astype(np.float64)
    with np.errstate(all="ignore"):
        after = before * (sizes if axis else sizes.reshape(-1, 1))
    if not after.max() <= float_limits(dtype).largest:
        return False
    return not any(_underflows(before.max(i), after.max(i), dtype) for i in (0, 1))


def _is_far_from_limits(weights: Value, sizes: Array) -> bool:
    """Settles ordinary float32 layers from a sample, so that their weights need not be read."""
    assert weights.const
    if steps := weights.const.steps:  # Sampling a lazy constant would compute all of it.
        return steps <= _FEW_STEPS and np.array_equal(sizes, sizes.clip(*_MILD_FACTORS))
    sample = weights.array.flat[:: weights.const.size // _SAMPLES + 1]
    low, high = _FAR_FROM_LIMITS
    peak = float(np.abs(sample).max())
    return low < peak * float(sizes.min()) and peak * float(sizes.max()) < high


def _underflows(before: Array, after: Array, dtype: str) -> bool:
    """Whether a live channel loses digits, given its largest weight before and after scaling."""
    floor = float_limits(dtype).smallest_normal
    if dtype != "float16":
        floor *= 2**24  # Runtimes flush these types' subnormals, so all digits need to be above.
    is_dead = (before < floor) & (before < _DEAD_SHARE * before.max())
    return bool(((after > 0) & (after < np.minimum(before, floor)) & ~is_dead).any())
