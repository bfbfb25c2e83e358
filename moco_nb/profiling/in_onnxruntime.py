"""Times an ONNX file with onnxruntime's profiler. Only the child process imports this.

That profiles the graph that onnxruntime has optimised. It is saved, and each of its nodes is
traced back to a node of the file through the names of nodes and tensors that have survived.
"""

from __future__ import annotations

import json
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime

from moco_nb.formats.onnx import SCHEMA
from moco_nb.profiling.records import (
    NEVER_RAN,
    NO_KERNEL,
    Recording,
    TimedOperator,
    seconds_of,
    warm_up,
)
from moco_nb.profiling.spans import KernelTime, Span, own_times
from moco_nb.verify.running.process import Arrays, Job
from moco_nb.verify.running.runtimes import onnx_options

_Place = tuple[int, int]
"""A node of the file: the number of its graph, and its position there."""
_LAYERS = "Conv", "ConvTranspose", "MatMul", "Gemm", "MatMulInteger", "ConvInteger"
_LAYER_KERNELS = "Conv", "MatMul", "Gemm", "Attention"
"""A kernel with one of these in its name does the work of a layer."""
_NODE_NAME = re.compile(r"node\d+\.\d+\.")
"""What the file's nodes are renamed to. Most fused nodes keep one of those in their own names."""
_TIMED = "_kernel_time"


def open_onnx(job: Job) -> Callable[[Arrays, bool], Recording]:
    def run(feeds: Arrays, _: bool) -> Recording:
        model = SCHEMA.parse("ModelProto", Path(job.path).read_bytes())
        file = _File(model.graph)
        with TemporaryDirectory(dir=Path(job.path).parent) as folder:
            options = _options(job, Path(folder))
            providers = ["CPUExecutionProvider"]
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)

            def timed_run() -> float:
                return seconds_of(lambda: session.run(None, feeds))

            for _run in range(runs := warm_up(timed_run, job.runs)):
                timed_run()
            trace = json.loads(Path(session.end_profiling()).read_text(errors="replace"))
            latency = median(timed_run() for _run in range(runs))
            optimised = SCHEMA.parse("ModelProto", Path(folder, "optimised.onnx").read_bytes())
        times, runs = own_times(_spans(trace), runs)
        file.charge(optimised.graph, times, file.scopes[0])
        return Recording(f"onnxruntime {onnxruntime.__version__}", latency, runs, file.finished())

    return run


def _options(job: Job, folder: Path) -> Any:
    options = onnx_options(job)
    options.intra_op_num_threads = job.threads
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "trace")
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "weights"
    )
    return options


def _spans(trace: list[dict[str, Any]]) -> Iterator[Span]:
    for event in trace:
        if event["name"] == "model_run":
            yield Span(event["ts"], event["dur"], None)
        elif event["name"].endswith(_TIMED):
            yield Span(event["ts"], event["dur"], event["name"].removesuffix(_TIMED))


def _subgraphs(node: Any) -> dict[str, Any]:
    """By the attribute's name, with `then_branch` before `else_branch` as in a graph's regions."""
    attributes = sorted(node.attribute, key=lambda attribute: attribute.name != "then_branch")
    return {attribute.name: attribute.g for attribute in attributes if attribute.HasField("g")}


class _File:
    """The nodes of the file. Each is renamed, since names are optional and may be repeated."""

    def __init__(self, graph: Any) -> None:
        self.operators: dict[int, list[TimedOperator]] = {}
        self.scopes: dict[int, dict[str, _Place]] = {}
        """For each graph, the node that makes each tensor."""
        self._nodes: dict[_Place, Any] = {}
        self._named: dict[str, _Place] = {}
        self._add(graph)

    def _add(self, graph: Any) -> int:
        number = len(self.operators)
        self.operators[number], self.scopes[number] = [], {}
        for position, node in enumerate(graph.node):
            place = number, position
            node.name = f"node{number}.{position}."
            self._nodes[place], self._named[node.name] = node, place
            self.scopes[number] |= dict.fromkeys(filter(None, node.output), place)
            called = tuple(map(self._add, _subgraphs(node).values()))
            name = next(filter(None, node.output), "")
            self.operators[number].append(TimedOperator(node.op_type, name, called))
        return number

    def charge(
        self, graph: Any, times: Mapping[Hashable, KernelTime], scope: Mapping[str, _Place]
    ) -> None:
        """Gives the time of each node of an optimised graph to a node of the file.

        One that onnxruntime has added, such as a change of layout, goes with the first that reads
        it, or else with the one that it reads.
        """
        nodes = list(graph.node)
        places = [self._origin(node, scope) for node in nodes]
        for backwards in (True, False):
            neighbours: dict[str, _Place] = {}
            for i in sorted(range(len(nodes)), reverse=backwards):
                towards, away = (nodes[i].output, nodes[i].input)[:: 1 if backwards else -1]
                if place := places[i] or next(filter(None, map(neighbours.get, towards)), None):
                    places[i] = place
                    neighbours |= dict.fromkeys(filter(None, away), place)
        taken = set(places)
        for node, near in zip(nodes, places):
            if not near:
                continue
            place = self._layer(node, near, taken, scope)
            operator = self.operators[place[0]][place[1]]
            if time := times.get(node.name):
                self.operators[place[0]][place[1]] = operator._replace(
                    seconds=operator.seconds + time.seconds,
                    calls=max(operator.calls, time.calls),
                    kernels=(*operator.kernels, node.op_type),
                )
            numbers = dict(zip(_subgraphs(self._nodes[place]), operator.subgraphs))
            for name, inner in _subgraphs(node).items():
                own = self.scopes[numbers[name]] if name in numbers else {}
                self.charge(inner, times, ChainMap(own, dict(scope)))

    def _origin(self, node: Any, scope: Mapping[str, _Place]) -> _Place | None:
        """A node in the blocked layout is named after the tensor that it made before."""
        if node.op_type.startswith("Reorder"):
            return None
        tensor = node.name.removesuffix("_nchwc").removesuffix("_bn").removesuffix("_mul")
        made = map(scope.get, [tensor, *node.output])
        named = _NODE_NAME.search(node.name)
        return self._named.get(named[0] if named else "") or next(filter(None, made), None)

    def _layer(
        self, kernel: Any, last: _Place, taken: set[_Place | None], scope: Mapping[str, _Place]
    ) -> _Place:
        """A fused layer may go by its last node, such as an activation. This finds the layer."""
        pending = [last] if any(word in kernel.op_type for word in _LAYER_KERNELS) else []
        for place in pending:
            if (node := self._nodes[place]).op_type in _LAYERS:
                taken.add(place)
                return place
            before = filter(None, map(scope.get, node.input))
            pending += [each for each in before if each not in taken and each not in pending]
        return last

    def finished(self) -> dict[int, list[TimedOperator]]:
        """The operators, where each that has no kernel says why."""
        finished = {}
        for number, operators in self.operators.items():
            note = NO_KERNEL if not number or any(each.calls for each in operators) else NEVER_RAN
            finished[number] = [
                each._replace(note="" if each.calls else note) for each in operators
            ]
        return finished
