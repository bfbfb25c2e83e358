"""Picks the kernel of each layer beside a float stream, by the noise that its roundings would add.

An integer kernel rounds all its data with one scale, and all its result with another. A hybrid
kernel finds a scale for each row of the data at run time and gives floats, so one token's massive
activations cost the others nothing. Whichever it is, the weights are the same integers.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Node, Value
from moco_nb.ir.dtypes import SUB_BYTE
from moco_nb.ir.empty import EMPTY
from moco_nb.measures import decibels
from moco_nb.quantize.norms import readers
from moco_nb.quantize.operators import Layer, fused_activation, is_table_lookup
from moco_nb.quantize.placement import range_owners
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.quantize.statistics import TensorStatistics
from moco_nb.quantize.streams import borders
from moco_nb.quantize.weight_only import FORMATS, is_row_lookup
from moco_nb.targets.integer_notes import HYBRID

_INTEGER_DB = 28.0
"""The least ratio for an integer kernel, where a hybrid one would be about as fast."""
_FALLBACK_DB = 24.0
"""The least for the best 8-bit kernel. It is lower, as the float one is a few times slower."""
_MASSIVE = 32
"""How many times the range of a typical row a massive one has."""
_FEWEST_TO_CENTRE = 8
_OUTLIERS = "8 bits are too few for the outliers in the data, so only the weights are rounded"
_LOOKUP = "one scale would not suit all the rows of a table"
_AFTER_FLOAT = "the layer before gives floats"


def choose_kernels(plan: Plan, decisions: Decisions) -> Plan:
    """Prefers an integer kernel, then a hybrid one, and then floats with int8 weights."""
    if not (bordering := _beside_stream(plan)):
        return plan
    float_data, float_results, floats = dict[Value, str](), set[Value](), dict(plan.float_reasons)
    for node in filter(partial(_has_choice, plan), bordering):
        noise, y = _LayerNoise(node, plan), node.output
        has_hybrid, gives_floats = _has_hybrid_kernel(node, plan), _can_give_floats(node, plan)
        text = f"An integer kernel leaves an estimated {noise.integer_db:.0f} dB"
        if noise.integer_db >= (_INTEGER_DB if has_hybrid else _FALLBACK_DB):
            float_results.update([y] * gives_floats)
            decisions[y] = f"{text}, which is enough."
            continue
        if has_hybrid and noise.hybrid_db >= _FALLBACK_DB:
            float_data[y] = HYBRID
            decisions[y] = f"{text}, so it takes a hybrid one, with {noise.hybrid_db:.0f} dB."
        else:
            float_data[y], decisions[y] = _OUTLIERS, f"{text}, so only its weights are rounded."
        if activation := fused_activation(plan.graph, node, plan.target.kernels):
            floats.setdefault(activation.output, _AFTER_FLOAT)
    plan = plan._replace(float_reasons=floats, range_owners=range_owners(plan.graph, floats))
    return plan._replace(float_data=float_data, float_results=float_results)


def scale_table_rows(plan: Plan, decisions: Decisions) -> Plan:
    """Words differ widely in size, and the stream reads floats. A small table stays float."""
    float_data, rounded, form = dict(plan.float_data), dict(plan.weights), FORMATS["int8"]
    for node in filter(partial(_wants_row_scales, plan), _beside_stream(plan)):
        float_data[node.output], table = _LOOKUP, node.inputs[0]
        is_new = table not in rounded and table.array.size >= form.fewest_elements
        if is_new and (small := form.store(table, "layer")):
            rounded[table] = small
    return plan._replace(weights=rounded, float_data=float_data)


def spare_biases(plan: Plan, decisions: Decisions) -> Plan:
    """Takes from `correct_drift` the layers whose mean error would be that of a few tokens."""
    moments, steps = dict(plan.moments), plan.target.steps
    for node in (node for node in _beside_stream(plan) if node.output in moments):
        data = plan.tensors[node.inputs[0]]
        if step_of(*data.limits, steps) > _MASSIVE * row_step(data, steps):
            del moments[node.output]
            decisions[node.output] = (
                "Its bias takes no correction for drift: a few tokens set that."
            )
    return plan._replace(moments=moments)


def too_noisy_for_integers(plan: Plan, gains: Mapping[Value, Array]) -> set[Value]:
    """The layers that would have to be hybrid, even after equalization with these gains."""
    if choose_kernels.__name__ in plan.options.skip_passes:
        return set()
    layers = (node for node in _beside_stream(plan) if _has_choice(plan, node))
    hybrid = (node for node in layers if _has_hybrid_kernel(node, plan))
    return {n.output for n in hybrid if _LayerNoise(n, plan, gains).integer_db < _INTEGER_DB}


def _beside_stream(plan: Plan) -> list[Node]:
    """The int8 nodes that read from the float stream, or write to it."""
    nodes = plan.integer_nodes() if plan.stream and plan.target.dtype == "int8" else ()
    return [n for n in nodes if n.output not in plan.wide and borders(plan.graph, n, plan.stream)]


def _has_choice(plan: Plan, node: Node) -> bool:
    """Whether the node is a calibrated layer. A source's sub-byte weights keep their kernel."""
    if node.output not in plan.moments:
        return False
    given = plan.weights.get(node.inputs[1])
    return not given or given.dtype not in SUB_BYTE


