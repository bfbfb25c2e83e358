"""Writes a source's files out again as they were when it was loaded, for its runtime to open."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from moco_nb.errors import UsageError
from moco_nb.formats.files import snapshot
from moco_nb.ir.provenance import Provenance, Source

_BINARY_SAVED_MODEL = b"\x08"


def write_model(origin: Provenance, folder: Path) -> Path:
    """Writes the model, and gives the path to open. Its other files go into `folder`."""
    source, format_name = origin.source, origin.format
    assert source
    folder.mkdir(exist_ok=True)
    if prefix := origin.checkpoint:
        shards = prefix.parent.glob(f"{glob.escape(prefix.name)}.*")
        _write_files(source, prefix.parent, folder, shards)
    if format_name == "saved_model":
        if source.data is not None:
            is_binary = source.data[:1] == _BINARY_SAVED_MODEL
            (folder / f"saved_model.{'pb' if is_binary else 'pbtxt'}").write_bytes(source.data)
        if source.path:
            root = source.path if source.data is None else source.path.parent
            _write_files(source, root, folder, [*root.glob("variables/*"), *root.glob("assets/*")])
        return folder
    if format_name == "onnx" and source.path:
        _write_files(source, source.path.parent, folder)
    assert source.data is not None
    path = folder.with_suffix(f".{format_name}")
    if not path.exists():
        path.write_bytes(source.data)
    return path


def _write_files(source: Source, root: Path, folder: Path, others: Iterable[Path] = ()) -> None:
    """Writes the files that were read, and links to the `others`, which a runtime may want."""
    for path in dict.fromkeys([*source.files, *others]):
        copy = Path(os.path.normpath(folder / os.path.relpath(path, root)))
        if not copy.is_relative_to(folder) or copy.is_symlink() or copy.exists():
            continue  # A model names its own files, so it must not choose where we write.
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path in source.files:
            copy.write_bytes(source.files[path])
        else:
            copy.symlink_to(path)


def has_changed(source: Source) -> bool:
    """Whether any of the files beside the model is no longer as it was read."""
    with suppress(UsageError):
        return any(snapshot(path) != content for path, content in source.files.items())
    return True
