"""The fused recurrent ops. Each lowering gives the op's outputs, then its next states.

A node as imported has an extra output for each input that `state_inputs` lists. One that is to be
written lists them in `variable_inputs` instead, and the runtime updates them in place.

Integer kernels are computed in float, with the states rounded to their types at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import activate, real_operands, stored_as
from moco_nb.errors import Unsupported
from moco_nb.ir import TensorType, Value
from moco_nb.ir.op import Rule

Operands = Sequence[Any]
_LAYER_NORM_EPSILON = 1e-8
_LSTM_WEIGHTS = 17
"""Four input and four recurrent weights, three peepholes, four biases, two for the projection."""

STATEFUL: list[str] = []


def _stateful(*names: str, states: Sequence[int]) -> Callable[[Rule], Rule]:
    """Registers a lowering on real numbers, for ops whose inputs at `states` are states."""
    STATEFUL.extend(names)

    def register(function: Rule) -> Rule:
        @wraps(function)
        def lower(b: Builder, *inputs: Any, state_inputs: Any = (), **attrs: Any) -> Any:
            if attrs.get("kernel_type", "FULL") != "FULL":
                raise Unsupported("the BASIC kernel is not supported")
            operands = real_operands(b, *inputs)
            operands = [x and (b.dequantize(x) if x.dtype == "int32" else x) for x in operands]
            x, is_sequence = operands[0], "SEQUENCE" in attrs["op_name"]
            usual = attrs["op_name"] == "BIDIRECTIONAL_SEQUENCE_LSTM"
            time_axis = 0 if attrs.get("time_major", usual) else 1
            batch = b.dim(x, 1 - time_axis if is_sequence else 0)
            for i in states:
                operands[i] = _row_for_each(b, operands[i], batch)
            types = [inputs[i].type for i in states]
            results = function(b, *operands, time_axis=time_axis, state_types=types, **attrs)
            updated = dict(zip(states, results[-len(states) :]))
            results = [
                *results[: -len(states)],
                *(_shaped_like(b, updated.get(i, operands[i]), inputs[i]) for i in state_inputs),
            ]
            return [stored_as(b, *pair) for pair in zip(results, attrs["output_types"])]

        return tfl.op(*names)(lower)

    return register


def _row_for_each(b: Builder, state: Value, batch: Any) -> Value:
    """The state as [batch, units]. A single row, such as the first value, serves any batch."""
    if state.rank != 2:
        return b.reshape(state, [batch, -1])
    return b.broadcast_to(state, [batch, b.dim(state, 1)])


def _shaped_like(b: Builder, updated: Value, state: Value) -> Value:
    return updated if state.rank == 2 else b.reshape(updated, b.dims(state))


def _rounded(b: Builder, state: Value, type_: TensorType) -> Value:
    stored = stored_as(b, state, type_)
    return state if stored is state else b.dequantize(stored)


def _over_time(b: Builder, layer: Rule, x: Value, time_axis: int) -> list[Value]:
    """Applies a layer that takes time first, to a sequence in either order or to a single step."""
    if x.rank == 2:
        y, *states = layer(b.unsqueeze(x, [0]))
        return [b.squeeze(y, [0]), *states]
    y, *states = layer(b.move_axis(x, time_axis, 0))
    return [b.move_axis(y, 0, time_axis), *states]


def _lstm(
    b: Builder,
    x: Value,
    weights: Operands,
    states: Operands,
    norms: Operands = (),
    *,
    state_types: Sequence[TensorType],
    time_axis: int,
    reverse: bool = False,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0,
    proj_clip: float = 0,
    **_: Any,
) -> list[Value]:
    """The gates are input, forget, cell and output. An absent input gate is 1 - forget."""
    w, r, biases, (projection, projection_bias) = (
        weights[start:end] for start, end in ((0, 4), (4, 8), (11, 15), (15, 17))
    )
    peepholes = [*weights[8:10], None, weights[10]]
    gates = [gate for gate in range(4) if w[gate]]
    norms = norms if any(norms) else ()

    def joined(parts: Operands) -> Value:
        return b.concat([parts[gate] for gate in gates], 0)

    all_w, all_r, all_biases = map(joined, (w, r, biases))

    def step(b: Builder, projected: Value, h: Value, c: Value) -> list[Value]:
        is_diagonal = all_r.rank == 1
        recalled = b.tile(h, [1, len(gates)]) * all_r if is_diagonal else b.dense(h, all_r)
        sums = dict(zip(gates, b.split(projected + recalled, -1, len(gates))))

        def total(gate: int, c: Value) -> Value:
            y = sums[gate] + c * peepholes[gate] if peepholes[gate] else sums[gate]
            return (
                b.layer_norm(y, norms[gate], biases[gate], [-1], _LAYER_NORM_EPSILON)
                if norms
                else y
            )

        forget = b.sigmoid(total(1, c))
        admit = b.sigmoid(total(0, c)) if 0 in sums else 1 - forget
        c = forget * c + admit * activate(b, total(2, c), fused_activation_function)
        c = _rounded(b, b.clip(c, -cell_clip, cell_clip) if cell_clip > 0 else c, state_types[1])
        h = b.sigmoid(total(3, c)) * activate(b, c, fused_activation_function)
        if projection:
            h = b.dense(h, projection, projection_bias)
            h = b.clip(h, -proj_clip, proj_clip) if proj_clip > 0 else h
        return [_rounded(b, h, state_types[0]), c]

    def layer(x: Value) -> Sequence[Value]:
        is_plain = len(gates) == 4 and fused_activation_function == "TANH" and all_r.rank == 2
        extras = projection, *peepholes, *norms, *(type_.quantization for type_ in state_types)
        if is_plain and not any(extras) and not _may_clip(x, states[1], cell_clip):
            return b.lstm(x, *states, all_w, all_r, all_biases, reverse=reverse)
        return b.recur(step, b.dense(x, all_w, None if norms else all_biases), states, reverse)

    return _over_time(b, layer, x, time_axis)


def _may_clip(x: Value, cell: Value, limit: float) -> bool:
    """A cell grows by less than 1 in each step."""
    if limit <= 0:
        return False
    steps = x.shape[0]
    return not (isinstance(steps, int) and steps <= limit and cell.const and not cell.array.any())


@_stateful("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", states=(18, 19))
def lstm(b: Builder, x: Value, *operands: Any, **attrs: Any) -> list[Value]:
    weights, rest = operands[:_LSTM_WEIGHTS], operands[_LSTM_WEIGHTS:]
    return _lstm(b, x, weights, rest[:2], rest[2:], **attrs)


def _with_auxiliary(
    b: Builder, x: Value, auxiliary: Value | None, extra_weights: Operands
) -> tuple[Value, Value]:
    """Each direction's input. A second sequence that has no weights is the backward one's."""
    if auxiliary and any(extra_weights):
        x = b.concat([x, auxiliary], -1)
        return x, x
    return x, auxiliary or x


def _widened(b: Builder, weights: Value | None, extra: Value | None) -> Any:
    return b.concat([weights, extra], -1) if weights and extra else weights


def _merged(b: Builder, forward: Operands, backward: Operands, merge: bool) -> list[Value]:
    outputs = [forward[0], backward[0]]
    return [*([b.concat(outputs, -1)] if merge else outputs), *forward[1:], *backward[1:]]


@_stateful("BIDIRECTIONAL_SEQUENCE_LSTM", states=(35, 36, 37, 38))
def bidirectional_lstm(
    b: Builder, x: Value, *operands: Any, merge_outputs: bool = False, **attrs: Any
) -> list[Value]:
    states, (auxiliary, *extra) = operands[34:38], operands[38:] or [None] * 9
    directions = []
    for side, sequence in enumerate(_with_auxiliary(b, x, auxiliary, extra)):
        weights = list(operands[side * _LSTM_WEIGHTS :][:_LSTM_WEIGHTS])
        weights[:4] = map(_widened, [b] * 4, weights, extra[4 * side :])
        own_states = states[2 * side :][:2]
        directions.append(_lstm(b, sequence, weights, own_states, reverse=bool(side), **attrs))
    return _merged(b, directions[0], directions[1], merge_outputs)


def _rnn(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    h: Value,
    *,
    time_axis: int,
    reverse: bool = False,
    fused_activation_function: str = "NONE",
    **_: Any,
) -> list[Value]:
    def step(b: Builder, projected: Value, h: Value) -> list[Value]:
        return [activate(b, projected + b.dense(h, r), fused_activation_function)]

    return _over_time(b, lambda x: b.recur(step, b.dense(x, w, bias), [h], reverse), x, time_axis)


_stateful("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", states=(4,))(_rnn)


@_stateful("BIDIRECTIONAL_SEQUENCE_RNN", states=(4, 8))
def bidirectional_rnn(
    b: Builder, x: Value, *operands: Any, merge_outputs: bool = False, **attrs: Any
) -> list[Value]:
    auxiliary, *extra = operands[8:] or [None] * 3
    directions = []
    for side, sequence in enumerate(_with_auxiliary(b, x, auxiliary, extra)):
        w, *others = operands[4 * side :][:4]
        w = _widened(b, w, extra[side])
        directions.append(_rnn(b, sequence, w, *others, reverse=bool(side), **attrs))
    return _merged(b, directions[0], directions[1], merge_outputs)


@_stateful("SVDF", states=(4,))
def svdf(
    b: Builder,
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int,
    state_types: Sequence[TensorType],
    fused_activation_function: str = "NONE",
    **_: Any,
) -> list[Value]:
    """Each filter remembers its last responses, and weighs them over time."""
    filters, memory = time_weights.static_shape
    older = b.slice_axis(b.reshape(state, [-1, filters, memory]), 2, 1)
    newest = _rounded(b, b.dense(x, feature_weights), state_types[0])
    history = b.concat([older, b.unsqueeze(newest, [2])], 2)
    y = b.reduce_sum(b.reshape(history * time_weights, [-1, filters // rank, rank * memory]), [2])
    y = activate(b, y + bias if bias else y, fused_activation_function)
    return [y, b.reshape(history, [-1, filters * memory])]
