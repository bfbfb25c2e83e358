"""The operators of a TFLite or Circle file as a runtime sees them, with the types that it states.

An imported graph would not do: it has inferred types, and no operators for variables.
"""

from __future__ import annotations

import mmap
from functools import cache

from moco_nb.importers.tflite.model_file import ModelFile
from moco_nb.importers.tflite.tensors import constant_value, tensor_type
from moco_nb.ir import Node, Value
from moco_nb.profiling.records import TimedOperator


def open_file(path: str) -> ModelFile:
    """The file is mapped, so its weights are not read."""
    with open(path, "rb") as file:
        return ModelFile(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))


def untimed_operators(model: ModelFile, root: int) -> dict[int, list[TimedOperator]]:
    """Those of a subgraph and of all that it can reach, except what runs only at the start."""
    found: dict[int, list[TimedOperator]] = {}
    pending = [root]
    while pending:
        if (index := pending.pop()) in found:
            continue
        tensors, found[index] = model.subgraph(index)["tensors"], []
        for operator in model.operators[index]:
            name = tensors[operator.outputs[0]]["name"] if operator.outputs else ""
            called = () if operator.op.name == "CALL_ONCE" else operator.subgraphs
            found[index].append(TimedOperator(operator.op.name, name, called))
            pending += called
    return found


def stated_nodes(model: ModelFile, subgraph: int) -> list[Node]:
    """A node for each operator."""
    tensors = model.subgraph(subgraph)["tensors"]

    @cache
    def value(index: int) -> Value:
        name = tensors[index]["name"]
        stored = constant_value(tensors, index, model.buffer, name)
        return stored or Value(tensor_type(tensors[index]), name)

    return [
        Node(
            op, tuple([value(i) if i >= 0 else None for i in reads]), (*map(value, writes),), attrs
        )
        for op, reads, writes, attrs, *_ in model.operators[subgraph]
    ]
