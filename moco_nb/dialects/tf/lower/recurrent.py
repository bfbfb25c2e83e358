"""The block cells and cuDNN's recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import counting, flat
from moco_nb.canonical.registry import require
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_CUDNN_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _reordered(b: Builder, x: Value, axis: int, order: Sequence[int]) -> Value:
    gates = b.split(x, axis, len(order))
    return b.concat([gates[i] for i in order], axis)


def _lstm_cell(
    b: Builder, gates: Value, cs: Value, peepholes: Sequence[Value], clip: float
) -> list[Value]:
    """From gates in Canonical's order: i, cs, f, o, ci, co and h."""
    i, f, ci, o = b.split(gates, -1, 4)
    if peepholes:
        i, f = i + cs * peepholes[0], f + cs * peepholes[1]
    i, f, ci = b.sigmoid(i), b.sigmoid(f), b.tanh(ci)
    cs = ci * i + cs * f
    cs = b.clip(cs, -clip, clip) if clip > 0 else cs
    o, co = b.sigmoid(o + cs * peepholes[2] if peepholes else o), b.tanh(cs)
    return [i, cs, f, o, ci, co, co * o]


def _lstm_weights(
    b: Builder, weights: Value, bias: Value, forget_bias: float | None
) -> tuple[Value, Value]:
    """As Dense takes them. Ops with a forget bias order their gates input, cell, forget, output."""
    weights = b.transpose(weights, (1, 0))
    if forget_bias is None:
        return weights, bias
    i, cell, f, o = b.split(bias, 0, 4)
    return _reordered(b, weights, 0, (0, 2, 1, 3)), b.concat([i, f + forget_bias, cell, o], 0)