def _wants_row_scales(plan: Plan, lookup: Node) -> bool:
    """A runtime that cannot look up int8 rows must expand the table, which only need justifies."""
    if not is_row_lookup(lookup) or not is_table_lookup(lookup):
        return False
    if (table := lookup.inputs[0]).rank < 2 or plan.options.granularity == "tensor":
        return False
    if plan.target.kernels.gathers_int8 or not (seen := plan.tensors.get(lookup.output)):
        return True
    step = step_of(table.array.min(), table.array.max(), plan.target.steps)
    return decibels(_typical_power(seen.rows), seen.rows.shape[1] * step**2 / 12) < _FALLBACK_DB


def _has_hybrid_kernel(node: Node, plan: Plan) -> bool:
    """A hybrid convolution has one scale for a whole image, which gains nothing here."""
    kernels = plan.target.kernels
    return (
        node.op is ops.Dense and "FULLY_CONNECTED" in kernels.hybrid and kernels.hybrid_pays(node)
    )


def _can_give_floats(node: Node, plan: Plan) -> bool:
    """A QDQ runtime has a kernel for a matrix product that no Quantize follows."""
    is_read_in_float = not any(map(plan.is_integer, readers(plan.graph, node)))
    return node.op is ops.Dense and plan.target.kernels.is_qdq and is_read_in_float


class _LayerNoise:
    """The signal-to-noise ratios that rounding a layer's activations would leave in its result.

    A rounding error is taken to be uniform over one step, and a range to hold all that was seen.
    `pending` has gains that equalization has not applied yet.
    """

    def __init__(self, node: Node, plan: Plan, pending: Mapping[Value, Array] = EMPTY) -> None:
        layer, steps = Layer(node), plan.target.steps
        last = fused_activation(plan.graph, node, plan.target.kernels) or node
        before, after = (np.ravel(pending.get(v, 1)) for v in (layer.data, node.output))
        data = plan.tensors[layer.data].through(partial(np.multiply, before))
        result = plan.tensors[last.output].through(partial(np.multiply, after))
        # The next layer undoes the gains of the result's channels, for their noise too.
        applied = np.broadcast_to(np.ravel(plan.gains.get(node.output, 1)), layer.outputs)
        columns = layer.by_column(np.broadcast_to(before, layer.groups * layer.inputs))
        passed_on = float(
            (np.square(layer.matrices()) @ (columns**-2.0).mT).ravel() @ applied**-2.0
        )
        of_data = passed_on * (step_of(*data.limits, steps) ** 2 / 12)
        of_result = float(np.sum((applied * after) ** -2.0)) * step_of(*result.limits, steps) ** 2
        of_result *= 0 if _can_give_floats(node, plan) else 1 / 12
        signal = _typical_power(plan.tensors[node.output].rows / applied)
        self.integer_db = decibels(signal, of_data + of_result)
        self.hybrid_db = decibels(signal, passed_on * row_step(data, steps) ** 2 / 12)


def step_of(low: Array | float, high: Array | float, steps: int) -> float:
    """The step of a range that is widened to hold zero, or the median step of several."""
    return float(np.median(np.maximum(high, 0, dtype=float) - np.minimum(low, 0))) / steps


def row_step(seen: TensorStatistics, steps: int) -> float:
    """The step with which a hybrid kernel rounds a typical row."""
    return step_of(seen.rows.min(axis=1), seen.rows.max(axis=1), steps)


def _typical_power(rows: Array) -> float:
    """What varies in the median row. Neither a massive token nor an offset counts as signal."""
    rows = rows.astype(float)
    if len(rows) >= _FEWEST_TO_CENTRE:
        rows -= np.median(rows, axis=0)
    if rows.shape[1] >= _FEWEST_TO_CENTRE:
        rows -= rows.mean(axis=1, keepdims=True)
    powers = np.square(rows).sum(axis=1)
    return float(np.median(powers[powers > 0])) if powers.any() else 0.0
