"""The fused recurrent ops. Each lowering gives the op's outputs, then its next states.

A node as imported has an extra output for each input that `state_inputs` lists. One that is to be
written lists them in `variable_inputs` instead, and the runtime updates them in place.

Integer kernels are computed in float, with the states rounded to their types at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Ints, Types
from moco_nb.canonical.recurrent import LstmCell, RnnCell
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import activate, real_operands, stored_as
from moco_nb.errors import Unsupported
from moco_nb.ir import Rule, TensorType, Value, forwards
from moco_nb.ir.lowering import Lowering

Operands = Sequence[Any]
_LAYER_NORM_EPSILON = 1e-8
_LSTM_WEIGHTS = 17
"""Four input and four recurrent weights, three peepholes, four biases, two for the projection."""

STATEFUL: list[str] = []
"""The names of the ops that update some of their inputs in place."""


def _stateful(*names: str, states: Sequence[int]) -> Callable[[Rule], Rule]:
    """Registers a lowering on real numbers, for ops whose inputs at `states` are states."""
    STATEFUL.extend(names)
    default_time_major = "BIDIRECTIONAL_SEQUENCE_LSTM" in names  # As in the schema.

    def register(function: Rule) -> Rule:
        inner = Lowering(function)

        @forwards(function)
        @wraps(function)
        def lower(
            b: Builder,
            *inputs: Any,
            op_name: str,
            output_types: Types,
            state_inputs: Ints = (),
            kernel_type: str = "FULL",
            time_major: bool = default_time_major,
            **attrs: Any,
        ) -> list[Value]:
            if kernel_type != "FULL":
                raise Unsupported("the BASIC kernel is not supported")
            is_whole = len(inputs) > states[-1] and all(inputs[i] for i in (0, *states))
            require(is_whole, "it lacks its input or a state")
            operands = real_operands(b, *inputs)
            operands = [x and (b.dequantize(x) if x.dtype == "int32" else x) for x in operands]
            time_axis = 0 if time_major else 1
            batch = b.dim(operands[0], 1 - time_axis if "SEQUENCE" in op_name else 0)
            for i in states:
                operands[i] = _row_for_each(b, operands[i], batch)
            types = [inputs[i].type for i in states]
            keywords = inner.arguments(attrs, time_axis=time_axis, state_types=types)
            results = function(b, *operands, **keywords)
            updated = dict(zip(states, results[-len(states) :]))
            last = [_shaped_like(b, updated.get(i, operands[i]), inputs[i]) for i in state_inputs]
            outputs = results[: -len(states)] + last
            return [stored_as(b, *pair) for pair in zip(outputs, output_types)]

        return tfl.op(*names)(lower)

    return register


def _row_for_each(b: Builder, state: Value, batch: Any) -> Value:
    """Shapes a state as [batch, units]. A single row, such as the first one, serves any batch."""
    if state.rank != 2:
        return b.reshape(state, [batch, -1])
    return b.broadcast_to(state, [batch, b.dim(state, 1)])


def _shaped_like(b: Builder, updated: Value, state: Value) -> Value:
    return updated if state.rank == 2 else b.reshape(updated, b.dims(state))


def _rounded(b: Builder, state: Value, type_: TensorType) -> Value:
    """Rounds a state to the values that its integer type can hold."""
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
    reverse: bool = False,
    *,
    state_types: Types,
    time_axis: int,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0,
    proj_clip: float = 0,
) -> list[Value]:
    """One direction of an LSTM, whose input gate's tensors are absent under CIFG."""
    w, r, biases = (dict(zip("ifgo", weights[start:])) for start in (0, 4, 11))
    gates, scales = "ifgo" if w["i"] else "fgo", dict(zip("ifgo", norms))
    needed = (w, r, biases, scales) if any(norms) else (w, r, biases)
    require(all(part.get(gate) for part in needed for gate in gates), "it lacks some weights")
    packed = [b.concat([part[gate] for gate in gates], 0) for part in (w, r, biases)]
    activation = partial(activate, activation=fused_activation_function)
    is_tanh = fused_activation_function == "TANH"

    def normalize(b: Builder, gate: str, total: Value) -> Value:
        return b.layer_norm(total, scales[gate], biases[gate], [-1], _LAYER_NORM_EPSILON)

    def project(b: Builder, h: Value) -> Value:
        h = b.dense(h, *weights[15:17])
        return b.clip(h, -proj_clip, proj_clip) if proj_clip > 0 else h

    def layer(x: Value) -> Sequence[Value]:
        may_clip = cell_clip > 0 and not (is_tanh and _stays_within(x, states[1], cell_clip))
        is_rounded = any(type_.quantization for type_ in state_types)
        cell = LstmCell(
            gates,
            activations=() if is_tanh else (Builder.sigmoid, activation, activation),
            peepholes={gate: vector for gate, vector in zip("ifo", weights[8:11]) if vector},
            normalize=normalize if any(norms) else None,
            cell_clip=cell_clip if may_clip else 0,
            projection=project if weights[15] else None,
            roundings=[partial(_rounded, type_=type_) for type_ in state_types if is_rounded],
        )
        # Layer normalisation adds the biases itself.
        return cell.layer(b, x, states, packed[:2] if any(norms) else packed, reverse=reverse)

    return _over_time(b, layer, x, time_axis)


