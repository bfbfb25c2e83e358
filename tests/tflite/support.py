"""Runs a file in each of LiteRT's ways, which have different faults."""

from ai_edge_litert import schema_py_generated as official
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from moco_nb.canonical import interpreter
from tests.narrowing import convert_allowing_float32
from tests.support import assert_close, samples_for

RESOLVERS = OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def run(model, inputs, resolver):
    """Allocates at the file's own sizes first, and gives the second call's outputs."""
    runtime = Interpreter(
        model_content=model, num_threads=1, experimental_op_resolver_type=resolver
    )
    runtime.allocate_tensors()
    details = runtime.get_input_details()
    for detail, array in zip(details, inputs, strict=True):
        runtime.resize_tensor_input(detail["index"], array.shape)
    runtime.allocate_tensors()
    for _ in range(2):
        for detail, array in zip(details, inputs):
            runtime.set_tensor(detail["index"], array)
        runtime.invoke()
    return [runtime.get_tensor(detail["index"]) for detail in runtime.get_output_details()]


def assert_runs(graph, inputs=None, tolerance=2e-5):
    """With XNNPACK and without it, the file gives what the graph does in numpy."""
    inputs = samples_for(graph) if inputs is None else inputs
    result = convert_allowing_float32(graph, to="tflite")
    expected = interpreter.run(graph, inputs)
    for resolver in RESOLVERS:
        got = run(bytes(result), inputs, resolver)
        assert [array.dtype for array in got] == [array.dtype for array in expected]
        assert_close(got, expected, tolerance)
    return result


def parsed(result):
    """The file as the official schema reads it."""
    return official.ModelT.InitFromPackedBuf(bytes(result))
