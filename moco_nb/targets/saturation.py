"""When sums of 8-bit products no longer fit the integers that kernels hold them in.

On x86 without VNNI, onnxruntime uses `vpmaddubsw`, which multiplies two neighbouring int8 weights
by two uint8 activations and adds the products in 16 bits, with saturation.
"""

from __future__ import annotations

import numpy as np

from moco_nb.ir import Array

LARGEST_PAIR_SUM = 128
"""255 times this still fits in 16 bits."""
MOST_BYTE_PRODUCTS = 2**31 // 255**2
"""How many products of two 8-bit activations an int32 can sum."""


def is_depthwise(outputs: int, inputs_per_group: int, groups: int) -> bool:
    """The depthwise kernel widens each weight first, so it cannot saturate."""
    return inputs_per_group == 1 and outputs == groups


def pairs(rows: Array) -> tuple[Array, Array]:
    """Views of the first and the second weight of each pair.

    A row has the weights of one output, tap by tap, with the input channels varying fastest.
    """
    return rows[..., :-1:2], rows[..., 1::2]


def can_saturate(rows: Array) -> bool:
    """Whether some activations would make the products of some pair of these weights saturate."""
    sums = np.add(*pairs(rows), dtype=np.int16)
    return bool(max(sums.max(initial=0), -sums.min(initial=0)) > LARGEST_PAIR_SUM)
