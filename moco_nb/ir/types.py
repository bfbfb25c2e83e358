"""Tensor types: what is known of a tensor's dtype, shape and quantisation."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moco_nb import limits
from moco_nb.errors import InvalidModel, LimitExceeded, UsageError
from moco_nb.ir import dims
from moco_nb.ir.dims import Dim, Shape, Sym
from moco_nb.ir.dtypes import OPAQUE, dtype_name, numpy_dtype


class Quantization:
    """real = (stored - zero_point) * scale: per-tensor, per-channel or blockwise.

    Without `axis` there is one scale. With it there is one for each slice on that axis. With
    `block_size` too, the arrays have the tensor's rank, and each run of that many elements along
    `axis` has a scale of its own.
    """

    __slots__ = ("axis", "block_size", "scales", "zero_points")

    def __init__(
        self,
        scales: ArrayLike,
        zero_points: ArrayLike = 0,
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        self.scales: NDArray[np.float32] = np.atleast_1d(np.asarray(scales, np.float32))
        points = np.asarray(zero_points, np.int64)
        self.zero_points: NDArray[np.int64] = np.broadcast_to(points, self.scales.shape)
        self.axis, self.block_size = axis, block_size

    @property
    def scale(self) -> float:
        """The first scale, which is the only one of a per-tensor quantisation."""
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        """The first zero point, which is the only one of a per-tensor quantisation."""
        return int(self.zero_points.flat[0])

    def replace(self, **changes: Any) -> Quantization:
        """A quantisation that differs from this one in these arguments of the constructor."""
        return Quantization(**{name: getattr(self, name) for name in self.__slots__} | changes)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Quantization) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash((self.axis, self.scales.shape, self.scales.flat[:2].tobytes()))

    def _key(self) -> tuple[object, ...]:
        arrays = self.scales.shape, self.scales.tobytes(), self.zero_points.tobytes()
        return self.axis, self.block_size, *arrays

    def __repr__(self) -> str:
        if self.axis is None:
            return f"scale={self.scale:.4g}, zero={self.zero_point}"
        if self.block_size:
            return f"{self.scales.size} scales in blocks of {self.block_size} on axis {self.axis}"
        return f"{self.scales.size} scales on axis {self.axis}"


class TensorType:
    """A dtype and a shape, either of which may be None for unknown.

    In a shape, a string names an open size, and None or -1 leaves one open without a name.
    """

    __slots__ = ("dtype", "quantization", "shape")
    dtype: str | None
    shape: Shape | None
    quantization: Quantization | None

    def __init__(
        self,
        dtype: Any = None,
        shape: Iterable[Any] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        self.dtype = None if dtype is None else _parse_dtype(dtype)
        self.shape = None if shape is None else _parse_shape(shape)
        self.quantization = quantization

    @staticmethod
    def of(
        dtype: str | None, shape: Shape | None, quantization: Quantization | None = None
    ) -> TensorType:
        """The constructor for parts that are already in normal form."""
        made = object.__new__(TensorType)
        made.dtype, made.shape, made.quantization = dtype, shape, quantization
        return made

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.shape, self.quantization

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        quantization = f"<{self.quantization}>" if self.quantization else ""
        return f"{self.dtype or '?'}{quantization}{dims.shape_text(self.shape)}"

    @property
    def size(self) -> int | None:
        """The number of elements, if it is fixed."""
        count = None if self.shape is None else dims.product(self.shape)
        return count if isinstance(count, int) else None

    @property
    def nbytes(self) -> int | None:
        if self.dtype is None or self.dtype in OPAQUE or (size := self.size) is None:
            return None
        return size * numpy_dtype(self.dtype).itemsize

    def merge(self, other: TensorType) -> TensorType:
        """All that two descriptions of one tensor say. Raises InvalidModel if they conflict."""
        shape = other.shape if self.shape is None else self.shape
        try:
            if self.dtype and other.dtype and self.dtype != other.dtype:
                raise ValueError
            if shape is not None and other.shape is not None and shape != other.shape:
                shape = tuple(dims.unify(a, b) for a, b in zip(shape, other.shape, strict=True))
        except (InvalidModel, ValueError):
            raise InvalidModel(f"{other} contradicts {self}") from None
        quantization = self.quantization or other.quantization
        return TensorType.of(self.dtype or other.dtype, shape, quantization)

    def widen(self, other: TensorType) -> TensorType:
        """What is true of a tensor that has either type."""
        if self.dtype and other.dtype and self.dtype != other.dtype:
            raise InvalidModel(f"one value is both {self} and {other}")
        shape = None
        if self.shape is not None and other.shape is not None:  # noqa: SIM102
            if len(self.shape) == len(other.shape):
                pairs = zip(self.shape, other.shape)
                shape = tuple(a if a == b else dims.unknown() for a, b in pairs)
        return TensorType.of(self.dtype or other.dtype, shape, self.quantization)

    @property
    def knowledge(self) -> int:
        """Grows as more of the type is known."""
        shape = 0 if self.shape is None else 1 + sum(map(dims.knowledge, self.shape))
        return shape + (self.dtype is not None)


UNKNOWN = TensorType()


def _parse_dtype(dtype: Any) -> str:
    try:
        if isinstance(dtype, str):
            return dtype if dtype in OPAQUE else dtype_name(numpy_dtype(dtype))
        return dtype_name(np.dtype(dtype))
    except TypeError:
        raise UsageError(f"{dtype!r} is not a dtype; use a name such as 'float32'") from None


def _parse_shape(shape: Iterable[Any]) -> Shape:
    try:
        if isinstance(shape, str):
            raise TypeError
        parsed = tuple(map(_parse_dim, shape))
    except TypeError:
        raise UsageError(
            f"{shape!r} is not a shape; use a list of sizes, with a name, None or -1 for an "
            "open one, such as ['batch', 224, 224, 3]"
        ) from None
    if len(parsed) > limits.RANK:
        raise LimitExceeded(f"a tensor has {len(parsed)} axes; the limit is {limits.RANK}")
    return parsed


def _parse_dim(dim: Any) -> Dim:
    if isinstance(dim, Sym):
        return dim
    if isinstance(dim, str):
        return dims.unknown() if dim in ("", "?") else dims.named(dim)
    if dim is None or (size := operator.index(dim)) == -1:
        return dims.unknown()
    if size < 0:
        raise TypeError
    return size
