"""Rewrites an old Keras file, so that tf_keras reads it as the Keras that wrote it would."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from moco_nb.errors import Unsupported

_FORMER_DEFAULTS = {"GRU": {"reset_after": False}, "GRUCell": {"reset_after": False}}
"""Arguments that were added later, with another default than what the layer did before."""
_CONVOLUTIONS = "Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "Conv3DTranspose", "ConvLSTM2D"
_RENAMED_SINCE_1 = {
    "output_dim": "units", "bias": "use_bias", "nb_filter": "filters", "border_mode": "padding",
    "filter_length": "kernel_size", "subsample": "strides", "subsample_length": "strides",
    "stride": "strides", "pool_length": "pool_size", "inner_activation": "recurrent_activation",
    "p": "rate", "length": "size", "sigma": "stddev", "atrous_rate": "dilation_rate",
    "input_dtype": "dtype", "dim_ordering": "data_format",
}  # fmt: skip
_KERNEL_SIZES_IN_1 = ("nb_row", "nb_col"), ("kernel_dim1", "kernel_dim2", "kernel_dim3")
_FOR_TRAINING_IN_1 = (
    "init",
    "_regularizer",
    "_constraint",
    "dropout",
    "dropout_W",
    "dropout_U",
    "consume_less",
)
_DATA_FORMATS = {"tf": "channels_last", "th": "channels_first"}
_MERGES = {
    "sum": "Add",
    "mul": "Multiply",
    "ave": "Average",
    "max": "Maximum",
    "concat": "Concatenate",
}


def bring_up_to_date(path: Path, version: str) -> None:
    """Edits a private copy of an HDF5 file."""
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for layer in _layers(config):
            if version.startswith(("0", "1")):
                _from_keras_1(layer)
            layer["config"] = _FORMER_DEFAULTS.get(layer["class_name"], {}) | layer["config"]
        if file.attrs.get("backend") in ("theano", b"theano"):
            _from_theano(list(_layers(config)), file["model_weights"])
        file.attrs["model_config"] = json.dumps(config)


def _layers(config: Any) -> Iterator[dict[str, Any]]:
    """Every layer and cell, those in wrappers and in inner models too."""
    if isinstance(config, dict) and "class_name" in config and isinstance(config["config"], dict):
        yield config
    for part in config.values() if isinstance(config, dict) else config:
        if isinstance(part, dict | list):
            yield from _layers(part)


def _from_keras_1(layer: dict[str, Any]) -> None:
    kind, old = layer["class_name"], layer["config"]
    if kind in ("Model", "Sequential"):
        return
    if kind == "Merge" and old["mode"] in _MERGES and "layers" not in old:
        axis = {"axis": old["concat_axis"]} if old["mode"] == "concat" else {}
        layer |= {"class_name": _MERGES[old["mode"]], "config": {"name": old["name"], **axis}}
        return
    if kind == "Merge" or old.get("mode"):
        raise Unsupported(f"Keras 2 has nothing like the {kind} layer {old['name']!r} of Keras 1.")
    if "Convolution" in kind and old.get("dim_ordering") == "th":
        raise Unsupported(
            f"A Keras 1 file does not say whether {old['name']!r} is from Theano, which flips "
            "kernels. Load it in Keras 2.0 with the backend that trained it, and save it again."
        )
    kept = ("output_dim", "input_dim", "input_length") if kind == "Embedding" else ()
    idle = {"mode", "input_dim", "input_length"}.difference(kept)
    new = {
        key if key in kept else _RENAMED_SINCE_1.get(key, key): value
        for key, value in old.items()
        if key not in idle and not key.endswith(_FOR_TRAINING_IN_1)
    }
    for keys in (keys for keys in _KERNEL_SIZES_IN_1 if keys[0] in new):
        new["kernel_size"] = [new.pop(key) for key in keys]
    if kind == "Embedding":  # Here `dtype` has become that of the weights.
        new.pop("dtype", None)
    if "data_format" in new:
        new["data_format"] = _DATA_FORMATS[new["data_format"]]
    layer |= {
        "class_name": kind.removeprefix("Atrous").replace("Convolution", "Conv"),
        "config": new,
    }


def _from_theano(layers: list[dict[str, Any]], weights: Any) -> None:
    """Theano's convolutions flip their kernels. It pads as TensorFlow does only if that is even."""
    flipped = set()
    for layer in layers:
        settings = layer["config"]
        sizes = settings.get("kernel_size") or settings.get("pool_size") or 1
        is_uneven = np.max(settings.get("strides") or 1) > 1 or not np.all(np.mod(sizes, 2))
        if settings.get("padding") == "same" and is_uneven:
            raise Unsupported(
                f"The model was trained with Theano, whose padding in {settings['name']!r} is not "
                "TensorFlow's. Give that layer padding='valid' and a ZeroPadding layer before it."
            )
        inner = settings.get("layer", layer)  # A wrapper holds its layer's weights.
        if inner["class_name"] in _CONVOLUTIONS:
            flipped.add(settings["name"])

    def flip(path: str, entry: Any) -> None:
        if isinstance(entry, h5py.Dataset) and entry.ndim > 2 and flipped & {*path.split("/")}:
            entry[...] = np.flip(entry[...], tuple(range(entry.ndim - 2)))

    weights.visititems(flip)
