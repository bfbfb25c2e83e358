"""Loads a .keras or .h5 file, after making sure that doing so runs none of the file's code."""

from __future__ import annotations

import builtins
import io
import json
import re
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from moco_nb.errors import InvalidModel, MocoError, Unsupported, UsageError
from moco_nb.ir.provenance import Source

_LONGEST_CONFIG = 2**27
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


def load_model(source: Source, trusted: bool) -> Any:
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
        raise Unsupported(
            'Reading Keras files needs TensorFlow: pip install "moco_nb[tensorflow]"'
        ) from None


def _describe(source: Source) -> tuple[str, Any, str]:
    """The version of Keras that wrote the file, the model's configuration, and the file's kind."""
    if source.data is None:
        assert source.path
        return "3", json.loads((source.path / "config.json").read_bytes()), ""
    if bytes(source.data[:2]) == b"PK":
        with zipfile.ZipFile(io.BytesIO(source.data)) as archive:
            if not {"config.json", "metadata.json"} <= set(archive.namelist()):
                raise InvalidModel(
                    f"{source.label} is a zip archive but not a Keras model. Unpack it, or, if it "
                    "is from PyTorch, export it to ONNX."
                )
            config, metadata = (
                json.loads(archive.open(name).read(_LONGEST_CONFIG))
                for name in ("config.json", "metadata.json")
            )
        return metadata["keras_version"], config, ".keras"
    with _imported("h5py").File(io.BytesIO(source.data)) as file:
        if "model_config" not in file.attrs:
            raise InvalidModel(
                f"{source.label} holds weights but no model. Build the model, call load_weights, "
                "and pass the model."
            )
        version = str(file.attrs.get("keras_version", "2"))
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
