"""The fused recurrent ops. Each lowering gives the op's outputs, then its next states.

A node as imported has an extra output for each input that `state_inputs` lists. One that is to be
written lists them in `variable_inputs` instead, and the runtime updates them in place.

Integer kernels are computed in float, with the states rounded to their types at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import zip_longest
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Ints, Types, Values
from moco_nb.canonical.recurrent import LstmCell, RnnCell
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import (
    activate,
    real_operands,
    stored_as,
    weighted_operands,
)
from moco_nb.ir import Rule, TensorType, Value, forwards
from moco_nb.ir.lowering import Lowering

Operands = Sequence[Any]
_LAYER_NORM_EPSILON = 1e-8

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
                return _basic_lstm(b, inputs, state_inputs, output_types)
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

        tfl.op(*names)(lower)
        return function

    return register


def _basic_lstm(b: Builder, inputs: Operands, state_inputs: Ints, types: Types) -> list[Value]:
    """One step with one matrix. Its last two outputs are the kernel's scratch space."""
    require(len(inputs) == 5 and all(inputs), "it needs five inputs")
    x, h, c = real_operands(b, inputs[0], inputs[1], inputs[4])
    _, weights, bias = weighted_operands(b, inputs[0], inputs[2], inputs[3])
    joined = b.concat([x, h], -1)
    gates = b.dense(joined, weights, bias)
    i, g, f, o = b.split(gates, -1, 4)
    c = b.sigmoid(f) * c + b.sigmoid(i) * b.tanh(g)
    h = b.sigmoid(o) * b.tanh(c)
    states: list[Any] = [{1: h, 4: c}.get(i, inputs[i]) for i in state_inputs]
    return [stored_as(b, *pair) for pair in zip([h, c, joined, gates, *states], types)]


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


def _over_time(
    b: Builder, layer: Rule, x: Value, *rest: Any, time_axis: int, reverse: bool = False
) -> Values:
    """Applies a cell's `layer`, which takes time first, to a sequence in either order or a step."""
    is_step = x.rank == 2
    x = b.unsqueeze(x, [0]) if is_step else b.move_axis(x, time_axis, 0)
    y, *states = layer(b, x, *rest, reverse=reverse)
    return [b.squeeze(y, [0]) if is_step else b.move_axis(y, 0, time_axis), *states]


@_stateful("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", states=(18, 19))
@forwards(_over_time)
def lstm(
    b: Builder,
    x: Value,
    *operands: Any,
    state_types: Types = (),
    fused_activation_function: str = "NONE",
    cell_clip: float = 0,
    proj_clip: float = 0,
    **how: Any,
) -> Values:
    """One direction of an LSTM, whose input gate's tensors are absent under CIFG.

    The operands are four input and four recurrent weights, three peepholes, four biases, two
    tensors for the projection, two states, and perhaps four scales for layer normalisation.
    """
    weights, states, norms = operands[:17], operands[17:19], operands[19:]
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

    # With tanh, the cell state grows by less than 1 a step, so it may never reach its limit.
    steps, c = x.shape[how["time_axis"]] if x.rank == 3 else 1, states[1]
    is_short = isinstance(steps, int) and steps <= cell_clip and c.const and not c.array.any()
    is_rounded = any(type_.quantization for type_ in state_types)
    cell = LstmCell(
        gates=gates,
        activations=() if is_tanh else (Builder.sigmoid, activation, activation),
        peepholes={gate: vector for gate, vector in zip("ifo", weights[8:11]) if vector},
        normalize=normalize if any(norms) else None,
        cell_clip=0 if is_tanh and is_short else max(cell_clip, 0),
        projection=project if weights[15] else None,
        roundings=[partial(_rounded, type_=type_) for type_ in state_types if is_rounded],
    )
    # Layer normalisation adds the biases itself.
    return _over_time(b, cell.layer, x, states, packed[:2] if any(norms) else packed, **how)


@_stateful("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", states=(4,))
@forwards(_over_time)
def rnn(
    b: Builder, *operands: Value, fused_activation_function: str = "NONE", **how: Any
) -> Values:
    require(len(operands) == 5 and all(operands), "it needs five inputs")
    x, w, r, bias, h = operands
    cell = RnnCell(activation=partial(activate, activation=fused_activation_function))
    return _over_time(b, cell.layer, x, [h], (w, r, bias), **how)


def _both_ways(
    b: Builder, layer: Rule, x: Value, sides: Operands, auxiliary: Operands, merge: bool
) -> Values:
    """Runs a layer forwards and backwards, each with its own operands. Outputs precede states.

    `auxiliary` is a second input, and more columns for the input weights of each side. With such
    columns it is joined to the first input. Without any, it is the input of the backward side.
    """
    second, *extra = auxiliary or [None]
    inputs = [b.concat([x, second], -1)] * 2 if second and any(extra) else [x, second or x]
    runs, half = [], len(extra) // 2
    for i, (operands, columns) in enumerate(zip(sides, (extra[:half], extra[half:]))):
        own = [b.concat([w, e], -1) if w and e else w for w, e in zip_longest(operands, columns)]
        runs.append(layer(b, inputs[i], *own, reverse=bool(i)))
    outputs = [run[0] for run in runs]
    return [*([b.concat(outputs, -1)] if merge else outputs), *runs[0][1:], *runs[1][1:]]


@_stateful("BIDIRECTIONAL_SEQUENCE_LSTM", states=(35, 36, 37, 38))
@forwards(lstm)
def bi_lstm(b: Builder, x: Value, *rest: Any, merge_outputs: bool = False, **attrs: Any) -> Values:
    sides = rest[:17] + rest[34:36], rest[17:34] + rest[36:38]
    return _both_ways(b, partial(lstm, **attrs), x, sides, rest[38:], merge_outputs)


@_stateful("BIDIRECTIONAL_SEQUENCE_RNN", states=(4, 8))
@forwards(rnn)
def bi_rnn(b: Builder, x: Value, *rest: Any, merge_outputs: bool = False, **attrs: Any) -> Values:
    return _both_ways(b, partial(rnn, **attrs), x, (rest[:4], rest[4:8]), rest[8:], merge_outputs)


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
