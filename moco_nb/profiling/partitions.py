"""Says which operator of a partition each of XNNPACK's kernels stands for.

XNNPACK reports only the names of its kernels, in the order that they ran. That is the order of
the operators, but it drops some, fuses others and adds kernels of its own. So the two lists are
aligned, as a longest common subsequence in which a layer outweighs any other match.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from moco_nb.targets.profiles.xnnpack import ACTIVATING_KERNEL, PREPARING_KERNELS, RULES

_LAYERS = "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"
_LAYER_WEIGHT = 100


def _kind(kernel: str) -> str:
    """The name without its layout and dtypes, as "Softmax" of "Softmax (NC, F32)"."""
    return kernel.partition(" (")[0]


def _score(op: str, kind: str) -> int:
    """The first of an op's kernels is its usual one, and is preferred."""
    if op not in RULES or kind not in (known := RULES[op].kernels):
        return 0
    return (_LAYER_WEIGHT if op in _LAYERS else 2) + (kind == known[0])


def _aligned(ops: Sequence[str], kinds: Sequence[str]) -> dict[int, int]:
    """For the position of each kernel that has a partner, the position of that op."""
    scores = {op: np.array([_score(op, kind) for kind in kinds], np.int32) for op in set(ops)}
    best = np.zeros((len(ops) + 1, len(kinds) + 1), np.int32)
    for i, op in enumerate(ops):
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + scores[op]))
    pairs, i, j = {}, len(ops), len(kinds)
    while i and j:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs[j] = i
    return pairs


def owners(ops: Sequence[str], kernels: Sequence[str]) -> list[int]:
    """For each kernel, the position in `ops` of the operator that is charged with its time.

    A kernel with no partner goes to the layer that it prepares data for, or to the operator whose
    activation it is. Any other is a fusion of the operators that have no kernel at that place.
    """
    kinds = list(map(_kind, kernels))
    pairs, found, before = _aligned(ops, kinds), list[int](), -1
    following = [len(ops)] * (len(kinds) + 1)
    for j in reversed(range(len(kinds))):
        following[j] = pairs.get(j, following[j + 1])
    for j, kind in enumerate(kinds):
        after = following[j]
        if j in pairs:
            owner = before = after
        elif kind in PREPARING_KERNELS and after < len(ops) and ops[after] in _LAYERS:
            owner = after
        elif kind == ACTIVATING_KERNEL and before >= 0:
            owner = before
        else:
            idle = [i for i in range(before + 1, after) if ops[i] not in ("DEQUANTIZE", "DENSIFY")]
            owner = idle[-1] if idle else max(before, 0)
        found.append(owner)
    return found