def _stays_within(x: Value, cell: Value, limit: float) -> bool:
    """Whether a cell state cannot reach the limit, as tanh lets it grow by less than 1 a step."""
    steps = x.shape[0]
    return bool(isinstance(steps, int) and steps <= limit and cell.const and not cell.array.any())


@_stateful("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", states=(18, 19))
@forwards(_lstm)
def lstm(b: Builder, x: Value, *operands: Any, **attrs: Any) -> list[Value]:
    weights, rest = operands[:_LSTM_WEIGHTS], operands[_LSTM_WEIGHTS:]
    return _lstm(b, x, weights, rest[:2], rest[2:], **attrs)


def _with_auxiliary(
    b: Builder, x: Value, auxiliary: Value | None, extra_weights: Operands
) -> tuple[Value, Value]:
    """Gives each direction's input.

    An auxiliary input that has weights is joined to both. One that has none is the backward input.
    """
    if auxiliary and any(extra_weights):
        x = b.concat([x, auxiliary], -1)
        return x, x
    return x, auxiliary or x


def _with_extra_columns(b: Builder, weights: Value | None, extra: Value | None) -> Any:
    return b.concat([weights, extra], -1) if weights and extra else weights


def _merged(b: Builder, forward: Operands, backward: Operands, merge: bool) -> list[Value]:
    """Orders both directions' results as the op does: the outputs, and then the states."""
    outputs = [forward[0], backward[0]]
    return [*([b.concat(outputs, -1)] if merge else outputs), *forward[1:], *backward[1:]]


@_stateful("BIDIRECTIONAL_SEQUENCE_LSTM", states=(35, 36, 37, 38))
@forwards(_lstm)
def bidirectional_lstm(
    b: Builder, x: Value, *operands: Any, merge_outputs: bool = False, **attrs: Any
) -> list[Value]:
    states, (auxiliary, *extra) = operands[34:38], operands[38:] or [None] * 9
    directions = []
    for side, sequence in enumerate(_with_auxiliary(b, x, auxiliary, extra)):
        weights = list(operands[side * _LSTM_WEIGHTS :][:_LSTM_WEIGHTS])
        weights[:4] = map(_with_extra_columns, [b] * 4, weights, extra[4 * side :])
        own_states = states[2 * side :][:2]
        directions.append(_lstm(b, sequence, weights, own_states, reverse=bool(side), **attrs))
    return _merged(b, directions[0], directions[1], merge_outputs)


def _rnn(
    b: Builder,
    x: Value,
    weights: Operands,
    h: Value,
    reverse: bool = False,
    *,
    time_axis: int,
    fused_activation_function: str = "NONE",
) -> list[Value]:
    require(all(weights), "it lacks some weights")
    cell = RnnCell(partial(activate, activation=fused_activation_function))
    return _over_time(b, lambda x: cell.layer(b, x, [h], weights, reverse=reverse), x, time_axis)


@_stateful("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", states=(4,))
@forwards(_rnn)
def rnn(b: Builder, x: Value, w: Value, r: Value, bias: Value, h: Value, **attrs: Any) -> Any:
    return _rnn(b, x, (w, r, bias), h, **attrs)


@_stateful("BIDIRECTIONAL_SEQUENCE_RNN", states=(4, 8))
@forwards(_rnn)
def bidirectional_rnn(
    b: Builder, x: Value, *operands: Any, merge_outputs: bool = False, **attrs: Any
) -> list[Value]:
    auxiliary, *extra = operands[8:] or [None] * 3
    directions = []
    for side, sequence in enumerate(_with_auxiliary(b, x, auxiliary, extra)):
        w, r, bias, h = operands[4 * side :][:4]
        weights = _with_extra_columns(b, w, extra[side]), r, bias
        directions.append(_rnn(b, sequence, weights, h, reverse=bool(side), **attrs))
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
    state_types: Types = (),
    fused_activation_function: str = "NONE",
) -> list[Value]:
    """A rank-constrained layer (Nakkiran et al. 2015): each filter weighs its last responses."""
    filters, memory = time_weights.static_shape
    older = b.slice_axis(b.reshape(state, [-1, filters, memory]), 2, 1)
    newest = _rounded(b, b.dense(x, feature_weights), state_types[0])
    history = b.concat([older, b.unsqueeze(newest, [2])], 2)
    y = b.reduce_sum(b.reshape(history * time_weights, [-1, filters // rank, rank * memory]), [2])
    y = activate(b, y + bias if bias else y, fused_activation_function)
    return [y, b.reshape(history, [-1, filters * memory])]
