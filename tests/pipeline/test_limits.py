"""Each model is tiny, and asks for more than a limit allows. It must be refused cheaply."""

import subprocess
import sys

import pytest

from tests.pipeline.models import node, placeholder

CAPPED = """
import resource, sys
import moco_nb as mn, moco_nb.pipeline, moco_nb.importers.tensorflow
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
try:
    print(len(bytes(mn.convert(sys.stdin.buffer.read()))), "bytes")
except mn.LimitExceeded as error:
    print(error)
"""


def splat(name, shape, dtype="DT_FLOAT", element="float_val: 1.5"):
    dims = " ".join(f"dim {{ size: {n} }}" for n in shape)
    tensor = f"tensor {{ dtype: {dtype} tensor_shape {{ {dims} }} {element} }}"
    attrs = f'attr {{ key: "dtype" value {{ type: {dtype} }} }}'
    attrs += f' attr {{ key: "value" value {{ {tensor} }} }}'
    return f'node {{ name: "{name}" op: "Const" {attrs} }}\n'


def functions(depth, calls):
    """Each function calls the next this many times, in a row."""
    library = ""
    for level in range(depth):
        callee, x, body = f"f{level + 1}" if level + 1 < depth else "Tanh", "x", ""
        for i in range(calls):
            body += node(f"c{i}", callee, x).replace("node {", "node_def {")
            x = f"c{i}:y:0"
        arguments = 'input_arg { name: "x" type: DT_FLOAT } output_arg { name: "y" type: DT_FLOAT }'
        signature = f'signature {{ name: "f{level}" {arguments} }}'
        library += f'function {{ {signature} {body} ret {{ key: "y" value: "{x}" }} }}'
    return placeholder("x", [1]) + node("y", "f0", "x") + f"library {{ {library} }}"


CASES = {
    "splat": (splat("c", [2**20, 2**20]) + node("y", "Relu", "c"), "repeats one element"),
    "result": (splat("c", [2**14, 2**14]) + node("y", "Relu", "c"), "do not fit in memory"),
    "rank": (placeholder("x", [1] * 40) + node("y", "Relu", "x"), "the limit is 32"),
    "nesting": (functions(40, 1), "nested over 32 deep"),
    "inlining": (functions(30, 2), "over 2000000 nodes"),
    "parts": (
        placeholder("x", [4])
        + placeholder("n", [2**30], "DT_INT32")
        + node("y", "Reshape", "x", "n"),
        "the limit is 65536",
    ),
    "fill stays an op": (
        splat("shape", [2], "DT_INT32", "int_val: 20000")
        + splat("one", [])
        + node("y", "Fill", "shape", "one"),
        "bytes",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the caps need /proc")
@pytest.mark.parametrize("name", CASES)
def test_within_256_mb_and_10_seconds(name):
    model, said = CASES[name]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], input=model, capture_output=True, text=True
    )
    assert said in done.stdout, done.stderr
