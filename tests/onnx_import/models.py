"""Builds small ONNX models, and compares their conversions with onnxruntime's run of them."""

import itertools
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper, parser

import moco_nb as mn
from tests.support import RUN, assert_close, run_onnx, sample

_seeds = itertools.count()


def restart_seeds():
    """Gives a module the same data whatever else is collected."""
    global _seeds
    _seeds = itertools.count()


class Fed(NamedTuple):
    """A graph input. Any other operand is an initializer."""

    array: np.ndarray
    opens: tuple = ()
    """The axes that are also tried with their sizes open."""


def real(*shape, low=-3, high=3, dtype="float32"):
    return sample(shape, dtype, low, high, seed=next(_seeds))


def x(*shape, opens=None, **how):
    return Fed(real(*shape, **how), range(len(shape)) if opens is None else opens)


def image(*shape, **how):
    return x(*shape, opens=(0, *range(2, len(shape))), **how)


def fed(data, dtype=None):
    return Fed(as_array(data) if dtype is None else np.array(data, dtype))


def as_array(data):
    array = np.asarray(data)
    is_python = not isinstance(data, np.ndarray | np.generic)
    return array.astype("float32") if is_python and array.dtype.kind == "f" else array


class Row(NamedTuple):
    op: str
    operands: tuple
    attrs: dict
    version: int
    outputs: int
    tolerance: float

    @property
    def feeds(self):
        return [operand.array for operand in self.operands if isinstance(operand, Fed)]

    def model(self, is_open=False):
        names, inputs, weights = [], [], []
        for i, operand in enumerate(self.operands):
            names.append("" if operand is None else f"x{i}")
            if isinstance(operand, Fed):
                shape = [
                    f"n{axis}_{size}" if is_open and axis in operand.opens else size
                    for axis, size in enumerate(operand.array.shape)
                ]
                code = helper.np_dtype_to_tensor_dtype(operand.array.dtype)
                inputs.append(helper.make_tensor_value_info(names[-1], code, shape))
            elif operand is not None:
                weights.append(numpy_helper.from_array(as_array(operand), names[-1]))
        results = [f"y{i}" for i in range(self.outputs)]
        domain, _, op = self.op.rpartition(".")
        node = helper.make_node(op, names, results, domain=domain, **self.attrs)
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        graph = helper.make_graph([node], "row", inputs, outputs, weights)
        opsets = {"": self.version} | ({domain: 1} if domain else {})
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)


def row(op, *operands, v=21, outputs=1, tolerance=2e-5, **attrs):
    return Row(op, operands, attrs, v, outputs, tolerance)


def parse(text, opset=18):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>\n{text}')


def assert_matches(model, *feeds, tolerance=2e-5, is_requantized=False, **keywords):
    """Each of `feeds` is a list with an array for each input.

    TFLite's integer kernels rescale in fixed point, so a requantised result may be one step off.
    """
    data = model.SerializeToString()
    converted = {to: bytes(mn.convert(data, to=to, **keywords)) for to in ("tflite", "onnx")}
    for inputs in feeds:
        want = run_onnx(data, inputs)
        for to, result in converted.items():
            got = RUN[to](result, inputs)
            if is_requantized and to == "tflite":
                assert np.abs(got[0].astype(int) - want[0]).max() <= 1
            else:
                assert_close(got, want, tolerance)
            if to == "onnx":
                assert [y.dtype for y in got] == [y.dtype for y in want]


def assert_row(case):
    how = {"tolerance": case.tolerance, "is_requantized": "QLinear" in case.op}
    assert_matches(case.model(), case.feeds, **how)
    if any(operand.opens for operand in case.operands if isinstance(operand, Fed)):
        assert_matches(case.model(is_open=True), case.feeds, **how)


def label(case):
    return f"{case.op.rpartition('.')[2]}-{case.version}"