@tf.op("LSTMBlockCell")
def lstm_block_cell(
    b: Builder,
    x: Value,
    cs: Value,
    h: Value,
    weights: Value,
    *rest: Value,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> list[Value]:
    *peepholes, bias = rest
    gates = b.dense(b.concat([x, h], 1), *_lstm_weights(b, weights, bias, forget_bias))
    return _lstm_cell(b, gates, cs, peepholes if use_peephole else (), cell_clip)


@tf.op("BlockLSTM", "BlockLSTMV2")
def block_lstm(
    b: Builder,
    length: Value,
    x: Value,
    cs: Value,
    h: Value,
    weights: Value,
    *rest: Value,
    cell_clip: float,
    use_peephole: bool,
    forget_bias: float | None = None,
) -> list[Value]:
    peepholes = rest[:3] if use_peephole else ()
    weights, bias = _lstm_weights(b, weights, rest[3], forget_bias)
    units = weights.static_dim(0) // 4
    w, r = b.split(weights, 1, [weights.static_dim(1) - units, units])
    projected, start = b.dense(x, w, bias), b.concat([cs, h], 1)

    def cell(b: Builder, projected: Value, state: Value) -> list[Value]:
        cs, h = b.split(state, -1, 2)
        return _lstm_cell(b, projected + b.dense(h, r), cs, peepholes, cell_clip)

    states, _ = b.recur(lambda b, *seen: [b.concat(cell(b, *seen)[1::5], 1)], projected, [start])
    # The gates follow from the states of the step before, for all steps at once.
    before = b.slice_axis(b.concat([b.unsqueeze(start, [0]), states], 0), 0, 0, b.dim(x, 0))
    outputs = cell(b, projected, before)
    outputs[1], outputs[6] = b.split(states, -1, 2)
    if not peepholes and cell_clip <= 0:
        outputs[6] = b.lstm(x, h, cs, w, r, bias)[0]
    is_live = b.along(b.less(counting(b, b.dim(x, 0)), b.size(length)), 0, 3)
    if is_live.const and is_live.array.all():
        return outputs
    return [b.where(is_live, output, 0) for output in outputs]


@tf.op("GRUBlockCell")
def gru_block_cell(
    b: Builder, x: Value, h: Value, w_gates: Value, w_new: Value, bias_gates: Value, bias_new: Value
) -> list[Value]:
    gates = b.sigmoid(b.matmul(b.concat([x, h], 1), w_gates) + bias_gates)
    reset, keep = b.split(gates, 1, 2)
    new = b.tanh(b.matmul(b.concat([x, reset * h], 1), w_new) + bias_new)
    return [reset, keep, new, new + keep * (h - new)]


@tf.op("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def cudnn_params(b: Builder, _layers: Value, _units: Value, _inputs: Value, *parts: Value) -> Value:
    return b.concat([flat(b, part) for part in parts], 0)


def _cudnn_layer(
    b: Builder,
    mode: str,
    x: Value,
    states: list[Value],
    weights: list[Value],
    reverse: bool,
    lengths: Value | None,
) -> Sequence[Value]:
    """One direction of one layer: every h, then the last states."""
    if mode == "gru":
        weights = [_reordered(b, part, 0, (1, 0, 2)) for part in weights]
    w, r, w_bias, r_bias = weights
    bias = w_bias + r_bias

    def fused(b: Builder, x: Value, *states: Value, reverse: bool = False) -> Sequence[Value]:
        if mode == "lstm":
            return b.lstm(x, *states, w, r, bias, reverse=reverse)
        return b.gru(x, *states, *weights, reset_after=True, reverse=reverse)

    def step(b: Builder, x: Value, *states: Value) -> Sequence[Value]:
        if not mode.startswith("rnn"):
            return fused(b, b.unsqueeze(x, [0]), *states)[1:]
        total = b.dense(x, w, bias) + b.dense(states[0], r)
        return [b.tanh(total) if mode == "rnn_tanh" else b.relu(total)]

    if lengths or mode.startswith("rnn"):
        return b.recur(step, x, states, reverse, lengths)
    return fused(b, x, *states, reverse=reverse)


@tf.op("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def cudnn_rnn(
    b: Builder,
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    lengths: Value | None = None,
    *,
    rnn_mode: str,
    input_mode: str,
    direction: str,
    dropout: float,
    is_training: bool,
    num_proj: int = 0,
    time_major: bool = True,
) -> list[Value | None]:
    """`params` holds each layer's two matrices, then each layer's two biases."""
    in_order = partial(b.transpose, perm=(0, 1, 2) if time_major else (1, 0, 2))
    x, states = in_order(x), [in_order(state) for state in (h, c)[: 1 + (rnn_mode == "lstm")]]
    ways = 2 if direction == "bidirectional" else 1
    count, units, features = states[0].static_dim(0), h.static_dim(2), x.static_dim(2)
    if (
        num_proj
        or input_mode == "skip_input"
        or (input_mode == "auto_select" and features == units)
    ):
        raise Unsupported("projected outputs and skipped inputs are not supported")
    if dropout and is_training and count > ways:
        raise Unsupported("its dropout is random")
    rows = _CUDNN_GATES[rnn_mode] * units
    require(0 < count * rows <= params.static_dim(0), "its parameters do not fit its states")
    widths = [n for i in range(count) for n in (features if i < ways else ways * units, units)]
    parts = b.split(params, 0, [rows * n for n in widths] + [rows] * len(widths))
    matrices = [b.reshape(part, [rows, n]) for part, n in zip(parts, widths)]
    biases = parts[len(widths) :]
    results: list[Sequence[Value]] = []
    for i in range(count):
        weights = [*matrices[2 * i : 2 * i + 2], *biases[2 * i : 2 * i + 2]]
        start = [b.index(state, i) for state in states]
        results.append(_cudnn_layer(b, rnn_mode, x, start, weights, i % ways == 1, lengths))
        if i % ways == ways - 1:
            x = b.concat([result[0] for result in results[-ways:]], 2)
    last = [b.stack(parts, 0) for parts in list(zip(*results))[1:]]
    return [in_order(y) for y in (x, *last)]
