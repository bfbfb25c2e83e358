"""Runs a float graph for calibration: a large one in onnxruntime, and any other in numpy.

onnxruntime is 3 to 5 times as fast, but takes up to a second to load a model, and holds all the
tensors of a sample at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import cached_property
from itertools import count
from typing import Any

from moco_nb.canonical import Builder, draws, interpreter
from moco_nb.formats.files import joined, only_file
from moco_nb.ir import Array, Graph, Model, Value
from moco_nb.options import Options
from moco_nb.passes import optimise
from moco_nb.rewrite import History
from moco_nb.targets import final_passes, profile_for

_FEWEST_ELEMENTS, _MOST_ELEMENTS = 2**22, 2**28
"""What one run computes."""
_MOST_WEIGHT_BYTES = 2**29
_PLAIN_DTYPES = {"float32", "int32", "int64", "bool"}


class FloatRuns:
    """Runs one graph on one sample after another. The first shows how large the graph is."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._turns = count()
        self.elements = 0
        """How many the latest run computed."""

    def __call__(
        self,
        feed: Sequence[Array],
        observe: Callable[[Value, Array], None],
        in_loops: interpreter.Observer | None = None,
    ) -> list[Array]:
        """As `interpreter.run`."""
        sizes: list[int] = []

        def counting(value: Value, array: Array) -> None:
            sizes.append(array.size)
            observe(value, array)

        is_large = _FEWEST_ELEMENTS <= self.elements <= _MOST_ELEMENTS
        if is_large and (arrays := self._in_onnxruntime(feed)):
            for value, array in arrays.items():
                counting(value, array)
            outputs = [y.array if y.const else arrays[y] for y in self._graph.outputs]
        else:
            (context := copy_context()).run(draws.turn.set, next(self._turns))
            outputs = context.run(interpreter.run, self._graph, feed, counting, in_loops)
        self.elements = sum(sizes)
        return outputs

    def _in_onnxruntime(self, feed: Sequence[Array]) -> dict[Value, Array] | None:
        """Every tensor. Where a sample does not run, numpy is left to say why."""
        if not (session := self._session):
            return None
        from onnxruntime.capi import onnxruntime_pybind11_state as errors

        try:
            results = session.run(None, {f"in{i}": array for i, array in enumerate(feed)})
        except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
            return None
        return dict(zip((*self._graph.inputs, *self._computed), (*feed, *results)))

    @cached_property
    def _computed(self) -> list[Value]:
        return [value for value in self._graph.producers if not value.const]

    @cached_property
    def _session(self) -> Any:
        """None for a graph with regions, whose insides a runtime does not show, or rare dtypes.

        So too for random draws, which would make each conversion different.
        """
        graph = self._graph
        dtypes = {value.type.dtype for value in (*graph.inputs, *self._computed)}
        nbytes = sum(value.type.nbytes or 0 for value in graph.constants)
        has_regions = any(node.regions for node in graph.nodes)
        if has_regions or not dtypes <= _PLAIN_DTYPES or nbytes > _MOST_WEIGHT_BYTES:
            return None
        if draws.live_draws(graph) or (model := _as_onnx(graph, self._computed)) is None:
            return None
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.log_severity_level = 4
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


def _as_onnx(graph: Graph, outputs: Sequence[Value]) -> bytes | None:
    """The graph with all these outputs, if ONNX can hold it. It shares no value with `graph`."""
    names = [f"out{i}" for i in range(len(outputs))]
    inputs = [Value(value.type, f"in{i}") for i, value in enumerate(graph.inputs)]
    history = History(Builder().replay(Graph(graph.inputs, graph.nodes, outputs, names), inputs))
    profile = profile_for(options := Options("onnx"))
    optimise([history], options, profile.channels_last, tuning=())
    history.run("onnx", final_passes(profile, options, has_state=False))
    if any(node.blocker for node in history.graph.nodes):
        return None
    return joined(only_file(profile.format.write(Model.of(history.graph), "model.onnx")))
