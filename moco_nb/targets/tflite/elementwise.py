"""Arithmetic, comparison, logic, activations and casts."""

from __future__ import annotations

import math

from moco_nb.canonical import CANONICAL, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import Op, Value
from moco_nb.ir.dtypes import FLOATS, UNSIGNED
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Operator, Rules, TargetMatch
from moco_nb.targets.ranks import broadcast_sizes

rules = Rules()
_SAME_NAME = """Add Sub Mul Div Pow Maximum Minimum Equal Less Greater Neg Abs Sign Square Floor
    Ceil Round Exp Log Sqrt Rsqrt Sin Cos Relu Tanh Gelu"""
_OPERATORS: dict[Op, Operator] = {
    **{CANONICAL[name]: name.upper() for name in _SAME_NAME.split()},
    ops.TruncDiv: lambda m: None if m.output.dtype in FLOATS else "DIV",
    ops.FloorDiv: "FLOOR_DIV",
    ops.FloorMod: "FLOOR_MOD",
    ops.SquaredDifference: "SQUARED_DIFFERENCE",
    ops.NotEqual: "NOT_EQUAL",
    ops.LessEqual: "LESS_EQUAL",
    ops.GreaterEqual: "GREATER_EQUAL",
    ops.And: "LOGICAL_AND",
    ops.Or: "LOGICAL_OR",
    ops.Not: "LOGICAL_NOT",
    ops.BitwiseXor: "BITWISE_XOR",
    ops.ShiftRight: "RIGHT_SHIFT",
    ops.Where: "SELECT_V2",
    ops.Sigmoid: "LOGISTIC",
    ops.LeakyRelu: "LEAKY_RELU",
    ops.HardSwish: "HARD_SWISH",
}
_CLIPS = {(0, math.inf): "RELU", (0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}


@rules.optional(ops.Pow)
def small_power(m: Match) -> Replacement:
    """A square root, a square or a cube needs no POW."""
    x, power = m.inputs
    if not power.const or power.type.size != 1 or x.type.shape != m.output.type.shape:
        return None
    if power.item == 0.5:
        return m.b.sqrt(x)
    if power.item in (2, 3):
        return m.b.square(x) if power.item == 2 else m.b.square(x) * x
    return None


@rules.rule(ops.Maximum)
def maximum_by_minimum(m: TargetMatch) -> Replacement:
    """For integers, where only MINIMUM has a kernel. A sum that overflows on the way wraps back."""
    x, y = m.inputs
    if x.dtype in FLOATS or m.has_kernel("MAXIMUM") or not m.has_kernel("MINIMUM"):
        return None
    return m.b.add(x, y) - m.b.minimum(x, y)


@rules.rule(ops.Where)
def select_by_product(m: TargetMatch) -> Replacement:
    """For integers, where SELECT_V2 has no kernel. A difference that overflows wraps back."""
    condition, x, y = m.inputs
    if x.dtype not in ("int32", "int64") or m.profile.has_kernel("SELECT_V2", x.dtype):
        return None
    return m.b.add(y, m.b.cast(condition, x.dtype) * (x - y))


@rules.kernel(_OPERATORS)
def built_in(m: TargetMatch) -> Replacement:
    """The ops that are one operator, with the same operands and attributes."""
    return m.write(m.operator, *m.inputs, **m.attrs)


@rules.rule(ops.Sign)
def sign(m: Match) -> Replacement:
    """Without a kernel, integers are clipped. Floats are compared, which keeps NaN and -0."""
    b, (x,) = m.b, m.inputs
    if x.dtype not in FLOATS:
        return b.clip(x, 0 if x.dtype in UNSIGNED else -1, 1)
    return b.where(b.greater(x, 0), b.const(1, x.dtype), b.where(b.less(x, 0), -1, x))


@rules.kernel({ops.Atan2: "ATAN2"})
def atan2(m: Match) -> Replacement:
    """ATAN2 of the matched operands."""
    return broadcast_atan2(m, *m.inputs)


def broadcast_atan2(m: Match, *operands: Value) -> Replacement:
    """The ATAN2 kernel does not broadcast, so its operands are broadcast first."""
    b, shape = m.b, m.output.shape
    sizes = broadcast_sizes(b, [b.at_rank(x, len(shape)) for x in operands], shape)
    spread = [x if x.shape == shape else b.broadcast_to(x, sizes) for x in operands]
    return m.become(tfl["ATAN2"], *spread)


@rules.kernel({ops.Clip: lambda m: _CLIPS.get((m.attrs["low"], m.attrs["high"]))})
def clip(m: TargetMatch) -> Replacement:
    """The clips that are activation functions."""
    return m.write(m.operator, *m.inputs)


@rules.rule(ops.Clip)
def clip_from_zero(m: Match) -> Replacement:
    """The lower bound becomes a ReLU, which the layer before can absorb."""
    if m.attrs["low"] != 0 or m.output.dtype != "float32":
        return None
    return m.b.minimum(m.b.relu(*m.inputs), m.attrs["high"])


@rules.kernel({ops.Elu: "ELU"})
def elu(m: TargetMatch) -> Replacement:
    """ELU has no alpha, so a leaky ReLU scales its negative side."""
    (x,), alpha = m.inputs, m.attrs["alpha"]
    return m.write("ELU", x) if alpha == 1 else m.b.leaky_relu(m.b.elu(x), alpha)


@rules.rule(ops.PRelu)
def prelu_of_one_slope(m: Match) -> Replacement:
    """With a single constant slope, it is a leaky ReLU."""
    x, alpha = m.inputs
    is_leaky = alpha.const and alpha.type.size == 1 and x.shape == m.output.shape
    return m.b.leaky_relu(x, alpha.item) if is_leaky and x.dtype == "float32" else None


@rules.kernel({ops.PRelu: lambda m: "PRELU" if m.inputs[0].shape == m.output.shape else None})
def prelu(m: TargetMatch) -> Replacement:
    """The kernel broadcasts only the slopes."""
    return m.write("PRELU", *m.inputs)


@rules.rule(ops.Cast)
def cast(m: TargetMatch) -> Replacement:
    """CAST lacks uint64, which goes by way of the int64 that has the same bits."""
    b, (x,), dtype = m.b, m.inputs, m.attrs["dtype"]
    if x.dtype == "uint64":
        signed = b.bitcast(x, "int64")
        if dtype not in FLOATS:
            return b.cast(signed, dtype)
        wrapped = b.cast(signed, "float32")
        return b.cast(b.where(b.less(signed, 0), wrapped + 2.0**64, wrapped), dtype)
    if dtype == "uint64":
        if x.dtype in FLOATS:
            x = b.cast(x, "float32")
            x = b.where(b.less(x, 2.0**63), x, x - 2.0**64)
        return b.bitcast(b.cast(x, "int64"), dtype)
    if not (m.profile.writes("CAST", x.dtype) and m.profile.writes("CAST", dtype)):
        raise Unsupported(f"{m.profile.runtime} cannot cast {x.dtype} to {dtype}")
    return m.write("CAST", x, in_data_type=x.dtype, out_data_type=dtype)


@rules.rule(ops.Bitcast)
def bitcast(m: TargetMatch) -> Replacement:
    """Two bitcasts that lead back to the first type cancel."""
    if (inner := m.producer(0, tfl["BITCAST"])) and inner.inputs[0].type == m.output.type:
        return inner.inputs
    return m.write("BITCAST", *m.inputs)
