"""Mixed precision: reaches `min_snr` by leaving as few layers as it can in float."""

from __future__ import annotations

from collections.abc import Collection

from moco_nb.ir import Value
from moco_nb.quantize.bias_correction import correct_drift
from moco_nb.quantize.loops import loops_of
from moco_nb.quantize.operators import MOVES, data_inputs, fused_activation
from moco_nb.quantize.placement import weights_of
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.qdq import assemble
from moco_nb.quantize.ranking import Unit
from moco_nb.quantize.search import Search

_PASSES_TO_CORRECT = 3
"""Correcting the drift runs the samples twice, and confirming the result once more."""


def reach_min_snr(plan: Plan, decisions: Decisions) -> Plan:
    """Searches for a full-integer plan in which the worst output of any signature has `min_snr`.

    The corrections for drift hold for one choice of float layers only, so the search does without.
    """
    if (min_snr := plan.options.min_snr) is None:
        return plan

    def in_float(units: Collection[Unit]) -> Plan:
        added = {y: f"min_snr={min_snr:g} needs that" for unit in units for y in unit}
        return plan._replace(float_reasons={**plan.float_reasons, **added}, drift={}, replayed={})

    search = Search(plan, lambda units: assemble(in_float(units)), min_snr)
    if (snr := search.snr(assemble(plan))) >= search.goal:
        return plan
    found = in_float(search.fewest_in_float(dict.fromkeys(_units(plan), 1), snr, decisions))
    is_skipped = correct_drift.__name__ in plan.options.skip_passes
    if is_skipped or not search.can_afford(_PASSES_TO_CORRECT):
        return found
    corrected = correct_drift(found, {})
    return corrected if search.snr(assemble(corrected)) >= search.goal else found


def _units(plan: Plan) -> list[Unit]:
    units, fused = dict[Value, Unit](), set()
    loops = loops_of(*plan.signatures.graphs.values())
    loop_of = {y: loop.node.output for loop in loops for y in loop.body.producers}
    for node in plan.integer_nodes():
        if node not in fused and (node.op not in MOVES or any(v.const for v in data_inputs(node))):
            fused.add(activation := fused_activation(plan.graph, node, plan.target.kernels))
            key = loop_of.get(node.output) or weights_of(node) or node.output
            units[key] = (*units.get(key, ()), *(n.output for n in (node, activation) if n))
    return list(units.values())
