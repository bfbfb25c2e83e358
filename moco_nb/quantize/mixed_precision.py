"""Mixed precision: reaches `min_snr` by leaving as few layers as it can in float."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial

from moco_nb.canonical import interpreter
from moco_nb.errors import Unsupported, UsageError
from moco_nb.ir import Array, Graph, Node, Value
from moco_nb.progress import progress
from moco_nb.quantize.bias_correction import correct_for_activations
from moco_nb.quantize.calibration import Calibrated
from moco_nb.quantize.damage import output_snr
from moco_nb.quantize.operators import MOVES, data_inputs, fused_activation, is_real
from moco_nb.quantize.placement import weights_of
from moco_nb.quantize.qdq import Plan, assemble
from moco_nb.rewrite import Decision, Log

Unit = tuple[Node, ...]
"""Nodes that change precision together: all users of one weight, with their fused activations."""


def reach_min_snr(plain: Plan, corrected: Plan, min_snr: float, log: Log) -> Plan:
    """A plan in which the worst output of any signature has `min_snr`, found by a greedy search.

    `corrected` is `plain` with its biases corrected for rounded activations, if that step ran.
    Those corrections hold for one choice of float layers only, so the search does without them.
    """
    model, signatures, samples = plain.model, plain.model.signatures, plain.model.samples
    exact = signatures.reference
    if not any(is_real(value) for graph in exact.values() for value in graph.outputs):
        raise UsageError("min_snr= needs a float output to measure. Name one with outputs=.")

    def outputs(key: str, graph: Graph) -> Iterator[list[Array]]:
        return map(partial(interpreter.run, signatures.runnable(key, graph)), samples[key])

    wanted = {key: list(outputs(key, graph)) for key, graph in exact.items()}

    def snr(plan: Plan) -> float:
        got = {key: outputs(key, assembly.graph) for key, assembly in assemble(plan).items()}
        return min(output_snr(model, key, got[key], wanted[key]) for key in got)

    def in_float(units: Iterable[Unit]) -> Plan:
        nodes, reason = (node for unit in units for node in unit), f"min_snr={min_snr:g} needs that"
        return plain._replace(model=model.with_float(nodes, reason))

    if snr(corrected) >= min_snr:
        return corrected
    units = _units(model)
    if (best := snr(in_float(units))) < min_snr:
        raise Unsupported(
            f"min_snr={min_snr:g} is out of reach: with every layer in float the worst output has "
            f"{best:.1f} dB. Lower it{', or leave io_dtype= out' if signatures.io_dtype else ''}."
        )
    alone = {
        unit: snr(in_float(other for other in units if other is not unit))
        for unit in progress(units, "Ranking layers")
    }
    ranked = sorted(units, key=alone.__getitem__)

    def is_enough(units: Iterable[Unit]) -> bool:
        return snr(in_float(units)) >= min_snr

    raised = ranked[: bisect_left(range(len(ranked)), True, 1, key=lambda n: is_enough(ranked[:n]))]
    for unit in progress(raised[-2::-1], "Lowering layers again"):
        if is_enough(fewer := [other for other in raised if other is not unit]):
            raised = fewer
    for unit in units:
        outcome = "It stays float" if unit in raised else "It is quantised"
        text = f"{outcome}. Quantising it alone leaves {alone[unit]:.0f} dB at the worst output."
        log.decisions += [Decision("reach_min_snr", node, text) for node in unit]
    plan = in_float(raised)
    if corrected is plain:
        return plan
    corrected = correct_for_activations(plan, Log())
    return corrected if snr(corrected) >= min_snr else plan


def _units(model: Calibrated) -> list[Unit]:
    units: dict[Value, Unit] = {}
    fused = set()
    for node in model.integer_nodes():
        if node not in fused and (node.op not in MOVES or any(v.const for v in data_inputs(node))):
            fused.add(activation := fused_activation(model.graph, node, model.target.kernels))
            key = weights_of(node) or node.output
            units[key] = (*units.get(key, ()), node, *filter(None, [activation]))
    return list(units.values())
