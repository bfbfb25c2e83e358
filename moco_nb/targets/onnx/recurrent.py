"""LSTM and GRU layers."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import ops
from moco_nb.canonical.recurrent import repacked
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()


def _recurrent(
    m: TargetMatch, x: Value, states: list[Value], weights: list[Value], **attrs: Any
) -> Replacement:
    """ONNX has an axis for the direction in everything but `x`."""

    def initial(state: Value) -> Value | None:
        filled = m.producer(state, onnx["Expand"])
        content = filled.inputs[0] if filled else state
        return None if content.const and not content.array.any() else m.b.unsqueeze(state, [0])

    shapes = [value.shape for value in m.node.outputs]
    types = [TensorType.of(x.dtype, (*shape[:-2], 1, *shape[-2:])) for shape in shapes]
    operands = [x, *(m.b.unsqueeze(w, [0]) for w in weights), None, *map(initial, states)]
    while operands[-1] is None:
        operands.pop()
    attrs["direction"] = "reverse" if m.attrs["reverse"] else "forward"
    results = m.emit_all(
        m.operator, types, *operands, hidden_size=weights[1].static_dim(1), **attrs
    )
    return [m.b.squeeze(result, [-3]) for result in results]


@rules.kernel({ops.LSTM: "LSTM"})
def lstm(m: TargetMatch) -> Replacement:
    """ONNX orders the gates differently, and has a second bias for the recurrent weights."""
    b, (x, h, c, *weights) = m.b, m.inputs
    w, r, bias = (repacked(b, value, "ifgo", "iofg") for value in weights)
    return _recurrent(m, x, [h, c], [w, r, b.concat([bias, b.fill_like(bias, 0)], 0)])


@rules.kernel({ops.GRU: "GRU"})
def gru(m: TargetMatch) -> Replacement:
    """ONNX has the two biases as one vector."""
    x, h, *weights = m.inputs
    operands = [*weights[:2], m.b.concat(weights[2:], 0)]
    return _recurrent(m, x, [h], operands, linear_before_reset=int(m.attrs["reset_after"]))
