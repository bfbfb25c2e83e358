"""Runs a result in its own runtime, from the file that it saves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from moco_nb import ir
from moco_nb.formats.files import save_atomically
from moco_nb.importers import import_graph, open_source
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.provenance import Selection
from moco_nb.result import Result
from moco_nb.targets import exporter
from moco_nb.verify.jobs import CannotRun, Job, RunFailed
from moco_nb.verify.models import INTERPRETER, Feed, Model, Native, Tensors


class Converted(Native):
    """A result, as the file that it saves. A second file has the inner tensors as outputs."""

    def __init__(self, result: Result, timeout: float) -> None:
        super().__init__(result.graph, result.options.to, timeout)
        self._result = result
        if result.graph.calibration.damage is not None:
            self.calibrated_stage = result.stages["quantized"]
        self._files: dict[Graph, tuple[Job, Callable[[], Model]]] = {}
        self._exposed: tuple[Sequence[Value], Graph] | None = None
        self._inner_state: list[Array] = []
        """While the interpreter stands in: the state that the file keeps inside itself."""

    def _exposing(self, values: Sequence[Value]) -> Graph:
        """The graph with these tensors as outputs too. Only the last such file is kept."""
        if self._exposed and self._exposed[0] == values:
            return self._exposed[1]
        if self._exposed:
            self._files.pop(self._exposed[1], None)
        graph = self.graph
        shown = set(graph.outputs)
        extra = [value for value in values if value not in shown]
        unique = UniqueNames(bare(name) for name in (*graph.input_names, *graph.output_names))
        names = [*graph.output_names, *(unique.claim("inner") for _ in extra)]
        self._exposed = values, graph.replace(outputs=[*graph.outputs, *extra], output_names=names)
        return self._exposed[1]

    def _write(self, graph: Graph) -> tuple[Job, Callable[[], Model]]:
        path = Path(
            self._folder.name, f"{'result' if graph is self.graph else 'inner'}.{self.format}"
        )
        if graph is self.graph:
            self._result.save(path)
        else:
            save_atomically(
                path.parent,
                exporter(self.format).export(ir.Model({self._result.signature: graph}), path.name),
            )
        details: dict[str, Any] = {"signature": self._result.signature}
        if self.format == "circle":
            details["ends"] = graph.input_names, graph.output_names
        read_back = cache(lambda: Model(import_graph(open_source(path), Selection())))
        return Job(self.format, str(path), graph.output_names, details), read_back

    def _run(self, graph: Graph, feed: Feed, continues: bool = False) -> list[Array]:
        if graph not in self._files:
            self._files[graph] = self._write(graph)
        job, read_back = self._files[graph]
        if self.runtime == INTERPRETER:
            model, count = read_back(), len(graph.outputs)
            if not continues:
                inside = model.graph.input_names[len(feed) :]
                self._inner_state = [model.graph.first_state[name] for name in inside]
            outputs = model.outputs([*feed, *self._inner_state])
            self._inner_state = outputs[count:]
            return outputs[:count]
        results = self._in_child(job)(dict(zip(graph.input_names, feed)), continues)
        if missing := [name for name in graph.output_names if name not in results]:
            raise CannotRun(f"the file has no output named {missing[0]!r}")
        return [results[name] for name in graph.output_names]

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        return self._run(self.graph, feed, continues)

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        try:
            if self.runtime == "onert" and not all(value.is_static for value in self.graph.inputs):
                raise CannotRun("with open sizes it frees them early")
            graph = self._exposing(values)
            seen = dict(zip(graph.outputs, self._run(graph, feed)))
        except RunFailed as error:
            self.note(f"Inner tensors are from {INTERPRETER}, not {self.runtime}: {error}.")
            return super().inner(feed, values)
        return {value: seen[value] for value in values}
