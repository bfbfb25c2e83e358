"""A checkpoint: an index in LevelDB's table format, and data files. Every checksum is checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.formats.files import snapshot
from moco_nb.formats.packing import check_implied_size
from moco_nb.formats.tensorflow import SCHEMA, TABLE_MAGIC
from moco_nb.formats.tensorflow.tensors import layout_of, read_varints, view
from moco_nb.formats.wire import read_varint
from moco_nb.ir import Array
from moco_nb.ir.dtypes import OPAQUE, numpy_dtype

_FOOTER_SIZE = 48
_BEST_SNAPPY_RATIO = 32
_TRAILER_SIZE = 5
"""The bytes after each block, which hold its kind of compression and then its checksum."""


def _checksum(data: memoryview) -> int:
    """CRC-32C, masked as LevelDB stores it."""
    crc = google_crc32c.value(np.frombuffer(data, np.uint8))
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _decompressed(block: memoryview) -> memoryview:
    import cramjam

    if read_varint(block, 0)[0] > _BEST_SNAPPY_RATIO * len(block):
        raise InvalidModel("a block is too long")
    try:
        return memoryview(bytes(cramjam.snappy.decompress_raw(block)))
    except cramjam.DecompressionError:
        raise InvalidModel("a block does not decompress") from None


def _block_entries(table: memoryview, offset: int, size: int) -> Iterator[tuple[bytes, memoryview]]:
    block = table[offset : offset + size + _TRAILER_SIZE]
    stored = int.from_bytes(block[size + 1 :], "little")
    if len(block) != size + _TRAILER_SIZE or _checksum(block[: size + 1]) != stored:
        raise InvalidModel("a checksum is wrong")
    block = _decompressed(block[:size]) if block[size] else block[:size]
    restarts = int.from_bytes(block[-4:], "little")
    at, key, end = 0, b"", len(block) - 4 * (restarts + 1)
    while at < end:
        (shared, unshared, length), at = read_varints(block, at, 3)
        key = key[:shared] + block[at : at + unshared]
        at += unshared + length
        if at > end or len(key) > 2**12:
            raise InvalidModel("an entry is too long")
        yield key, block[at - length : at]


def _table_entries(table: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    if len(table) < _FOOTER_SIZE or bytes(table[-8:]) != TABLE_MAGIC:
        raise InvalidModel("it is cut short")
    (*_, offset, size), _ = read_varints(table, len(table) - _FOOTER_SIZE, 4)
    read_up_to = 0
    for _, handle in _block_entries(table, offset, size):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < read_up_to:
            raise InvalidModel("its blocks overlap")
        read_up_to = offset + size
        yield from _block_entries(table, offset, size)


def _signed_code(number: int) -> bytes:
    """A number in OrderedCode: its length in unary, then its value."""
    length = max(number, ~number).bit_length() // 7 + 1
    header = ((1 << length) - 1) << (7 * length)
    return ((number % (1 << 8 * length)) ^ header).to_bytes(length, "big")


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """The key in the index of one slice of a partitioned variable."""
    rank = b"\x01" + bytes([len(extents)]) if extents else b"\x00"
    numbers = b"".join(_signed_code(number) for extent in extents for number in extent)
    return b"\x00" + name + b"\x00\x01" + rank + numbers


def _check(content: memoryview, checksum: int) -> None:
    if _checksum(content) != checksum:
        raise InvalidModel("its checksum is wrong, so the data file is damaged")


def _strings(content: memoryview, count: int, checksum: int) -> Array:
    """The lengths come first, then their own checksum, then the bytes.

    The checksum of the whole is taken with each length in 32 bits, and not as it is stored.
    """
    lengths, end = read_varints(content, 0, count)
    _check(memoryview(np.array(lengths, "<u4").tobytes() + content[end:]), checksum)
    bounds = pairwise(accumulate(lengths, initial=end + 4))
    return np.array([bytes(content[start:stop]) for start, stop in bounds], object)


class Checkpoint:
    """The tensors of the checkpoint whose files start with `prefix`, by name."""

    def __init__(self, prefix: Path, read: Callable[[Path], memoryview] = snapshot) -> None:
        self._prefix, self._read_file = prefix, read
        index = Path(f"{prefix}.index")
        self._shards: dict[int, memoryview] = {}
        try:
            self._entries = dict(_table_entries(read(index)))
            self._header = SCHEMA.parse("BundleHeaderProto", self._entries[b""])
        except (InvalidModel, LookupError):
            raise InvalidModel(f"{index} is cut short or damaged.") from None
        if self._header.endianness:
            raise Unsupported(f"{index} was written on a big-endian machine.")

    def read(self, name: bytes) -> Array:
        """The tensor, as a view of the data file unless it was saved in slices."""
        try:
            entry = self._entry(name)
            return self._assemble(name, entry) if entry.slices else self._stored(entry)
        except (InvalidModel, ValueError, IndexError) as error:
            variable = name.decode(errors="replace")
            raise InvalidModel(f"Cannot read {variable!r} from {self._prefix}: {error}.") from None

    def _entry(self, key: bytes) -> Any:
        if key not in self._entries:
            raise InvalidModel("the checkpoint does not hold it")
        return SCHEMA.parse("BundleEntryProto", self._entries[key])

    def _stored(self, entry: Any) -> Array:
        dtype, shape = layout_of(entry.dtype, entry.shape)
        if dtype in OPAQUE - {"string"}:
            raise Unsupported(f"The model reads a variable of the type {dtype}.")
        content = self._shard(entry.shard_id)[entry.offset : entry.offset + entry.size]
        if entry.offset < 0 or len(content) != entry.size:
            raise InvalidModel("its data file is cut short")
        if dtype == "string":
            return _strings(content, math.prod(shape), entry.crc32c).reshape(shape)
        _check(content, entry.crc32c)
        return view(content, dtype, shape)

    def _shard(self, number: int) -> memoryview:
        if number not in self._shards:
            path = Path(f"{self._prefix}.data-{number:05}-of-{self._header.num_shards:05}")
            if not path.is_file():
                raise InvalidModel(f"{path.name} is missing")
            self._shards[number] = self._read_file(path)
        return self._shards[number]

    def _assemble(self, name: bytes, entry: Any) -> Array:
        dtype, shape = layout_of(entry.dtype, entry.shape)
        pieces = []
        for part in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in part.extent]
            place = tuple(slice(at, None if size < 0 else at + size) for at, size in extents)
            pieces.append((place, self._stored(self._entry(_slice_key(name, extents)))))
        if sum(piece.size for _, piece in pieces) != np.prod(shape, dtype=object):
            raise InvalidModel("its slices do not add up to the whole")
        check_implied_size(shape, numpy_dtype(dtype).itemsize, "A variable saved in slices")
        whole = np.zeros(shape, numpy_dtype(dtype))
        for place, piece in pieces:
            whole[place] = piece
        return whole
