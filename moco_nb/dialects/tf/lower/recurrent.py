"""The block cells and cuDNN's recurrent layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Values, arange, flat
from moco_nb.canonical.recurrent import GruCell, LstmCell, RnnCell, repacked
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, forwards

_CUDNN_CELLS: dict[str, tuple[int, LstmCell | GruCell | RnnCell]] = {
    "lstm": (4, LstmCell()),
    "gru": (3, GruCell(gates="rzn", reset_after=True)),
    "rnn_tanh": (1, RnnCell(activation=Builder.tanh)),
    "rnn_relu": (1, RnnCell(activation=Builder.relu)),
}
"""For each `rnn_mode`, the number of gates and the cell."""
_BLOCK_OUTPUTS = "i", "c", "f", "o", "g", "tanh_c", "h"


def _block_cell(
    b: Builder, *inputs: Value, cell_clip: float, use_peephole: bool, forget_bias: Any = None
) -> tuple[LstmCell, Value, Value]:
    """The cell of a block op, and its weights and bias as Dense takes them."""
    weights, *peepholes, bias = inputs
    looks = dict(zip("ifo", peepholes)) if use_peephole else {}
    cell = LstmCell(peepholes=looks, cell_clip=max(cell_clip, 0))
    weights = b.transpose(weights, (1, 0))
    if forget_bias is None:
        return cell, weights, bias
    i, g, f, o = b.split(bias, 0, 4)  # The ops that have a forget bias pack their gates like this.
    return cell, repacked(b, weights, "igfo", "ifgo"), b.concat([i, f + forget_bias, g, o], 0)


@tf.op("LSTMBlockCell")
@forwards(_block_cell)
def lstm_cell(b: Builder, x: Value, c: Value, h: Value, *weights: Value, **attrs: Any) -> Values:
    cell, matrix, bias = _block_cell(b, *weights, **attrs)
    found = cell.step(b, b.dense(b.concat([x, h], 1), matrix, bias), c)
    return [found[name] for name in _BLOCK_OUTPUTS]


@tf.op("BlockLSTM", "BlockLSTMV2")
@forwards(_block_cell)
def block_lstm(
    b: Builder, length: Value, x: Value, c: Value, h: Value, *weights: Value, **attrs: Any
) -> list[Value]:
    """Gives every gate and state at every step, and zeros from `length` on."""
    cell, matrix, bias = _block_cell(b, *weights, **attrs)
    units = matrix.static_dim(0) // 4
    w, r = b.split(matrix, 1, [matrix.static_dim(1) - units, units])
    projected, start = b.dense(x, w, bias), b.concat([c, h], 1)

    def step(b: Builder, projected: Value, state: Value) -> dict[str, Value]:
        c, h = b.split(state, -1, 2)
        return cell.step(b, projected + b.dense(h, r), c)

    def advance(b: Builder, projected: Value, state: Value) -> list[Value]:
        found = step(b, projected, state)
        return [b.concat([found["c"], found["h"]], 1)]

    states, _ = b.recur(advance, projected, [start])
    # The gates follow from the states of the step before, for all steps at once.
    before = b.slice_axis(b.concat([b.unsqueeze(start, [0]), states], 0), 0, 0, b.dim(x, 0))
    found = step(b, projected, before)
    found["c"], found["h"] = b.split(states, -1, 2)
    if not cell.peepholes and not cell.cell_clip:
        found["h"] = cell.layer(b, x, [h, c], [w, r, bias])[0]
    is_live = b.along(b.less(arange(b, b.dim(x, 0)), b.size(length)), 0, 3)
    is_whole = is_live.const and is_live.array.all()
    return [found[n] if is_whole else b.where(is_live, found[n], 0) for n in _BLOCK_OUTPUTS]


@tf.op("GRUBlockCell")
def gru_block_cell(
    b: Builder, x: Value, h: Value, w_gates: Value, w_new: Value, bias_gates: Value, bias_new: Value
) -> list[Value]:
    def new_sum(reset: Value) -> Value:
        return b.concat([x, reset * h], 1) @ w_new + bias_new

    found = GruCell(gates="rzn").step(b, b.concat([x, h], 1) @ w_gates + bias_gates, new_sum, h)
    return [found[name] for name in "rznh"]


_RESTATED = "rnn_mode", "input_mode", "direction", "dropout", "num_proj", "seed", "seed2"
"""The packed parameters are opaque, and the CudnnRNN that reads them has these attributes too."""


@tf.op("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2", harmless=_RESTATED)
def cudnn_params(b: Builder, _layers: Value, _units: Value, _inputs: Value, *parts: Value) -> Value:
    return b.concat([flat(b, part) for part in parts], 0)


@tf.op("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3", harmless=["seed", "seed2"])  # Dropout is refused.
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
    skips_input = input_mode == "skip_input" or (input_mode == "auto_select" and features == units)
    if num_proj or skips_input:
        raise Unsupported("projected outputs and skipped inputs are not supported")
    if dropout and is_training and count > ways:
        raise Unsupported("its dropout is random")
    gates, cell = _CUDNN_CELLS[rnn_mode]
    rows = gates * units
    require(0 < count * rows <= params.static_dim(0), "its parameters do not fit its states")
    widths = [n for i in range(count) for n in (features if i < ways else ways * units, units)]
    parts = b.split(params, 0, [rows * n for n in widths] + [rows] * len(widths))
    matrices = [b.reshape(part, [rows, n]) for part, n in zip(parts, widths)]
    biases = parts[len(widths) :]
    results: list[Values] = []
    for i in range(count):
        weights = [*matrices[2 * i : 2 * i + 2], *biases[2 * i : 2 * i + 2]]
        start = [b.index(state, i) for state in states]
        results.append(cell.layer(b, x, start, weights, reverse=i % ways == 1, lengths=lengths))
        if i % ways == ways - 1:
            x = b.concat([result[0] for result in results[-ways:]], 2)
    last = [b.stack(parts, 0) for parts in list(zip(*results))[1:]]
    return [in_order(y) for y in (x, *last)]
