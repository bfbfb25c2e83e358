"""Reading a source so that later changes to it do no harm, and writing a result all or nothing."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from moco_nb.errors import UsageError
from moco_nb.ir import Constant

Chunk: TypeAlias = bytes | bytearray | memoryview | Constant
"""A piece of an output file. A constant is evaluated when it is written, in row-major order."""
Files: TypeAlias = Mapping[str, Sequence[Chunk]]
"""File names with their contents: the model first, then any data files beside it."""

_LARGEST_IN_MEMORY = 2**29


def snapshot(path: Path) -> memoryview:
    """A private, read-only copy of a file, for weights to be views of.

    Mapping the file itself would change a result, or kill the process, once it is overwritten.
    A large file is copied on disk, so that the system can page it out.
    """
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size <= _LARGEST_IN_MEMORY:
                return np.fromfile(file, np.uint8).data.toreadonly()
            return _map_copy(file)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _map_copy(file: BinaryIO) -> memoryview:
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy, 2**22)
        copy.flush()
        return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))


def chunk_size(chunk: Chunk) -> int:
    return chunk.nbytes if isinstance(chunk, Constant | memoryview) else len(chunk)


def pieces(chunks: Sequence[Chunk]) -> Iterator[bytes | bytearray | memoryview]:
    for chunk in chunks:
        if isinstance(chunk, Constant):
            yield np.ascontiguousarray(chunk.numpy()).reshape(-1).view(np.uint8).data
        else:
            yield chunk


def save_atomically(folder: Path, files: Files) -> None:
    """Writes every file under a temporary name, then renames them, the model last."""
    staged: dict[Path, Path] = {}
    try:
        for name, chunks in files.items():
            path = (folder / name).resolve()
            staged[path] = path.with_name(f".moco-{os.urandom(6).hex()}.tmp")
            with staged[path].open("xb") as file:
                file.writelines(pieces(chunks))
            if path.is_file():
                staged[path].chmod(path.stat().st_mode)
        for path, temporary in reversed(staged.items()):
            temporary.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {folder / next(iter(files))}: {error.strerror}.") from None
    finally:
        for temporary in staged.values():
            if temporary.exists():
                temporary.unlink()
