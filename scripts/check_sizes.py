"""Checks that no conversion stores much more than its source's weights.

A file may hold 10% and 50 KB more constant data than its source. The data is counted with the
formats' own libraries, so the operators, names and shapes around it do not count. The exit status
is 1 if any file holds more.
"""

import argparse
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnx
from ai_edge_litert import schema_py_generated as tflite

import moco_nb as mn
from scripts.verify_suites import converted

GROWTH, ALLOWANCE = 1.1, 50_000


def flatbuffer_weights(data: bytes) -> int:
    """The bytes in the buffers, and in the scales and zero points. Circle has the same tables."""
    model = tflite.Model.GetRootAs(data)
    buffers = map(model.Buffers, range(model.BuffersLength()))
    total = sum(buffer.DataLength() or buffer.Size() for buffer in buffers)
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            if quantization := tensor.Quantization():
                total += 4 * quantization.ScaleLength() + 8 * quantization.ZeroPointLength()
    return total


def onnx_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from onnx_tensors(attribute.g)


def onnx_weights(data: bytes) -> int:
    tensors = list(onnx_tensors(onnx.load_from_string(data).graph))
    for tensor in tensors:
        tensor.ClearField("name")
    return sum(tensor.ByteSize() for tensor in tensors)


WEIGHTS = {"tflite": flatbuffer_weights, "circle": flatbuffer_weights, "onnx": onnx_weights}


def source_weights(path: Path, imported: mn.Graph) -> int:
    """For TensorFlow and Keras, the constants that were read, but no more than is on disk."""
    if (kind := imported.provenance.format) in WEIGHTS:
        return WEIGHTS[kind](path.read_bytes())
    values = {*imported.outputs, *(value for node in imported.walk() for value in node.inputs)}
    values -= {value for node in imported.walk() for value in node.outputs}
    constants = {value.const for value in values if value and value.const}
    read = sum(each.nbytes for each in (*constants, *imported.first_state.values()))
    return min(read, sum(file.stat().st_size for file in (path, *path.rglob("*"))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", type=Path, nargs="+", help="folders with a MANIFEST.json")
    parser.add_argument("--to", nargs="+", default=list(WEIGHTS), choices=WEIGHTS)
    parser.add_argument("--quantize", choices=("float16", "dynamic"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    checked = too_large = 0
    for suite in arguments.suites:
        for case in json.loads((suite / "MANIFEST.json").read_text()):
            path = suite / case["path"]
            if "outputs" not in case:  # With no inputs and outputs listed, take the defaults.
                case |= {"inputs": {}, "format": ""}
            case |= {"quantize": arguments.quantize or case.get("quantize")}
            for to in arguments.to:
                try:
                    result = converted(path, case, to)
                except mn.MocoError:
                    continue
                before = source_weights(path, result.stages["imported"])
                after = WEIGHTS[to](bytes(result))
                checked += 1
                if after > GROWTH * before + ALLOWANCE:
                    too_large += 1
                    print(f"{suite.name}/{case['path']} to {to}: {before:,} -> {after:,} bytes")
    print(f"{too_large} of {checked} files hold too much")
    return int(too_large > 0 or not checked)


if __name__ == "__main__":
    sys.exit(main())
