"""What was given to load, and which importer reads it. The content decides, never the name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from moco_nb.errors import InvalidModel, UsageError
from moco_nb.formats.files import snapshot
from moco_nb.formats.wire import delimited_fields

_ONNX_GRAPH_FIELD = 7
_NOT_MODELS = {
    b"version https://git-lfs": "is a Git LFS pointer; fetch the model with `git lfs pull`",
    b"<!doctype html": "is a web page, not a model; download the raw file",
    b"<html": "is a web page, not a model; download the raw file",
    b"\x1f\x8b": "is a gzip archive; unpack it first",
    b"\x80\x02": "is a Python pickle; export the model to ONNX first",
    b"\x80\x04": "is a Python pickle; export the model to ONNX first",
}
_LIVE_IMPORTERS = {
    "onnx": "onnx",
    "keras": "keras",
    "tf_keras": "keras",
    "tensorflow": "tensorflow",
}


class Source(NamedTuple):
    importer: str
    """The module under `moco_nb.importers` that reads it."""
    data: memoryview | None = None
    """A private copy of the file's content; None for a folder or a live object."""
    path: Path | None = None
    live: Any = None

    @property
    def label(self) -> str:
        return str(self.path) if self.path else "The data"


def open_source(given: Any) -> Source:
    if isinstance(given, bytes | bytearray | memoryview):
        return _recognise(Source("", memoryview(bytes(given))))
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.expanduser(given)).absolute()
        if os.path.isdir(path):
            is_keras = (path / "config.json").is_file() and (path / "model.weights.h5").is_file()
            return Source("keras" if is_keras else "tensorflow", path=path)
        return _recognise(Source("", snapshot(path), path))
    packages = {kind.__module__.partition(".")[0] for kind in type(given).__mro__}
    for package, importer in _LIVE_IMPORTERS.items():
        if package in packages:
            return Source(importer, live=given)
    raise UsageError(
        f"Cannot load a {type(given).__name__}. Give a path, bytes, a GraphDef, an ONNX "
        "ModelProto, a Keras model, a tf.function or a tf.Module."
    )


def _recognise(source: Source) -> Source:
    assert source.data is not None
    head = bytes(source.data[:1024])
    if head[4:8] in (b"TFL3", b"CIR0"):
        return source._replace(importer="tflite")
    if head.startswith((b"\x89HDF", b"PK\x03\x04")):
        return source._replace(importer="keras")
    text = head.removeprefix(b"\xef\xbb\xbf").strip().lower()
    if not text and len(source.data) <= len(head):
        raise InvalidModel(f"{source.label} is empty.")
    for start, complaint in _NOT_MODELS.items():
        if text.startswith(start):
            raise InvalidModel(f"{source.label} {complaint}.")
    return source._replace(importer="onnx" if _is_onnx(source.data) else "tensorflow")


def _is_onnx(data: memoryview) -> bool:
    """A ModelProto has a number in field 1, as a SavedModel does, but its graph is in field 7."""
    try:
        for number, *_ in delimited_fields(data):
            if number in (1, _ONNX_GRAPH_FIELD):
                return number == _ONNX_GRAPH_FIELD
    except InvalidModel:
        # Cut short. A SavedModel's version is always 1.
        return data[0] == 0x08 and bytes(data[1:2]) > b"\x01"
    return False
