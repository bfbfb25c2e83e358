"""Decodes ONNX tensors as views of the model's file, or of the data files beside it."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from moco_nb.errors import InvalidModel, UsageError
from moco_nb.formats.files import snapshot
from moco_nb.formats.onnx import DTYPES
from moco_nb.formats.packing import SparseLayout, check_implied_size, checked_shape, packed, stored
from moco_nb.ir import Array, Constant
from moco_nb.ir.dtypes import bit_width, byte_count, numpy_dtype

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
    """Reads one model's tensors, and adds each data file to `files` by the path that names it."""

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
        """The elements of a TensorProto."""
        return self.constant(tensor).numpy()

    def constant(self, tensor: Any) -> Constant:
        """A TensorProto as a constant. Elements of under 8 bits stay packed."""
        if not (dtype := DTYPES.get(tensor.data_type)):
            raise InvalidModel(f"{tensor.name!r} has the unknown element type {tensor.data_type}")
        shape = checked_shape(tensor.dims, tensor.name)
        size, data = byte_count(dtype, math.prod(shape)), tensor.raw_data
        if dtype == "string":
            size, data = math.prod(shape), tensor.string_data
        elif tensor.data_location == tensor.EXTERNAL:
            data = self._external(tensor, size)
        else:
            data = self._payload(data) if data else _listed_bytes(tensor, dtype)
        if len(data) != size:
            raise InvalidModel(f"the data of {tensor.name!r} does not fit its shape {list(shape)}")
        if dtype == "string":
            return Constant.of(np.array(list(data), object).reshape(shape))
        return stored(data, dtype, shape)

    def sparse(self, tensor: Any) -> Constant:
        """A SparseTensorProto as a constant, which is dense only while it is being read."""
        name, shape = tensor.values.name, checked_shape(tensor.dims, tensor.values.name)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        check_implied_size(shape, values.itemsize, f"The sparse tensor {name!r}")
        is_flat = indices.ndim == 1
        each, ends = ((), math.prod(shape)) if is_flat else ((len(shape),), shape)
        fits = values.ndim == 1 and indices.shape == (values.size, *each)
        if not fits or indices.dtype.kind != "i" or ((indices < 0) | (indices >= ends)).any():
            raise InvalidModel(f"the indices of the sparse tensor {name!r} are not valid")
        positions = indices if is_flat else np.ravel_multi_index(indices.T, shape)
        return SparseLayout(np.asarray(positions), shape).constant(values)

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


def _listed_bytes(tensor: Any, dtype: str) -> Array:
    """The bytes that `raw_data` would hold, of a tensor that lists its elements as numbers.

    Narrow types have their bits in wider integers. Those of 2 and 4 bits are packed already.
    """
    field, listed_as = _TYPED_FIELDS.get(dtype, ("int32_data", "int32"))
    numbers = np.asarray(getattr(tensor, field), listed_as)
    if numbers.dtype.kind != "f":
        numbers = numbers.astype(bool if dtype == "bool" else f"u{numpy_dtype(dtype).itemsize}")
    if bit_width(dtype) == 6:
        return packed(Constant.of(numbers.view(numpy_dtype(dtype)))).numpy()
    return numbers.view(np.uint8)
