"""Runs converted files in the real runtimes, sharing no code with the product's own runners."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import moco_nb as mn
from moco_nb.canonical import interpreter

_PROCESSOR = Path("/proc/cpuinfo")
HAS_AVX512 = _PROCESSOR.exists() and "avx512bw" in _PROCESSOR.read_text()
IS_LITERT_2_4 = version("ai-edge-litert").startswith("2.4.")


def sample(shape, dtype="float32", low=-3, high=3, seed=0):
    rng = np.random.default_rng(seed)
    if dtype == "bool":
        return np.asarray(rng.uniform(size=shape) > 0.5)
    if np.dtype(dtype).kind in "iu":
        return np.asarray(rng.integers(low, high + 1, shape)).astype(dtype)
    return np.asarray(rng.uniform(low, high, shape), dtype)


def samples_for(graph, open_size=3):
    return [
        sample([d if isinstance(d, int) else open_size for d in v.shape], v.dtype, seed=seed)
        for seed, v in enumerate(graph.inputs)
    ]


def tflite_runner(model):
    """A function that runs the model, every time in one interpreter, as an application would."""
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(model_content=model, num_threads=1)

    def run(inputs):
        details = runtime.get_input_details()
        for detail, array in zip(details, inputs, strict=True):
            if tuple(detail["shape"]) != array.shape:
                runtime.resize_tensor_input(detail["index"], array.shape)
        runtime.allocate_tensors()
        for detail, array in zip(details, inputs):
            runtime.set_tensor(detail["index"], array.astype(detail["dtype"]))
        runtime.invoke()
        return [
            np.empty(d["shape"], d["dtype"]) if 0 in d["shape"] else runtime.get_tensor(d["index"])
            for d in runtime.get_output_details()
        ]

    return run


def onnx_runner(model):
    """A function that runs the model, every time in one session."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options)
    names = [value.name for value in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def run_tflite(model, inputs):
    return tflite_runner(model)(inputs)


def run_onnx(model, inputs):
    return onnx_runner(model)(inputs)


def circle_runner(model):
    """A function that runs the model, every time in one session.

    onert's `infer` method can feed no scalar and no uint8, unlike the session beneath.
    """
    from onert.native.libnnfw_api_pybind import infer, prepare_config

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.circle")
        path.write_bytes(model)
        session, is_prepared = infer.nnfw_session(str(path), "cpu"), False

    def run(inputs):
        nonlocal is_prepared
        details = list(map(session.input_tensorinfo, range(session.input_size())))
        arrays = [np.array(x, d.dtype, order="C") for x, d in zip(inputs, details, strict=True)]
        for index, (detail, array) in enumerate(zip(details, arrays)):
            if tuple(detail.dims) != array.shape:
                detail.dims = list(array.shape)
                session.set_input_tensorinfo(index, detail)
        if not is_prepared:
            session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
            session.prepare()
            is_prepared = True
        for index, array in enumerate(arrays):
            session.set_input(index, array)
        session.run()
        return [np.array(session.get_output(index)) for index in range(session.output_size())]

    return run


def run_circle(model, inputs):
    return circle_runner(model)(inputs)


RUN = {"tflite": run_tflite, "onnx": run_onnx, "circle": run_circle}


def assert_close(got, want, tolerance=2e-5):
    """Floats within `tolerance` of the output's largest magnitude; anything else exactly."""
    for actual, expected in zip(got, want, strict=True):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-7)


def assert_converts(graph, to, inputs=None, **keywords):
    """The converted graph, in its runtime, gives what the graph as written does in numpy."""
    inputs = samples_for(graph) if inputs is None else inputs
    result = mn.convert(graph, to=to, **keywords)
    assert_close(RUN[to](bytes(result), inputs), interpreter.run(mn.infer(graph), inputs))
    return result


def op_names(graph):
    return [node.op.name for node in graph.nodes]


def partitions(model):
    """How many pieces XNNPACK takes of the first subgraph, and the operators that it leaves."""
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(model_content=model, num_threads=1)
    runtime.allocate_tensors()
    operators = runtime._get_ops_details()
    pieces = [each for each in operators if each["op_name"] == "DELEGATE"]
    left = {each["index"]: each for each in operators if each["op_name"] != "DELEGATE"}
    makers = {tensor: each for each in left.values() for tensor in each["outputs"]}
    for piece in pieces:
        pending = list(piece["outputs"])
        for tensor in pending:
            maker = makers.get(tensor) if tensor not in piece["inputs"] else None
            if maker and left.pop(maker["index"], None):
                pending += list(maker["inputs"])
    return len(pieces), sorted({each["op_name"] for each in left.values()})
