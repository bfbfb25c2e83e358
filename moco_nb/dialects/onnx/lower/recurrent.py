"""RNN, GRU and LSTM. The usual forms are Canonical's own ops; the others are loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from moco_nb.canonical import Builder
from moco_nb.canonical.registry import require
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.activations import named_activation
from moco_nb.dialects.onnx.lower.operands import known_elements, one_of
from moco_nb.ir import Value
from moco_nb.ir.op import Rule

_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class _Direction(NamedTuple):
    x: Value
    w: Value
    r: Value
    w_bias: Value
    r_bias: Value
    states: list[Value]
    peepholes: Value | None
    lengths: Value | None
    reverse: bool
    activations: list[Rule]
    is_usual: bool
    attrs: dict[str, Any]

    def gate(self, b: Builder, index: int, x: Value) -> Any:
        clip = self.attrs.get("clip")
        return self.activations[index](b, x if clip is None else b.clip(x, -clip, clip))

    def loop(self, b: Builder, step: Rule, bias: Value) -> Sequence[Value]:
        return b.recur(step, b.dense(self.x, self.w, bias), self.states, self.reverse, self.lengths)


def _rnn(b: Builder, d: _Direction) -> Sequence[Value]:
    def step(b: Builder, projected: Value, h: Value) -> list[Value]:
        return [d.gate(b, 0, projected + b.dense(h, d.r))]

    return d.loop(b, step, d.w_bias + d.r_bias)


def _gru(b: Builder, d: _Direction) -> Sequence[Value]:
    after = bool(d.attrs.get("linear_before_reset"))
    if d.is_usual:
        weights = d.w, d.r, d.w_bias, d.r_bias
        return b.gru(d.x, *d.states, *weights, reset_after=after, reverse=d.reverse)
    r, bias = b.split(d.r, 0, 3), b.split(d.r_bias, 0, 3)

    def step(b: Builder, projected: Value, h: Value) -> list[Value]:
        parts = b.split(projected, -1, 3)
        keep, reset = (d.gate(b, 0, parts[i] + b.dense(h, r[i], bias[i])) for i in (0, 1))
        recalled = b.dense(h if after else reset * h, r[2], bias[2])
        new = d.gate(b, 1, parts[2] + (reset * recalled if after else recalled))
        return [new + keep * (h - new)]

    return d.loop(b, step, d.w_bias)


def _lstm(b: Builder, d: _Direction) -> Sequence[Value]:
    """ONNX orders the gates input, output, forget, cell."""
    bias, units = d.w_bias + d.r_bias, d.r.static_dim(1)
    if d.is_usual:
        spans = (0, units), (2 * units, 4 * units), (units, 2 * units)
        weights = [b.concat([b.slice_axis(v, 0, *s) for s in spans], 0) for v in (d.w, d.r, bias)]
        return b.lstm(d.x, *d.states, *weights, reverse=d.reverse)
    peepholes = b.split(d.peepholes, 0, 3) if d.peepholes else None

    def step(b: Builder, projected: Value, h: Value, c: Value) -> list[Value]:
        parts = b.split(projected + b.dense(h, d.r), -1, 4)

        def gate(i: int, c: Value) -> Any:
            return d.gate(b, 0, parts[i] + c * peepholes[i] if peepholes else parts[i])

        admit = gate(0, c)
        keep = b.sub(1, admit) if d.attrs.get("input_forget") else gate(2, c)
        c = keep * c + b.mul(admit, d.gate(b, 1, parts[3]))
        return [b.mul(gate(1, c), d.activations[2](b, c)), c]

    return d.loop(b, step, bias)


@onnx.op(*_GATES)
def layer(
    b: Builder,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    kind, direction = attrs["op_name"], attrs.get("direction", "forward")
    one_of("direction", direction, "forward", "reverse", "bidirectional")
    count, units = 1 + (direction == "bidirectional"), r.static_dim(2)
    rows, batch_first = _GATES[kind] * units, attrs.get("layout", 0)
    require(x.rank == w.rank == 3, "its input and weights must have rank 3")
    require(w.shape[:2] == r.shape[:2] == (count, rows), "its weights do not fit each other")

    def time_first(x: Value) -> Value:
        return b.move_axis(x, 0, 1) if batch_first else x

    x = time_first(x)
    bias = bias or b.fill([count, 2 * rows], 0, x.dtype)
    states = [
        time_first(state) if state else b.fill([count, b.dim(x, 1), units], 0, x.dtype)
        for state in (h, c)[: 1 + (kind == "LSTM")]
    ]
    is_known = lengths and (lengths.const or lengths.elements is not None)
    if lengths and is_known and set(known_elements(lengths)) == {x.shape[0]}:
        lengths = None
    if peepholes and peepholes.const and not peepholes.array.any():
        peepholes = None
    usual = _ACTIVATIONS[kind]
    names = tuple(map(str.lower, attrs.get("activations") or usual * count))
    alphas, betas = (list(attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta"))
    is_plain = not (lengths or peepholes or "clip" in attrs or attrs.get("input_forget"))

    runs = []
    for i in range(count):
        own = names[i * len(usual) :][: len(usual)]
        w_bias, r_bias = b.split(b.index(bias, i), 0, [rows, rows])
        one = _Direction(
            x, b.index(w, i), b.index(r, i), w_bias, r_bias, [b.index(s, i) for s in states],
            peepholes and b.index(peepholes, i), lengths, i == 1 or direction == "reverse",
            [named_activation(name, alphas, betas) for name in own], is_plain and own == usual,
            attrs,
        )  # fmt: skip
        runs.append({"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}[kind](b, one))
    sequences, *lasts = zip(*runs)
    finals = [b.stack(last, 0) for last in lasts]
    if lengths:  # onnxruntime gives zeros for an empty sequence
        finals = [b.where(b.greater(b.unsqueeze(lengths, [1]), 0), final, 0) for final in finals]
    y = b.stack(sequences, 1)
    return [b.move_axis(y, 2, 0) if batch_first else y, *map(time_first, finals)]
