"""Checks the request against the model, and rewrites the graph in ops that quantise well."""

from __future__ import annotations

from collections.abc import Container
from functools import wraps

from moco_nb.canonical import interpreter, ops
from moco_nb.canonical.windows import split_shape
from moco_nb.errors import UsageError
from moco_nb.ir import Graph, Value
from moco_nb.ir.dtypes import INTEGERS, SUB_BYTE
from moco_nb.options import Options
from moco_nb.quantize.operators import has_weights, is_real
from moco_nb.rewrite import GraphPass, Log, Match, Replacement, Rule, RulePass
from moco_nb.rewrite.passes import decompose
from moco_nb.targets.patterns import check_patterns, is_kept_float


def check_request(options: Options) -> GraphPass:
    """The pass that refuses a pattern that matches in no signature, and quantising twice."""

    def check(graph: Graph, log: Log) -> Graph:
        nodes = [node for signature in log.signatures for node in signature.walk()]
        check_patterns("keep_float", options.keep_float, nodes)
        for node in graph.walk() if options.scheme.activations else ():
            is_read = node.op is ops.Dequantize and node.inputs[0].dtype in INTEGERS
            if is_read and not node.inputs[0].const:
                raise UsageError(
                    f"The model is quantised already, at {node.name!r}. Leave quantize= out to "
                    "convert it as it is, or start from the float model."
                )
        return graph

    return GraphPass("check_request", "Checks that the model can be quantised as asked.", check)


def widen_weights(options: Options) -> RulePass:
    """The pass that undoes a source's weight-only quantisation, unless that is the better one."""
    rules = RulePass("widen_weights", "Reads weights that are stored small as float32 again.")

    @rules.rule(ops.Dequantize)
    def stored_weights(m: Match) -> Replacement:
        (stored,), given = m.inputs, m.attrs["quantization"]
        if not stored.const or ops.Quantize in m.graph.ops:
            return None
        if stored.dtype in SUB_BYTE or (given and given.block_size and options.scheme.is_hybrid):
            return m.fail("sub-byte and blockwise weights are kept as the source has them")
        return m.b.const(interpreter.run_node(m.node, [stored.array])[0])

    return rules


def prepare_for_integers(options: Options) -> GraphPass:
    """The pass of rules below. They make new tensors, whose ranges only samples can give."""

    def run(graph: Graph, log: Log) -> Graph:
        from moco_nb.quantize.streams import float_stream  # Weight-only schemes do without it.

        stream = {node.output for node in float_stream(graph, options)}
        return _integer_forms(options, stream).run(graph, log)

    return GraphPass("prepare_for_integers", "Rewrites ops as ones that have integer kernels.", run)


def _integer_forms(options: Options, stream: Container[Value]) -> RulePass:
    rules = RulePass("prepare_for_integers", "")

    def unless_kept(rule: Rule) -> Rule:
        @wraps(rule)
        def guarded(m: Match) -> Replacement:
            is_float = m.output in stream or is_kept_float(m.node, options)
            return rule(m) if is_real(m.output) and not is_float else None

        return guarded

    if options.calibration is not None:
        rules.rule(ops.LayerNorm)(unless_kept(layer_norm_in_parts))
        rules.rule(ops.RMSNorm, ops.Attention)(unless_kept(decompose))
        rules.rule(ops.Square, ops.Neg, ops.Div)(unless_kept(as_product))
        rules.rule(ops.Dense)(unless_kept(dense_of_activations))
        rules.rule(ops.AvgPool)(unless_kept(global_pool_as_mean))
    return rules


def layer_norm_in_parts(m: Match) -> Value:
    """The variance takes one kernel, so that no rounded difference is squared."""
    b, (x, scale, offset), axes = m.b, m.inputs, m.attrs["axes"]
    mean = b.reduce_mean(x, axes, True)
    variance = b.reduce_mean(b.squared_difference(x, mean), axes, True)
    y: Value = (x - mean) * b.rsqrt(variance + m.attrs["epsilon"])
    y = y * scale if scale else y
    return b.add(y, offset) if offset else y


def as_product(m: Match) -> Replacement:
    """Runtimes have an integer Mul, but no integer Square, Neg or Div."""
    x, y = m.inputs[0], m.inputs[-1]
    if m.node.op is ops.Div:
        return x * m.b.div(1.0, y) if y.const and y.array.all() else None
    return m.b.mul(x, x if m.node.op is ops.Square else -1.0)


def dense_of_activations(m: Match) -> Replacement:
    """A layer's kernel needs constant weights, but a matrix product's does not."""
    stored = m.producer(1, ops.Dequantize)
    return None if has_weights(m.node) or (stored and stored.inputs[0].const) else decompose(m)


def global_pool_as_mean(m: Match) -> Replacement:
    """An average spans less than its input, and only a mean's kernel may take a finer scale."""
    x, channels_last = m.inputs[0], m.attrs["channels_last"]
    _, sizes, _ = split_shape(x.shape, channels_last)
    if sizes != m.attrs["kernel"] or m.attrs["padding"] != ((0, 0),) * len(sizes):
        return None
    first = 1 if channels_last else 2
    return m.b.reduce_mean(x, range(first, first + len(sizes)), True)
