"""The pass that makes the integer graph, and says what is wrong with it."""

from __future__ import annotations

import warnings
from collections import Counter

from moco_nb.canonical import ops
from moco_nb.errors import printable
from moco_nb.ir import Graph, Node, Value
from moco_nb.quantize import kernels
from moco_nb.quantize.assemble import assemble, with_integer_ends
from moco_nb.quantize.damage import Damage, measure
from moco_nb.quantize.outputs import TELLING_ROWS, TELLING_SHARE
from moco_nb.quantize.plan import Plan
from moco_nb.quantize.storage import shrink_weights
from moco_nb.rewrite import Log, Match

_CLEAN_DB = 40.0
"""About what one rounding to 8 bits leaves."""
_RUINED_DB = 10
_ERASED_DB = 1
_SAMPLES_TO_VERIFY = 16
_NOT_COMPUTE = kernels.MOVES | {ops.Concat, ops.Cast}


def quantize_graph(plan: Plan, graph: Graph, log: Log) -> Graph:
    assembly = assemble(plan, graph, plan.integer)
    if plan.options.min_snr is None:
        assembly = assembly._replace(graph=_with_small_recurrent_weights(plan, assembly.graph))
    result, io_dtype = assembly.graph, plan.options.io_dtype
    _note_float_nodes(plan, assembly.left, log)
    if plan.feeds:
        damage = measure(plan, assembly)
        _warn_of_ruin(plan, damage, log)
        calibration = result.calibration._replace(
            samples=plan.feeds[:_SAMPLES_TO_VERIFY],
            damage=tuple(damage.values()),
            clipped_ranges={value.name: span for value, span in plan.meant_ranges().items()},
        )
        result = result.replace(calibration=calibration)
    plan.release()
    return with_integer_ends(result, io_dtype) if io_dtype else result.pruned()


def _with_small_recurrent_weights(plan: Plan, graph: Graph) -> Graph:
    """Loops and branches compute in float, but their weights need not take the space of floats."""

    def is_recurrent(m: Match) -> bool:
        return m.graph is not graph or m.node.op in (ops.LSTM, ops.GRU)

    return shrink_weights(plan.options, is_recurrent).run(graph, Log())


def _note_float_nodes(plan: Plan, left: list[Node], log: Log) -> None:
    """Of those that the user did not ask for."""
    able = {node.output for node in kernels.integer_nodes(plan.reference, plan.dtype)}
    computing = [
        node
        for node in left
        if node.op not in _NOT_COMPUTE and any(v.dtype.startswith("float") for v in node.outputs)
    ]
    exact = {node.output for node in kernels.exact_nodes(plan.reference)}
    no_range = "no usable range is known" if plan.feeds else "no range was learned or calibrated"
    for nodes, reason in (
        ([n for n in computing if n.output in exact], "sizes and coordinates must be exact"),
        (
            [n for n in computing if n.output not in able and n.output not in exact],
            "they or their readers have no integer kernel",
        ),
        ([n for n in computing if n.output in plan.integer], no_range),
    ):
        if nodes:
            counts = Counter(node.op.name for node in nodes)
            listed = ", ".join(f"{count} {op}" for op, count in counts.items())
            log.notes.append(f"Left in float, as {reason}: {listed}, from {nodes[0].name!r} on.")


def _warn_of_ruin(plan: Plan, damage: dict[Value, Damage], log: Log) -> None:
    graph = plan.reference
    for name, value in zip(graph.output_names, graph.outputs):
        if not (found := damage.get(value)):
            continue
        if found.snr < _RUINED_DB:
            harm = f"leaves {name!r} with a signal-to-noise ratio of {found.snr:.0f} dB"
        elif _loses_channels(plan, value, found):
            harm = f"erases channel {found.worst_channel} of {name!r}"
        else:
            continue
        worst = _steepest_fall(graph, damage)
        text = (
            f"Quantising {harm}. The most is lost at {worst.node!r} ({worst.op}). "
            "See result.damage(), and try min_snr=, keep_float= or quantize='int16x8'."
        )
        log.notes.append(text)
        warnings.warn(printable(text), RuntimeWarning, stacklevel=1)


def _steepest_fall(graph: Graph, damage: dict[Value, Damage]) -> Damage:
    """The tensor whose ratio is furthest below that of the worst tensor it is computed from."""
    inherited: dict[Value, float] = {}
    falls = {value: _CLEAN_DB - damage[value].snr for value in graph.inputs if value in damage}
    for node in graph.nodes:
        before = [
            damage[v].snr if v in damage else inherited.get(v, _CLEAN_DB) for v in node.inputs
        ]
        for value in node.outputs:
            inherited[value] = min([*before, _CLEAN_DB])
            if value in damage:
                falls[value] = inherited[value] - damage[value].snr
    return damage[max(falls, key=falls.__getitem__)]


def _loses_channels(plan: Plan, value: Value, damage: Damage) -> bool:
    """An improbable class or a unit that seldom fires is rightly rounded to zero."""
    seen, producer = plan.observed.get(value), plan.reference.producers.get(value)
    if not seen or not producer or producer.op in kernels.FIXED_GRIDS["int8"]:
        return False
    if seen.count < TELLING_ROWS or not seen.rows.all():
        return False
    lost = sum(snr < _ERASED_DB for snr in damage.channel_snr)
    return lost >= TELLING_SHARE * len(damage.channel_snr)
