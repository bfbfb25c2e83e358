"""Runs one row of a table of TensorFlow ops in TensorFlow, LiteRT and onnxruntime."""

from copy import deepcopy

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_library, op_def_registry

import moco_nb as mn
from scripts.check_types import session, verdicts
from tests.narrowing import convert_allowing_float32
from tests.support import RUN, assert_close, sample


class Fed:
    """An operand that is a graph input. Any other operand is a constant."""

    def __init__(self, data, dtype=None, open_axes=()):
        default = {"f": "float32", "i": "int32"}.get(np.asarray(data).dtype.kind)
        self.array = np.asarray(data, dtype or getattr(data, "dtype", default))
        self.shape = [None if i in open_axes else n for i, n in enumerate(self.array.shape)]


def data(*shape, dtype="float32", low=-3, high=3):
    return sample(shape, dtype, low, high, seed=sum(shape) + 7 * len(shape) + int(high))


def fed(*shape, seed=0, dtype="float32", low=-3, high=3):
    """Seeded samples. A negative size is left open in the graph."""
    array = sample([abs(n) for n in shape], dtype, low, high, seed=seed + sum(map(abs, shape)))
    return Fed(array, open_axes=[i for i, n in enumerate(shape) if n < 0])


def ints(*shape, dtype="int32", **keywords):
    return fed(*shape, dtype=dtype, **keywords)


def apply(op, *operands, **attrs):
    """Any registered op, by position, with each of its outputs."""
    definition = op_def_registry.get(op)
    arguments = dict(zip([arg.name for arg in definition.input_arg], operands, strict=True))
    has_default = (a for a in definition.attr if a.HasField("default_value") and a.type != "type")
    inferred = {arg.number_attr for arg in definition.input_arg}
    attrs = dict.fromkeys({attr.name for attr in has_default} - inferred) | attrs
    made = op_def_library._apply_op_helper(op, op.lstrip("_"), **arguments, **attrs)
    return list(made[2].outputs)


def each(names):
    """Several ops on the same operands, in one graph."""

    def ops(*operands, **attrs):
        return [apply(name, *operands, **attrs) for name in names.split()]

    ops.__name__ = names.replace(" ", "+")
    return ops


def row(op, *operands, keep=None, sized=True, tolerance=2e-5, **attrs):
    """`op` is a name or a function; `keep` picks outputs; not `sized` if data decides sizes."""
    name = op if isinstance(op, str) else op.__name__.strip("<>")
    return pytest.param((op, operands, attrs, keep, sized, tolerance), id=name)


def build(op, operands, attrs):
    """In the default graph: the outputs, and an array for each placeholder."""
    feeds = {}

    def tensor(operand):
        if isinstance(operand, tuple):
            return [tensor(part) for part in operand]
        if not isinstance(operand, Fed):
            return operand
        placeholder = tf.compat.v1.placeholder(operand.array.dtype, operand.shape)
        feeds[placeholder.name] = operand.array
        return placeholder

    tensors = [tensor(operand) for operand in operands]
    results = apply(op, *tensors, **attrs) if isinstance(op, str) else op(*tensors, **attrs)
    return tf.nest.flatten(results), feeds


def check(case, reference=None):
    """`reference` stands in for an op that has no kernel on the CPU."""
    op, operands, attrs, keep, sized, tolerance = case
    with tf.Graph().as_default() as source:
        outputs, feeds = build(op, operands, attrs)
        outputs = outputs if keep is None else [outputs[i] for i in keep]
        graph = mn.load(
            source.as_graph_def(), inputs=list(feeds), outputs=[t.name for t in outputs]
        )
    with tf.Graph().as_default() if reference else source.as_default(), session() as runner:
        if reference:
            want = runner.run(*build(reference, operands, attrs))
        else:
            want = runner.run(outputs, deepcopy(feeds))  # in-place ops write to what is fed
            # Outputs that are left out of `keep` are scratch space, whose shapes are unspecified.
            spare = {t.name for t in outputs[0].op.outputs} - {t.name for t in outputs}
            found = {
                v
                for name, v in verdicts(graph, runner, deepcopy(feeds)).items()
                if name not in spare
            }
            is_fixed = sized and all(value.is_static for value in graph.inputs)
            assert found == {"equal"} if is_fixed else "different" not in found
    want = [x.view(x.dtype[0]) if x.dtype.names else x for x in map(np.asarray, want)]
    for target in ("onnx", "tflite"):
        got = RUN[target](bytes(convert_allowing_float32(graph, to=target)), list(feeds.values()))
        try:
            assert_close(got, want, tolerance)
        except AssertionError as error:
            raise AssertionError(f"in {target}: {error}") from None
        if target == "onnx":
            assert [x.dtype for x in got] == [x.dtype for x in want]
