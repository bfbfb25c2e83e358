"""RNN, GRU and LSTM. The usual forms are Canonical's own ops; the others are loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import known_elements
from moco_nb.canonical.recurrent import GruCell, LstmCell, RnnCell
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.elementwise import named_activation
from moco_nb.dialects.onnx.lower.operands import one_of, optional
from moco_nb.ir import Value, forwards

_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _cell(
    b: Builder,
    kind: str,
    names: Sequence[str],
    parameters: Sequence[list[float]],
    peepholes: Value | None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
) -> RnnCell | GruCell | LstmCell:
    """One direction's cell, from the names of its activations and their alphas and betas."""
    require(len(names) == len(_ACTIVATIONS[kind]), "it has too few activations")
    functions = [named_activation(name, *parameters) for name in names]
    if clip is not None:  # The LSTM's third activation, on the cell state, is not clipped.
        functions[:2] = [lambda b, x, f=f: f(b, b.clip(x, -clip, clip)) for f in functions[:2]]
    if kind == "RNN":
        return RnnCell(activation=functions[0])
    unusual = functions if clip is not None or names != _ACTIVATIONS[kind] else ()
    if kind == "GRU":
        return GruCell(reset_after=bool(linear_before_reset), activations=unusual)
    looks = dict(zip("iof", b.split(peepholes, 0, 3))) if peepholes else {}
    return LstmCell(gates="io-g" if input_forget else "iofg", activations=unusual, peepholes=looks)


@forwards(_cell)
def _layer(
    b: Builder,
    x: Value,
    w: Sequence[Value],
    r: Sequence[Value],
    *rest: Any,
    op_name: str,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **attrs: Any,
) -> list[Value]:
    """Takes a matrix `w` and `r` for each direction. The other operands have an axis for those."""
    bias, lengths, h, c, peepholes = optional(b, rest, *[None] * 5)
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    count, units = 1 + (direction == "bidirectional"), r[0].static_dim(1)
    rows, usual = _GATES[op_name] * units, _ACTIVATIONS[op_name]
    require(x.rank == w[0].rank + 1 == 3, "its input and weights must have rank 3")
    sizes = {(len(each), each[0].shape[0]) for each in (w, r)}
    require(sizes == {(count, rows)}, "its weights do not fit each other")

    def time_first(x: Value) -> Value:
        return b.move_axis(x, 0, 1) if layout else x

    x = time_first(x)
    bias = bias or b.fill([count, 2 * rows], 0, x.dtype)
    states = [
        time_first(state) if state else b.fill([count, b.dim(x, 1), units], 0, x.dtype)
        for state in (h, c)[: 1 + (op_name == "LSTM")]
    ]
    is_known = lengths and (lengths.const or lengths.elements is not None)
    if lengths and is_known and set(known_elements(lengths)) == {x.shape[0]}:
        lengths = None
    if peepholes and peepholes.const and not peepholes.array.any():
        peepholes = None
    names = tuple(map(str.lower, activations or usual * count))
    parameters, runs = (list(activation_alpha), list(activation_beta)), []
    for i in range(count):
        own, looks = names[i * len(usual) :][: len(usual)], peepholes and b.index(peepholes, i)
        cell = _cell(b, op_name, own, parameters, looks, **attrs)
        weights = w[i], r[i], *b.split(b.index(bias, i), 0, [rows, rows])
        start, reverse = [b.index(state, i) for state in states], i == 1 or direction == "reverse"
        runs.append(cell.layer(b, x, start, weights, reverse=reverse, lengths=lengths))
    sequences, *lasts = zip(*runs)
    finals = [b.stack(last, 0) for last in lasts]
    if lengths:  # onnxruntime gives zeros for an empty sequence
        finals = [b.where(b.greater(b.unsqueeze(lengths, [1]), 0), final, 0) for final in finals]
    y = b.stack(sequences, 1)
    return [b.move_axis(y, 2, 0) if layout else y, *map(time_first, finals)]


def _by_direction(b: Builder, x: Value) -> list[Value]:
    require(x.rank and x.static_dim(0) in (1, 2), "it needs weights for one direction or two")
    return [b.index(x, i) for i in range(x.static_dim(0))]


# `hidden_size` restates the weights' shape, and `output_sequence` whether there is a first output.
@onnx.op(*_GATES, harmless=["hidden_size", "output_sequence"])
@forwards(_layer)
def layer(b: Builder, x: Value, w: Value, r: Value, *rest: Any, **attrs: Any) -> list[Value]:
    """Layout 1 is batch-first."""
    return _layer(b, x, _by_direction(b, w), _by_direction(b, r), *rest, **attrs)


@onnx.op("com.microsoft.DynamicQuantizeLSTM", harmless=["hidden_size"])
@forwards(_layer)
def quantized_lstm(b: Builder, x: Value, w: Value, r: Value, *rest: Any, **attrs: Any) -> Any:
    """The weights are 8-bit, with their inputs first. The kernel's rounding of data is left out."""
    from moco_nb.dialects.onnx.lower.quantization import dequantize  # Few models need both.

    def real(*operands: Value) -> list[Value]:
        each = zip(*(_by_direction(b, operand) for operand in operands), strict=True)
        return [dequantize(b, b.transpose(m, (1, 0)), *given, axis=0) for m, *given in each]

    require(len(rest) == 9 and all(rest[5:]), "it lacks its scales or zero points")
    attrs["op_name"] = "LSTM"
    return _layer(b, x, real(w, *rest[5:7]), real(r, *rest[7:]), *rest[:5], **attrs)
