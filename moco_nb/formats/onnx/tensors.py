"""Decodes ONNX tensors as views of the model's file, or of the data files beside it."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from moco_nb import limits
from moco_nb.errors import InvalidModel, LimitExceeded, UsageError
from moco_nb.formats.files import snapshot
from moco_nb.formats.onnx import DTYPES, PACKED_BITS
from moco_nb.ir import Array, Constant
from moco_nb.ir.dtypes import numpy_dtype

_EXTERNAL = 1
_TYPED_FIELDS = {
    "float32": ("float_data", "float32"),
    "complex64": ("float_data", "float32"),
    "float64": ("double_data", "float64"),
    "complex128": ("double_data", "float64"),
    "int64": ("int64_data", "int64"),
    "uint32": ("uint64_data", "uint64"),
    "uint64": ("uint64_data", "uint64"),
}


class Tensors:
    """`files` receives each data file that is read, under the path by which the model names it."""

    def __init__(
        self,
        payload: Callable[[bytes], bytes | memoryview] = bytes,
        model: Path | None = None,
        files: dict[Path, memoryview] | None = None,
    ) -> None:
        self._payload, self._model = payload, model
        self._files = {} if files is None else files
        self._by_real_path: dict[Path, memoryview] = {}

    def dense(self, tensor: Any) -> Array:
        dtype, shape = _dtype(tensor), _shape(tensor.name, tensor.dims)
        count = math.prod(shape)
        if dtype == "string":
            flat = np.array(list(tensor.string_data), object)
        elif tensor.data_location == _EXTERNAL:
            flat = _from_bytes(self._external(tensor, _byte_count(dtype, count)), dtype, count)
        elif raw := tensor.raw_data:
            flat = _from_bytes(self._payload(raw), dtype, count)
        else:
            flat = _from_numbers(tensor, dtype, count)
        if flat.size != count:
            raise InvalidModel(f"the data of {tensor.name!r} does not fit its shape {list(shape)}")
        return flat.reshape(shape)

    def sparse(self, tensor: Any) -> Constant:
        name = tensor.values.name
        shape = _shape(name, tensor.dims)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        count = math.prod(shape)
        if count * values.itemsize > limits.SPLAT_BYTES:
            raise LimitExceeded(
                f"The sparse tensor {name!r} is larger than {limits.SPLAT_BYTES:,} bytes."
            )
        is_flat = indices.ndim == 1
        if (
            indices.dtype.kind != "i"
            or values.ndim != 1
            or indices.shape != ((values.size,) if is_flat else (values.size, len(shape)))
            or ((indices < 0) | (indices >= (count if is_flat else shape))).any()
        ):
            raise InvalidModel(f"the indices of the sparse tensor {name!r} are not valid")

        def densify() -> Array:
            array = np.zeros(shape, values.dtype)
            array.flat[indices if is_flat else np.ravel_multi_index(indices.T, shape)] = values
            return array

        return Constant(_dtype(tensor.values), shape, densify)

    def _external(self, tensor: Any, size: int) -> memoryview:
        entries = {entry.key: str(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        data = self._data_file(location)
        try:
            start, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        except ValueError:
            raise InvalidModel(f"the offset or length of {tensor.name!r} is no number") from None
        if not 0 <= start <= start + length <= len(data):
            raise InvalidModel(f"{tensor.name!r} lies outside {location!r}, which may be cut short")
        return data[start : start + length]

    def _data_file(self, location: str) -> memoryview:
        if self._model is None:
            raise UsageError(
                f"The model keeps its weights in {location!r}. Give the model's path, so that "
                "the file can be found beside it."
            )
        named = self._model.parent / location
        if named not in self._files:
            try:
                path = named.resolve()
                # A download cache links both the model and its data into one other folder.
                folders = self._model.parent.resolve(), self._model.resolve().parent
                if not any(map(path.is_relative_to, folders)):
                    raise InvalidModel(f"its data file {location!r} is outside the model's folder")
                if not path.is_file():
                    raise InvalidModel(f"its data file {location!r} is missing from its folder")
            except (OSError, ValueError, RuntimeError):
                raise InvalidModel(f"its data file {location!r} cannot be opened") from None
            if path not in self._by_real_path:
                self._by_real_path[path] = snapshot(path)
            self._files[named] = self._by_real_path[path]
        return self._files[named]


def _dtype(tensor: Any) -> str:
    if tensor.data_type not in DTYPES:
        raise InvalidModel(f"{tensor.name!r} has the unknown element type {tensor.data_type}")
    return DTYPES[tensor.data_type]


def _shape(name: str, sizes: Any) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > limits.RANK:
        raise LimitExceeded(f"{name!r} has {len(shape)} axes; the limit is {limits.RANK}.")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 56:
        raise InvalidModel(f"{name!r} has the impossible shape {list(shape)}")
    return shape


def _byte_count(dtype: str, count: int) -> int:
    return -(-count * PACKED_BITS.get(dtype, 8 * numpy_dtype(dtype).itemsize) // 8)


def _from_bytes(data: Any, dtype: str, count: int) -> Array:
    """The elements, or none at all if the data has the wrong length."""
    if len(data) != _byte_count(dtype, count):
        return np.empty(int(not count))
    if dtype not in PACKED_BITS:
        return np.frombuffer(data, numpy_dtype(dtype))
    width = PACKED_BITS[dtype]
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=count * width, bitorder="little")
    codes = np.packbits(bits.reshape(count, width), axis=1, bitorder="little")
    return codes.ravel().view(numpy_dtype(dtype))


def _from_numbers(tensor: Any, dtype: str, count: int) -> Array:
    """Narrow types keep their bits in wider integers; those of 2 and 4 bits, a byte in each."""
    field, stored = _TYPED_FIELDS.get(dtype, ("int32_data", "int32"))
    numbers = np.asarray(getattr(tensor, field), stored)
    if dtype == "bool":
        return numbers.astype(bool)
    if numbers.dtype.kind != "f":
        numbers = numbers.astype(f"u{numpy_dtype(dtype).itemsize}")
    if PACKED_BITS.get(dtype) == 6:
        return numbers.view(numpy_dtype(dtype))
    return _from_bytes(numbers.view(np.uint8), dtype, count)
