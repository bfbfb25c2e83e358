"""Reaches `min_snr` by leaving as few layers as it can in float."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

from moco_nb.canonical import interpreter
from moco_nb.errors import Unsupported, UsageError
from moco_nb.ir import Graph, Node
from moco_nb.progress import progress
from moco_nb.quantize import kernels
from moco_nb.quantize.assemble import assemble
from moco_nb.quantize.damage import output_snr
from moco_nb.quantize.drift import correct_drift
from moco_nb.quantize.plan import Plan
from moco_nb.rewrite import Log

Unit = tuple[Node, ...]
"""A node, with the activation that its kernel applies."""


def reach_min_snr(plan: Plan, graph: Graph, log: Log) -> Graph:
    goal = plan.options.min_snr
    if goal is None:
        return graph
    if not any(map(kernels.is_real, graph.outputs)):
        raise UsageError("min_snr= needs a float output to measure. Name one with outputs=.")
    wanted = [interpreter.run(plan.reference, feed) for feed in plan.feeds]
    units = _units(plan, graph)

    def snr(raised: Iterable[Unit]) -> float:
        integer = plan.integer - {node.output for unit in raised for node in unit}
        return output_snr(plan, assemble(plan, graph, integer).graph, wanted)

    if snr([]) >= goal:
        return graph
    corrects_drift, plan.drifts = bool(plan.drifts), {}
    if (best := snr(units)) < goal:
        raise Unsupported(
            f"min_snr={goal:g} is out of reach: with every layer in float the worst output has "
            f"{best:.1f} dB. Lower it{', or leave io_dtype= out' if plan.options.io_dtype else ''}."
        )
    alone = {
        unit: snr(other for other in units if other is not unit)
        for unit in progress(units, "Ranking layers")
    }
    ranked = sorted(units, key=alone.__getitem__)
    count = bisect_left(range(len(ranked)), True, 1, key=lambda n: snr(ranked[:n]) >= goal)
    raised = ranked[:count]
    for unit in progress(raised[-2::-1], "Lowering layers again"):
        if snr(fewer := [other for other in raised if other is not unit]) >= goal:
            raised = fewer
    names = ", ".join(repr(unit[0].name) for unit in units if unit in raised)
    log.notes.append(
        f"To reach min_snr={goal:g}, {len(raised)} of {len(units)} layers stay float: {names}."
    )
    plan.integer -= {node.output for unit in raised for node in unit}
    if corrects_drift:
        correct_drift(plan, graph, log)
        if snr([]) < goal:
            plan.drifts = {}
    return graph


def _units(plan: Plan, graph: Graph) -> list[Unit]:
    units: list[Unit] = []
    fused = set()
    for node in plan.nodes(graph):
        is_table = any(value.const for value in kernels.data_inputs(node))
        if node not in fused and (node.op not in kernels.MOVES or is_table):
            activation = kernels.fused_activation(graph, node)
            units.append((node, activation) if activation else (node,))
            fused.add(activation)
    return units
