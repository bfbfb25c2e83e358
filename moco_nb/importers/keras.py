"""Keras 3 and Keras 2 models and files, traced by the Keras that wrote them.

A file is loaded only after making sure that doing so runs none of its code.
"""

from __future__ import annotations

import builtins
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moco_nb.errors import InvalidModel, MocoError, Unsupported, UsageError
from moco_nb.importers.tensorflow import to_graph
from moco_nb.ir import Graph
from moco_nb.ir.provenance import Selection, Source

if TYPE_CHECKING:
    from moco_nb.importers.tensorflow.live import Traced
_PARTS, _LONGEST_CONFIG = ("config.json", "metadata.json"), 2**27
_CODE_CLASSES = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper")
_OP_CLASSES = ("TFOpLambda", "SlicingOpLambda")
_KERAS_MODULES = re.compile(
    r"(tf_|tensorflow\.)?keras(\.src|\.legacy)*(\.(layers|models|engine|activations|initializers"
    r"|regularizers|constraints|ops|backend|mixed_precision|dtype_policies|quantizers|applications"
    r"|optimizers|losses|metrics)(\.\w+)*)?|builtins"
)
_PURE_OP_MODULES = re.compile(
    r"tensorflow\.python\.(framework\.(ops|tensor_conversion)|ops\.(gen_)?(array|math|nn|image"
    r"|linalg|signal|clip|sort|bitwise|manip|special_math|tensor_math|tensor_getitem|embedding)"
    r"[\w.]*)"
)


def read(source: Source, selection: Selection) -> Graph:
    traced = trace(source, selection)
    if source.data is None:  # A single file is kept as it is, and can be traced again.
        source.traces[None] = traced
    return to_graph(traced.program("keras"), selection)


def trace(source: Source, selection: Selection) -> Traced:
    """The model as it runs for inference, with its own names and open sizes."""
    model = _load_model(source, selection.trusted) if source.live is None else source.live
    is_keras_3 = type(model).__module__.startswith("keras.")
    if is_keras_3 and _imported("keras").backend.backend() != "tensorflow":
        raise Unsupported("Keras must use its TensorFlow backend: set KERAS_BACKEND=tensorflow.")
    if not callable(model) or not hasattr(model, "weights"):
        raise UsageError(f"Cannot load a {type(model).__name__}; give a Keras model or layer.")
    import tensorflow as tf

    from moco_nb.importers.tensorflow import live

    structure, names = _inputs(model, selection)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in tf.nest.flatten(structure)]

    scope_by_layer = tf.autograph.experimental.do_not_convert(_scope_by_layer)

    def call(*flat: Any) -> Any:
        scope_by_layer(tf.compat.v1.get_default_graph(), model.name)
        return model(tf.nest.pack_sequence_as(structure, flat), training=False)

    function = live.concrete_function(tf.function(call), *specs)
    outputs = live.named_positions(function.structured_outputs, _layer_names(model, "outputs"))
    return live.Traced(function, live.named_positions(structure, names), outputs, model.name)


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
            "inputs={'x': SIZES}, with None for an open size."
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


def _load_model(source: Source, trusted: bool) -> Any:
    """The live model, loaded by Keras 3 or by tf_keras, whichever wrote the file."""
    try:
        version, config, suffix = _describe(source)
        keras = _imported("keras" if version.startswith("3") else "tf_keras")
        if not trusted and (carrier := next(_code_in(config), None)):
            raise UsageError(
                f"{source.label} carries code, in {carrier}, which loading would run. If you "
                "trust its author, pass trusted=True (--trusted)."
            )
        with tempfile.TemporaryDirectory() as folder:
            path = source.path
            if source.data is not None:  # Keras tells the format from the name.
                path = Path(folder, f"model{suffix}")
                path.write_bytes(source.data)
                if suffix == ".h5" and not version.startswith("3"):
                    from moco_nb.importers.old_keras import bring_up_to_date  # It needs h5py.

                    bring_up_to_date(path, version)
            return keras.models.load_model(str(path), compile=False, safe_mode=not trusted)
    except MocoError:
        raise
    except Exception as error:  # Keras and h5py raise all kinds for a bad file.
        reason = " ".join(str(error).split())[:300]
        raise InvalidModel(
            f"Keras cannot load {source.label} ({reason}). If it has custom layers, load it "
            "yourself and pass the model."
        ) from error


def _imported(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        command = 'pip install "moco_nb[tensorflow]"'
        raise Unsupported(f"Reading Keras files needs TensorFlow: {command}") from None


def _describe(source: Source) -> tuple[str, Any, str]:
    """The version of Keras that wrote the file, the model's configuration, and the file's kind."""
    if source.data is None:
        assert source.path
        return "3", json.loads((source.path / "config.json").read_bytes()), ""
    if bytes(source.data[:2]) == b"PK":
        with zipfile.ZipFile(io.BytesIO(source.data)) as archive:
            if not set(archive.namelist()).issuperset(_PARTS):
                raise InvalidModel(
                    f"{source.label} is a zip archive but not a Keras model. Unpack it, or, if it "
                    "is from PyTorch, export it to ONNX."
                )
            config, metadata = (json.loads(archive.open(n).read(_LONGEST_CONFIG)) for n in _PARTS)
        return metadata["keras_version"], config, ".keras"
    with _imported("h5py").File(io.BytesIO(source.data)) as file:
        if "model_config" not in file.attrs:
            raise InvalidModel(
                f"{source.label} holds weights but no model. Build the model, call load_weights, "
                "and pass the model."
            )
        version = file.attrs.get("keras_version", "2")
        version = version.decode() if isinstance(version, bytes) else str(version)
        return version, json.loads(file.attrs["model_config"]), ".h5"


def _code_in(config: Any) -> Iterator[str]:
    """Describes each part that holds code, or names a function that is not Keras's or an op."""
    pending = [config]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            pending += [value for key, value in part.items() if key != "compile_config"]
            kind, settings, module = map(part.get, ("class_name", "config", "module"))
            settings = settings if isinstance(settings, dict) else {}
            if kind in _CODE_CLASSES or (kind in _OP_CLASSES and not _is_op(settings)):
                yield f"the {kind} layer {settings.get('name')!r}"
            elif isinstance(module, str) and not _KERAS_MODULES.fullmatch(module):
                yield f"the module {module!r}"
            elif module == "builtins" and hasattr(builtins, str(part.get("config"))):
                yield f"the function {part['config']!r}"


def _is_op(settings: dict[str, Any]) -> bool:
    """Whether a TFOpLambda names a function of TensorFlow's that only computes on tensors."""
    symbol = _imported("tensorflow")
    for name in str(settings.get("function")).split("."):
        symbol = getattr(symbol, name, None)
    return bool(_PURE_OP_MODULES.fullmatch(getattr(symbol, "__module__", "")))
