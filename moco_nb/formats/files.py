"""Takes private copies of source files, and writes results atomically."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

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
"""The bytes of a constant that are put in row-major order at a time."""
_LARGEST_WRITE = 2**18
"""A larger write takes huge pages of Linux's cache, which a virtual machine is slow to supply."""
_TILE = 16


def checked_path(given: Any) -> Path:
    """A path argument with `~` expanded. Raises UsageError if it cannot name a file."""
    try:
        if not (encoded := os.fsencode(given)) or b"\0" in encoded:
            raise ValueError
    except (TypeError, ValueError):
        raise UsageError(f"{given!r} is not a path.") from None
    return Path(os.path.expanduser(os.fsdecode(given)))


def result_name(source: Path, target: str) -> str:
    """The file name that a source's conversion gets when it is saved to a folder."""
    return f"{source.parent.name if source.name == 'saved_model.pb' else source.stem}.{target}"


@contextmanager
def _trying_to(action: str) -> Iterator[None]:
    """Turns an error of the file system into a UsageError that says what could not be done."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot {action}: {error.strerror or error}.") from None


def make_folder(folder: Path) -> None:
    """Makes the folder and its parents, or raises UsageError."""
    with _trying_to(f"make the folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)


def snapshot(path: Path) -> memoryview:
    """A private, read-only copy of a file, for weights to be views of.

    Mapping the file itself would change a result, or kill the process, once it is overwritten.
    A large file is copied on disk, so that the system can page it out.
    """
    with _trying_to(f"read {path}"), path.open("rb") as file:
        if not file.seekable():  # It is a pipe.
            return memoryview(file.read())
        if (size := os.fstat(file.fileno()).st_size) <= _LARGEST_IN_MEMORY:
            return _read_whole(file, size).data.toreadonly()
        import shutil
        import tempfile

        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy, 2**22)
            copy.flush()
            return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))


def _read_whole(file: BinaryIO, size: int) -> Array:
    """Two threads read a large file, as most of the time goes to getting fresh pages of memory."""
    if size < _SMALLEST_THREADED or not hasattr(os, "preadv"):
        return np.fromfile(file, np.uint8)
    # numpy would ask for huge pages, which a virtual machine is slow to supply.
    data = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
    half, counts = size // 2, list[int]()

    def read(start: int, stop: int) -> None:
        with suppress(OSError):
            counts.append(os.preadv(file.fileno(), [data[start:stop].data], start))

    helper = threading.Thread(target=read, args=(half, size))
    helper.start()
    read(0, half)
    helper.join()
    # After a short read, a plain one gets the rest or raises the error.
    return data if sum(counts) == size else np.fromfile(file, np.uint8)


def chunk_size(chunk: Chunk) -> int:
    """The size in bytes, found without evaluating a constant."""
    return chunk.nbytes if isinstance(chunk, Constant | memoryview) else len(chunk)


def _row_major(array: Array) -> Array:
    """A contiguous copy, made in tiles: numpy's misses the cache on a large transposed array."""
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
    """Writes a seekable file. For a large one, two threads overlap computing and writing."""
    offsets = list(accumulate(map(chunk_size, chunks), initial=0))
    if offsets[-1] < _SMALLEST_THREADED:
        write_stream(file, chunks)
        return
    jobs, lock, failures = iter([*zip(chunks, offsets)]), threading.Lock(), list[BaseException]()

    def work() -> None:
        try:
            for chunk, offset in takewhile(lambda _: not failures, jobs):
                for piece in _pieces(chunk):
                    with lock:
                        file.seek(offset)
                        for start in range(0, len(piece), _LARGEST_WRITE):
                            offset += file.write(memoryview(piece)[start:][:_LARGEST_WRITE])
        except BaseException as error:
            failures.append(error)

    helper = threading.Thread(target=work)
    helper.start()
    work()
    helper.join()
    if failures:
        raise failures[0]


def joined(chunks: Sequence[Chunk]) -> bytes:
    """The whole file as bytes."""
    file = io.BytesIO(bytes(sum(map(chunk_size, chunks))))
    write_chunks(file, chunks)
    return file.getvalue()


def write_stream(file: BinaryIO, chunks: Sequence[Chunk]) -> None:
    """Writes from the file's current position and never seeks, as a pipe needs."""
    for piece in (piece for chunk in chunks for piece in _pieces(chunk)):
        rest = memoryview(piece)
        while rest:
            written = file.write(rest)  # An unbuffered file may take only a part.
            if written is None and isinstance(file, io.RawIOBase):
                raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            rest = rest[len(rest) if written is None else written :]


def only_file(files: Files) -> Sequence[Chunk]:
    """The model's contents, for a destination that has no room for a data file beside it."""
    chunks, *beside = files.values()
    if beside:
        raise UsageError("This model is too large for one file. Use save() with a file's path.")
    return chunks


def save_atomically(folder: Path, files: Files) -> None:
    """Replaces regular files only once all are complete. A pipe or a device is streamed to."""
    model = folder / next(iter(files))
    with _trying_to(f"write {model}"):
        if (stream := _stream_at(model)) is None:
            _replace_files(folder, files)
        else:
            chunks = only_file(files)
            with open(stream, "wb", closefd=isinstance(stream, Path)) as file:
                write_stream(file, chunks)


def _stream_at(path: Path) -> Path | int | None:
    """The pipe, device or open descriptor that a path names; None for a regular file or none.

    /dev/stdout may lead to a regular file, which its owner goes on using through the descriptor.
    """
    try:
        is_regular = stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return None
    link = path
    while link.parent.resolve() != Path("/dev/fd").resolve():
        if not link.is_symlink():
            return None if is_regular else path
        link = link.parent / link.readlink()
    return int(link.name)


def _replace_files(folder: Path, files: Files) -> None:
    """Writes every file under a temporary name, then renames them, the model last."""
    staged: dict[Path, Path] = {}
    try:
        for name, chunks in files.items():
            if _stream_at(folder / name) is not None:
                raise UsageError(f"Cannot write {folder / name}: it is not a regular file.")
            path = (folder / name).resolve()
            staged[path] = path.with_name(f".moco-{os.urandom(6).hex()}.tmp")
            with staged[path].open("xb") as file:
                if path.exists():
                    _inherit_access(path, staged[path])
                # With its space reserved, ext4 writes a file and renames it in half the time.
                with suppress(AttributeError, OSError):
                    os.posix_fallocate(file.fileno(), 0, sum(map(chunk_size, chunks)))
                write_chunks(file, chunks)
        for path, temporary in reversed(staged.items()):
            temporary.replace(path)
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _inherit_access(earlier: Path, new: Path) -> None:
    """Renaming ignores the permissions of the file that it replaces, so they are honoured here."""
    if not os.access(earlier, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    before, now = earlier.stat(), new.stat()
    if (before.st_uid, before.st_gid) != (now.st_uid, now.st_gid):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, -1, before.st_gid)
            os.chown(new, before.st_uid, -1)
    new.chmod(before.st_mode)
