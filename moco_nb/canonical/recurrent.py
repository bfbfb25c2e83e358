"""Recurrent layers. Sequences are [time, batch, features] and states are [batch, units]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from moco_nb.canonical.control import Control
from moco_nb.canonical.indexing import Indexing
from moco_nb.canonical.registry import common_dtype, define
from moco_nb.ir import Op, Shape, Value, dims
from moco_nb.ir.op import Rule

if TYPE_CHECKING:
    from moco_nb.canonical import Builder


def _layer(name: str, states: int, decompose: Rule) -> Op:
    def shape(x: Value, h: Value, *_: Any, **__: Any) -> list[Shape]:
        state = dims.unify(x.shape[1], h.shape[0]), h.shape[1]
        return [(x.shape[0], *state), *[state] * states]

    def dtype(*inputs: Value | None, **_: Any) -> list[str | None]:
        return [common_dtype(*inputs)] * (1 + states)

    return define(name, "recurrent", shape=shape, dtype=dtype, decompose=decompose)


def _decompose_lstm(
    b: Builder, x: Value, h: Value, c: Value, w: Value, r: Value, bias: Value, *, reverse: bool
) -> Sequence[Value]:
    def step(b: Builder, projected: Value, h: Value, c: Value) -> list[Value]:
        i, f, g, o = b.split(projected + b.dense(h, r), -1, 4)
        c = b.sigmoid(f) * c + b.sigmoid(i) * b.tanh(g)
        return [b.sigmoid(o) * b.tanh(c), c]

    return b.recur(step, b.dense(x, w, bias), [h, c], reverse)


def _decompose_gru(
    b: Builder,
    x: Value,
    h: Value,
    w: Value,
    r: Value,
    w_bias: Value,
    r_bias: Value,
    *,
    reset_after: bool,
    reverse: bool,
) -> Sequence[Value]:
    units = r.static_dim(1)
    sizes = [2 * units, units]
    (r_gates, r_new), (bias_gates, bias_new) = b.split(r, 0, sizes), b.split(r_bias, 0, sizes)

    def step(b: Builder, projected: Value, h: Value) -> list[Value]:
        x_gates, x_new = b.split(projected, -1, sizes)
        keep, reset = b.split(b.sigmoid(x_gates + b.dense(h, r_gates, bias_gates)), -1, 2)
        if reset_after:
            recalled = reset * b.dense(h, r_new, bias_new)
        else:
            recalled = b.dense(reset * h, r_new, bias_new)
        new = b.tanh(x_new + recalled)
        return [new + keep * (h - new)]

    return b.recur(step, b.dense(x, w, w_bias), [h], reverse)


LSTM = _layer("LSTM", 2, _decompose_lstm)
"""(x, h, c, w [4 * units, features], r [4 * units, units], bias [4 * units]), with the gates in
the order input, forget, cell, output. Gives every h, the last h and the last c."""
GRU = _layer("GRU", 1, _decompose_gru)
"""(x, h, w, r, w_bias, r_bias), with the gates in the order update, reset, new. Gives every h and
the last h."""


class Recurrent(Control, Indexing):
    def lstm(self, *operands: Value, reverse: bool = False) -> tuple[Value, ...]:
        return self.emit(LSTM, operands, {"reverse": reverse})

    def gru(self, *operands: Value, reset_after: bool, reverse: bool = False) -> tuple[Value, ...]:
        return self.emit(GRU, operands, {"reset_after": reset_after, "reverse": reverse})

    def recur(
        self,
        step: Callable[..., Sequence[Value]],
        x: Value,
        states: Sequence[Value],
        reverse: bool = False,
        lengths: Value | None = None,
    ) -> list[Value]:
        """Runs `step(builder, x[t], *states)` over time.

        Gives the first state at every step, then each state at the last step.
        Past its entry in `lengths`, a sequence's states stand still and its output is zero.
        """
        count = self.const(self.dim(x, 0))
        lengths = lengths and self.unsqueeze(self.cast(lengths, "int32"), [1])

        def advance(b: Self, t: Value, old: Sequence[Value]) -> tuple[Value, Sequence[Value]]:
            new = step(b, b.gather(x, t), *old)
            if lengths is None:
                return b.unsqueeze(new[0], [0]), new
            is_live = b.less(t, lengths)
            output = b.unsqueeze(b.where(is_live, new[0], 0), [0])
            return output, [b.where(is_live, *pair) for pair in zip(new, old)]

        def body(b: Self, i: Value, outputs: Value, *old: Value) -> list[Value]:
            t = b.sub(b.sub(count, 1), i) if reverse else i
            output, new = advance(b, t, old)
            return [
                b.add(i, 1),
                b.update_slice(outputs, output, [t, *[0] * (output.rank - 1)]),
                *new,
            ]

        if x.shape[0] == 1:
            output, last = advance(self, self.const(0), states)
            return [output, *last]
        blank = self.fill([count, *self.dims(states[0])], 0, states[0].dtype)
        start = [self.const(0), blank, *states]
        return list(self.while_loop(lambda b, i, *_: b.less(i, count), body, start)[1:])
