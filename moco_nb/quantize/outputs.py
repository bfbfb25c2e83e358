"""Finds the outputs that one integer grid would ruin, and saves them or refuses."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from moco_nb.canonical import ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Graph, Node, Quantization
from moco_nb.quantize import kernels
from moco_nb.quantize.plan import Plan
from moco_nb.rewrite import Log

TELLING_ROWS = 16
"""Fewer values of a channel say little about it."""
TELLING_SHARE = 0.1
"""Fewer lost channels than this are chance: among many logits, some stay near zero."""
_MOST_NOISE = 0.1
_CAN_MIX_RANGES = kernels.WEIGHTED | kernels.ARITHMETIC


def _last_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes whose results reach an output with nothing but movement on the way."""
    wanted = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            yield node
            if node.op in kernels.MOVES or node.op is ops.Concat:
                wanted.update(kernels.data_inputs(node))


def concats_at_outputs(graph: Graph) -> list[Node]:
    """Joining after dequantising costs nothing, and lets each part keep its own scale."""
    return [node for node in _last_nodes(graph) if node.op is ops.Concat]


def protect_outputs(plan: Plan, graph: Graph, log: Log) -> Graph:
    io_dtype = plan.options.io_dtype
    for node in _last_nodes(graph):
        is_rounded = node.output in plan.integer or io_dtype
        if not is_rounded or not (loss := _loss(plan, node)):
            continue
        if io_dtype:
            wider = "" if io_dtype == "int16" else ", use quantize='int16x8'"
            raise Unsupported(
                f"With io_dtype={io_dtype!r}, {node.name!r} ({node.op}) has one scale for its "
                f"whole result, which would {loss}. Leave io_dtype= out{wider}, or name tensors "
                "before it as separate outputs=."
            )
        plan.integer.remove(node.output)
        log.notes.append(f"{node.name!r} ({node.op}) stays float: {plan.dtype} would {loss}.")
    return graph


def _loss(plan: Plan, node: Node) -> str | None:
    seen = plan.observed.get(node.output)
    if not seen or not seen.is_bounded:
        return None
    if fixed := kernels.FIXED_GRIDS[plan.dtype].get(node.op):
        is_lost = _is_too_coarse(fixed, seen.rows)
        return (
            f"round away values that are at most {seen.magnitudes.max():.2g}" if is_lost else None
        )
    if not (grid := plan.grid(node.output)):
        return None
    if node.op is ops.Concat:
        parts = {
            repr(value.name): plan.observed[value].magnitudes.max()
            for value in node.inputs
            if value in plan.observed and plan.observed[value].count
        }
        fewest_steps, fewest_parts = 4, 1.0
    elif node.op in _CAN_MIX_RANGES and seen.count >= TELLING_ROWS:
        parts = {f"channel {index}": size for index, size in enumerate(seen.magnitudes)}
        fewest_steps, fewest_parts = 2, TELLING_SHARE * len(parts)
    else:
        return None
    step = grid.scale
    lost = [part for part, size in parts.items() if step * 1e-6 < size < step * fewest_steps]
    if len(lost) < max(fewest_parts, 1):
        return None
    return f"erase {lost[0]} (at most {parts[lost[0]]:.2g}, in steps of {step:.2g})"


def _is_too_coarse(grid: Quantization, rows: Array) -> bool:
    error = rows - np.rint(rows / grid.scale) * grid.scale
    return bool(np.square(error).sum() > _MOST_NOISE * np.square(rows).sum())
