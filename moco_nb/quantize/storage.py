"""The modes that shrink the weights and leave the activations in float."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Graph, Op, Quantization, Value
from moco_nb.options import Options
from moco_nb.quantize.grids import nearest, stored, symmetric_grid
from moco_nb.quantize.kernels import ARITHMETIC, WEIGHTED, is_real
from moco_nb.quantize.plan import is_kept_float
from moco_nb.quantize.scales import weight_scales
from moco_nb.rewrite import Log, Match, Replacement, RulePass

Shrunk = tuple[Array, Quantization | None] | None
Shrinker = Callable[[Array, Graph, Op], Shrunk]

_MATRICES = WEIGHTED | {ops.MatMul, ops.Gather, ops.LSTM, ops.GRU}
_FEWEST_INT8_WEIGHTS = 1024
_FEWEST_FLOAT16_WEIGHTS = 64
"""Smaller constants would save less than their Dequantize node takes."""
_HALF = np.finfo(np.float16)


def _as_float16(array: Array, op: Op) -> Shrunk:
    if array.size < _FEWEST_FLOAT16_WEIGHTS:
        return None
    fits = _HALF.smallest_normal <= max(array.max(), -array.min()) <= _HALF.max
    return (array.astype(np.float16), None) if fits else None


def _as_int8(array: Array, op: Op) -> Shrunk:
    if array.size < _FEWEST_INT8_WEIGHTS or array.ndim < 2 or not np.isfinite(array).all():
        return None
    rows = array.reshape(len(array) if op in WEIGHTED else 1, -1)
    scales = weight_scales(rows, is_summed=op in WEIGHTED)
    grid = symmetric_grid(scales, 0 if op in WEIGHTED else None)
    return nearest(rows, scales).reshape(array.shape), grid


def shrink_weights(options: Options, wanted: Callable[[Match], bool] = lambda _: True) -> RulePass:
    if options.quantize == "float16":
        dtype, shrink, readers = "float16", _as_float16, _MATRICES | ARITHMETIC | {ops.PRelu}
    else:
        dtype, shrink, readers = "int8", _as_int8, _MATRICES
    rules = RulePass("quantize_weights", f"Stores the weights as {dtype}.")
    shrunk: dict[tuple[Value, bool], Value | None] = {}

    def small(m: Match, value: Value) -> Value:
        if not is_real(value) or not value.const:
            return value
        key = value, m.node.op in WEIGHTED
        if key not in shrunk:
            found = shrink(value.array, m.node.op)
            shrunk[key] = found and stored(value, *found)
        constant = shrunk[key]
        return m.b.dequantize(constant) if constant else value

    @rules.rule(*readers)
    def smaller_weights(m: Match) -> Replacement:
        if not wanted(m) or is_kept_float(m.node, options):
            return None
        inputs = tuple(small(m, value) for value in m.inputs)
        return None if inputs == m.inputs else m.become(m.node.op, *inputs, **m.attrs)

    return rules


def check_savings(graph: Graph, log: Log) -> Graph:
    if ops.Dequantize not in graph.ops:
        log.notes.append("Nothing was quantised: no float32 weights are large enough to gain.")
    return graph
