"""Keras 3 and Keras 2 models and files, traced by the Keras that wrote them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from moco_nb.errors import Unsupported, UsageError
from moco_nb.importers.keras_files import load_model
from moco_nb.importers.tensorflow.program import to_graph
from moco_nb.ir import Graph
from moco_nb.ir.provenance import Selection, Source

if TYPE_CHECKING:
    from moco_nb.importers.tensorflow.live import Traced


def read(source: Source, selection: Selection) -> Graph:
    traced = trace(source, selection)
    if source.data is None:  # A single file is kept as it is, and can be traced again.
        source.traces[None] = traced
    return to_graph(traced.program("keras"), selection)


def trace(source: Source, selection: Selection) -> Traced:
    """The model as it runs for inference, with its own names and open sizes."""
    model = load_model(source, selection.trusted) if source.live is None else source.live
    if type(model).__module__.startswith("keras.") and _keras_3_backend() != "tensorflow":
        raise Unsupported("Keras must use its TensorFlow backend: set KERAS_BACKEND=tensorflow.")
    if not callable(model) or not hasattr(model, "weights"):
        raise UsageError(f"Cannot load a {type(model).__name__}; give a Keras model or layer.")
    import tensorflow as tf

    from moco_nb.importers.tensorflow import live

    structure, names = _inputs(model, selection)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(structure)]

    def call(*flat: Any) -> Any:
        tf.autograph.experimental.do_not_convert(_scope_by_layer)(
            tf.compat.v1.get_default_graph(), model.name
        )
        return model(tf.nest.pack_sequence_as(structure, flat), training=False)

    function = live.concrete_function(tf.function(call), *specs)
    outputs = live.named_positions(function.structured_outputs, _layer_names(model, "outputs"))
    return live.Traced(function, live.named_positions(structure, names), outputs, model.name)


def _keras_3_backend() -> str:
    import keras

    return str(keras.backend.backend())


def _layer_names(model: Any, end: str) -> list[str]:
    """The layers that give the model's "inputs" or "outputs"."""
    return [tensor._keras_history[0].name for tensor in getattr(model, end, None) or ()]


def _inputs(model: Any, selection: Selection) -> tuple[Any, list[str]]:
    """The model's argument, as a structure of things with a shape and dtype, and their names."""
    from moco_nb.importers.tensorflow.live import specs_of

    if flat := getattr(model, "inputs", None):
        structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", flat))
        is_single = isinstance(structure, list | tuple) and len(flat) == 1
        return flat[0] if is_single else structure, _layer_names(model, "inputs")
    specs = specs_of(selection)
    if not specs or any(spec.shape.rank is None for spec in specs.values()):
        raise UsageError(
            f"The model {model.name!r} does not declare its inputs. Give them in order, as in "
            "inputs={'x': [None, 224, 224, 3]}."
        )
    listed = list(specs.values())
    return listed[0] if len(listed) == 1 else listed, list(specs)


def _scope_by_layer(graph: Any, model_name: str) -> None:
    """Makes the nodes of the layer "dense" be "dense/...".

    Keras 3 opens each layer's scope once before it is used, so that TensorFlow would number it.
    """
    open_scope, unused = graph.name_scope, {("", model_name): ""}

    @contextmanager
    def name_scope(name: str) -> Iterator[str]:
        key, ops_before = (graph.get_name_scope(), name and name.rstrip("/")), graph.version
        with open_scope(unused.pop(key, name)) as scope:
            yield scope
        if graph.version == ops_before:
            unused[key] = scope

    graph.name_scope = name_scope
