"""Reading a source so that later changes to it do no harm, and writing a result all or nothing."""

from __future__ import annotations

import io
import mmap
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from moco_nb.errors import UsageError
from moco_nb.ir import Array, Constant

Chunk: TypeAlias = bytes | bytearray | memoryview | Constant
"""A piece of an output file. A constant is evaluated when it is written, in row-major order."""
Files: TypeAlias = Mapping[str, Sequence[Chunk]]
"""File names with their contents: the model first, then any data files beside it."""

_LARGEST_IN_MEMORY = 2**29
_SMALLEST_THREADED = 2**23
_LARGEST_PIECE = 2**22
_TILE = 16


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


def _row_major(array: Array) -> Array:
    """numpy's own copy of a large transposed array misses the cache at every element."""
    array = array.squeeze()
    if array.ndim < 2 or array.size < 2**15 or abs(array.strides[-1]) <= array.itemsize:
        return np.ascontiguousarray(array)
    copy, axis = np.empty(array.shape, array.dtype), 1 + int(np.argmax(array.shape[1:]))
    for start in range(0, array.shape[axis], _TILE):
        tile = (*[slice(None)] * axis, slice(start, start + _TILE))
        copy[tile] = array[tile]
    return copy


def _pieces(chunk: Chunk) -> Iterator[bytes | bytearray | memoryview]:
    if not isinstance(chunk, Constant):
        yield chunk
    elif chunk.size:
        array = np.atleast_1d(chunk.numpy())
        rows = max(_LARGEST_PIECE * len(array) // array.nbytes, 1)
        for start in range(0, len(array), rows):
            yield _row_major(array[start : start + rows]).reshape(-1).view(np.uint8).data


def write_chunks(file: BinaryIO, chunks: Sequence[Chunk]) -> None:
    """A large file is written by two threads: one computes weights while the other writes."""
    offsets = list(accumulate(map(chunk_size, chunks), initial=0))
    if offsets[-1] < _SMALLEST_THREADED:
        file.writelines(piece for chunk in chunks for piece in _pieces(chunk))
        return
    jobs, lock, failures = list(zip(chunks, offsets))[::-1], threading.Lock(), list[BaseException]()

    def work() -> None:
        try:
            while True:
                with lock:
                    if failures or not jobs:
                        return
                    chunk, offset = jobs.pop()
                for piece in _pieces(chunk):
                    with lock:
                        file.seek(offset)
                        offset += file.write(piece)
        except BaseException as error:
            failures.append(error)

    helper = threading.Thread(target=work)
    helper.start()
    work()
    helper.join()
    if failures:
        raise failures[0]


def joined(chunks: Sequence[Chunk]) -> bytes:
    file = io.BytesIO(bytes(sum(map(chunk_size, chunks))))
    write_chunks(file, chunks)
    return file.getvalue()


def save_atomically(folder: Path, files: Files) -> None:
    """Writes every file under a temporary name, then renames them, the model last."""
    staged: dict[Path, Path] = {}
    try:
        for name, chunks in files.items():
            path = (folder / name).resolve()
            staged[path] = path.with_name(f".moco-{os.urandom(6).hex()}.tmp")
            with staged[path].open("xb") as file:
                write_chunks(file, chunks)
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
