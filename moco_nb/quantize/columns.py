"""What a layer's columns, the weights that read each input channel, say about those channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Node
from moco_nb.quantize.gain_sites import Site
from moco_nb.quantize.operators import Layer, has_weights
from moco_nb.quantize.scales import has_own_levels, in_rows, magnitudes, median

DEAD = 1e-3
"""A channel of under this share of the largest one's size has been switched off by training."""
_SAMPLED_RUNS, _RUN = 8, 16
_FEWEST_CENTRED, _WORTH_CENTRING = 256, 1.4
_UNEVEN_PARTS, _LARGEST_LEVEL = 1.25, 4


class Columns(NamedTuple):
    """A summary of some rows of a layer's weights."""

    sizes: Array
    """The root mean square of each column."""
    can_change: bool
    """False if the weights are not finite, or lie on a grid or in clusters that they must keep."""

    @staticmethod
    def of(node: Node) -> Columns:
        """Reads the layer's weights."""
        rows = _some_rows(Layer(node))
        with np.errstate(all="ignore"):
            sizes = np.sqrt(np.einsum("ijk,ijk->k", rows, rows) / rows[..., 0].size)
        is_finite = bool(np.isfinite(sizes).all())
        return Columns(sizes, is_finite and not has_own_levels(in_rows(rows)[0]))


def usual(sizes: Array) -> float:
    """The median, without the dead channels. It is never zero."""
    return median(sizes[sizes >= DEAD * sizes.max()]) or 1.0


def _some_rows(layer: Layer) -> Array:
    """Runs of outputs from all over the weights, as [outputs, taps, inputs]."""
    weights = layer.weights.array
    if layer.outputs > _SAMPLED_RUNS * _RUN:
        starts = np.arange(_SAMPLED_RUNS) * (layer.outputs // _SAMPLED_RUNS)
        weights = np.concatenate([weights[start : start + _RUN] for start in starts])
    moved = np.moveaxis(weights, -1 if layer.node.attrs.get("channels_last", True) else 1, -1)
    return np.reshape(moved, (len(weights), -1, layer.inputs))


def common_row(layer: Layer, gains: Array) -> Array | None:
    """What a wide dense layer's rows share, if it would set their scales, as in a tied head."""
    if layer.node.op is not ops.Dense or min(layer.inputs, layer.outputs) < _FEWEST_CENTRED:
        return None
    common = (rows := _some_rows(layer)[:, 0]).mean(axis=0)
    before, after = (usual(magnitudes(each * gains)) for each in (rows, rows - common))
    return np.asarray(common) if before > _WORTH_CENTRING * after else None


def part_levels(
    graph: Graph, sites: Sequence[Site], columns_of: Callable[[Node], Columns]
) -> dict[Node, Array]:
    """For layers that each make one part of a concatenation, what to divide their channels by.

    The parts share a scale at run time, and one with small columns is likely to be large. That
    holds for each channel where a batch norm's scale has moved into the columns and only its shift
    is left, as in DenseNet. Elsewhere a whole part moves, and only half of the way.
    """
    parts: dict[Node, list[tuple[Node, slice, bool]]] = {}
    for site in (site for site in sites if site.carriers and has_weights(site.source)):
        for node, (x, _, start) in site.layers:
            maker = graph.producers[x]
            before = graph.producers.get(maker.inputs[0])
            is_shifted = bool(maker.op is ops.Relu and before and before.op is ops.Add)
            if is_shifted or (maker.op is ops.Concat and graph.use_counts[x] == 1):
                part = site.source, slice(start, start + site.width), is_shifted
                parts.setdefault(node, []).append(part)
    found: dict[Node, list[Array]] = {}
    for node, each in parts.items():
        if (columns := columns_of(node)).can_change:
            sizes = columns.sizes / _level(columns.sizes, [place for _, place, _ in each])
            for source, place, is_shifted in each:
                own = sizes[place]
                own = own if is_shifted else np.full_like(own, usual(own) ** 0.5)
                found.setdefault(source, []).append(own)
    levels = {}
    for source, each_reader in found.items():
        sizes = np.sqrt(np.square(each_reader).mean(axis=0))
        if max(sizes.max(), 1 / max(sizes.min(), DEAD)) >= _UNEVEN_PARTS:
            levels[source] = 1 / sizes.clip(1 / _LARGEST_LEVEL, _LARGEST_LEVEL)
    return levels


def _level(sizes: Array, parts: Sequence[slice]) -> float:
    """The usual size of the columns that lie in no part and so cannot change, or of the first."""
    is_fixed = np.ones(len(sizes), bool)
    for part in parts:
        is_fixed[part] = False
    return usual(sizes[is_fixed if is_fixed.any() else min(parts, key=lambda part: part.start)])
