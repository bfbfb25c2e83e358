"""The things that are compared: each a graph that describes it, and a way to run it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.util import find_spec

from moco_nb import extensions
from moco_nb.canonical import infer, interpreter
from moco_nb.errors import MocoError
from moco_nb.ir import Array, Graph, Value
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.emitter import MALFORMED, flattened
from moco_nb.verify.child import child_for
from moco_nb.verify.jobs import CannotRun, Job, Run, RunFailed, complaint

Feed = list[Array]
"""An array for each input of a graph."""
Tensors = dict[Value, Array]

INTERPRETER = "moco_nb's interpreter"
_RUNTIMES = {"tflite": "LiteRT", "onnx": "onnxruntime", "circle": "onert", "keras": "Keras"}
_PACKAGES = {"tflite": "ai_edge_litert", "onnx": "onnxruntime", "circle": "onert"}


def _live_part(graph: Graph) -> Graph:
    """Lowered as far as is known, without such things as a batch norm's unused statistics."""
    nodes = [node for node in flattened(graph.nodes) if not all(v.const for v in node.outputs)]
    return graph.replace(nodes=nodes).pruned()


def inner_values(graph: Graph) -> list[Value]:
    """The named tensors of numbers on the way from the graph's inputs to its outputs, in order."""
    part, reached = _live_part(graph), set(graph.inputs)
    for node in part.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    live = reached & part.use_counts.keys()
    return [
        value
        for node in graph.nodes
        for value in node.outputs
        if value in live and value.name and not value.const and value.type.nbytes != 0
        if value.type.dtype not in (None, "string", "resource", "variant")
    ]


class Model:
    """A graph of any dialect, run by the interpreter."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.runtime = graph, INTERPRETER
        self.notes: list[str] = []
        self.calibrated_stage: Graph | None = None
        """For a result that we calibrated, its quantised graph in Canonical."""
        self.has_stand_in = False
        """Whether the interpreter gave an output, other than state, that the runtime hides."""

    @cached_property
    def _lowered(self) -> tuple[Graph, dict[Value, Value]]:
        """The graph in Canonical, and for each of its values the one that it stands for."""
        graph = self.graph
        pending = {n.op.dialect for n in graph.walk() if n.lowered is None and not n.blocker}
        if dialects := pending & set(extensions.DIALECTS):
            for name in dialects:
                extensions.dialect(name)
            graph = infer(graph)
        return _live_part(graph), dict(zip(graph.producers, self.graph.producers))

    @property
    def canonical(self) -> Graph:
        """The part of the graph that its outputs need, in Canonical."""
        return self._lowered[0]

    def interpret(self, feed: Feed, observe: interpreter.Observer | None = None) -> list[Array]:
        """`observe` is given the values of `self.graph`, among others."""
        try:
            graph, own = self._lowered
            return interpreter.run(
                graph, feed, observe and (lambda v, x: observe(own.get(v, v), x))
            )
        except MocoError as error:
            raise CannotRun(complaint(error)) from None
        except (*MALFORMED, MemoryError) as error:
            raise RunFailed(complaint(error)) from None

    def outputs(self, feed: Feed, continues: bool = False) -> list[Array]:
        """If the call `continues` the last one, state that lives inside the runtime is kept."""
        return self.interpret(feed)

    def inner(self, feed: Feed, values: Sequence[Value]) -> Tensors:
        """As many of these inner tensors as can be seen."""
        wanted, seen = set(values), {}

        def keep(value: Value, array: Array) -> None:
            if value in wanted:
                seen[value] = array

        self.interpret(feed, keep)
        return seen

    def fall_back(self, reason: str) -> bool:
        """Changes to the interpreter, and says whether that is a change."""
        return False

    def close(self) -> None:
        """Deletes any files made for the runtime."""


class Native(Model):
    """A model in its format's own runtime."""

    def __init__(self, graph: Graph, format_name: str, timeout: float) -> None:
        super().__init__(graph)
        self.format, self._timeout = format_name, timeout
        self.runtime = _RUNTIMES.get(format_name, "TensorFlow")
        self._folder = tempfile.TemporaryDirectory(prefix="moco_nb-")
        self._package = _PACKAGES.get(format_name, "tensorflow")
        if not find_spec(self._package):
            self.notes.append(f"{self._package} is not installed, so {INTERPRETER} ran instead.")
            self.runtime = INTERPRETER
        for value in (*graph.inputs, *graph.outputs) if self._package != "tensorflow" else ():
            if numpy_dtype(value.type.dtype or "bool").isbuiltin != 1:
                self.fall_back(f"it takes no {value.dtype} arrays")

    def close(self) -> None:
        self._folder.cleanup()

    def fall_back(self, reason: str) -> bool:
        if self.runtime == INTERPRETER:
            return False
        self.notes.append(f"{self.runtime} cannot run the model ({reason}), so {INTERPRETER} did.")
        self.runtime = INTERPRETER
        return True

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _in_child(self, job: Job) -> Run:
        return partial(child_for(self._package).run, job, timeout=self._timeout)
