"""Recognises weights that were clustered: trained to share a few values, so that they compress."""

from __future__ import annotations

import numpy as np

from moco_nb.ir import Array

MOST_CLUSTERS = 128
_GLANCE = 160
"""This many weights of the first output are enough to rule out most layers."""
_SAMPLED_COLUMNS = 1024
_SAMPLED_WEIGHTS = 2**14


def is_clustered(weights: Array) -> bool:
    """Whether the weights of each output, along the first axis, share a few values other than zero.

    Among n clusters, two weights of an output are equal at least once in n tries. Unlike a count of
    the values, that also shows in rows as short as a depthwise kernel, after a batch norm has given
    each row its own values. Weights that were once float16 or bfloat16 are equal far more seldom.
    """
    if not weights.size or len(set(weights[0].ravel()[:_GLANCE].tolist())) > MOST_CLUSTERS + 1:
        return False
    columns = min(weights[0].size, _SAMPLED_COLUMNS)
    rows = weights[:: max(len(weights) * columns // _SAMPLED_WEIGHTS, 1)]
    sample = np.sort(rows.reshape(len(rows), -1)[:, :columns], axis=1)
    starts = _starts_of_runs(sample)
    runs = np.diff(np.flatnonzero(starts), append=sample.size)[sample[starts] != 0]
    counts = np.count_nonzero(sample, axis=1)
    equal_pairs, all_pairs = (runs * (runs - 1)).sum(), (counts * (counts - 1)).sum()
    is_few = starts.sum(axis=1).max(initial=0) <= MOST_CLUSTERS + 1
    return bool(is_few and 0 < all_pairs <= MOST_CLUSTERS * equal_pairs)


def palettes(rows: Array) -> tuple[Array, Array]:
    """The distinct values of each row and how often each occurs, both padded with zeros."""
    ordered = np.sort(rows, axis=1)
    starts = _starts_of_runs(ordered)
    sizes = starts.sum(axis=1, keepdims=True)
    is_used = np.arange(sizes.max()) < sizes
    values, counts = np.zeros((2, *is_used.shape), np.float32)
    values[is_used] = ordered[starts]
    counts[is_used] = np.diff(np.flatnonzero(starts), append=rows.size)
    return values, counts


def _starts_of_runs(ordered: Array) -> Array:
    starts = np.ones(ordered.shape, bool)
    starts[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    return starts
