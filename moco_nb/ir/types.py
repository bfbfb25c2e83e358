"""Tensor types: what is known of a tensor's dtype, shape and quantisation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from moco_nb import limits
from moco_nb.errors import InvalidModel, LimitExceeded, UsageError
from moco_nb.ir import dims
from moco_nb.ir.dims import Dim, Shape, Sym
from moco_nb.ir.dtypes import OPAQUE, byte_count, dtype_name, numpy_dtype


class Quantization:
    """Affine quantisation: real = (stored - zero_point) * scale.

    Args:
        scales: One number for per-tensor quantisation. For per-channel quantisation, a vector with
            one for each slice on `axis`. For blockwise quantisation, an array of the tensor's
            shape, except that on `axis` it has one for each block.
        zero_points: One integer, or one for each scale. Those of blocks may be fractional.
        axis: The axis of the channels or the blocks, counted from the first.
        block_size: How many neighbours on `axis` share a scale. The last block may be shorter.
    """

    __slots__ = ("axis", "block_size", "scales", "zero_points")

    def __init__(
        self,
        scales: ArrayLike,
        zero_points: ArrayLike = 0,
        axis: int | None = None,
        block_size: int | None = None,
    ) -> None:
        self.axis, self.block_size = axis, block_size
        try:
            self.scales: NDArray[np.float32] = np.atleast_1d(np.asarray(scales, np.float32))
            given = np.asarray(zero_points)
            points = given.astype(np.float32 if block_size else np.int64, copy=False)
            if points.shape != self.scales.shape:
                points = np.broadcast_to(points, self.scales.shape)
            self.zero_points: NDArray[Any] = points
        except (TypeError, ValueError):
            raise UsageError("Give numbers as scales, and a zero point for all or each.") from None
        if axis is not None and not (isinstance(axis, int | np.integer) and axis >= 0):
            raise UsageError(f"axis={axis!r} is not the number of an axis, counted from 0.")
        if block_size is None:
            if self.scales.ndim > 1 or (axis is None and self.scales.size != 1):
                raise UsageError("Give one scale, a vector with its axis=, or else block_size=.")
            if given.dtype.kind == "f" and (points != given).any():
                raise UsageError("Only the zero points of blocks may be fractional.")
        elif not (isinstance(block_size, int | np.integer) and block_size > 0):
            raise UsageError(f"block_size={block_size!r} is not a positive integer.")
        elif axis is None or axis >= self.scales.ndim:
            raise UsageError("block_size= needs axis=, and scales that have the tensor's rank.")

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

    def fits(self, shape: Shape) -> bool:
        """Whether there is a scale for each channel or block of a tensor of this shape."""
        if self.axis is None or self.axis >= len(shape):
            return self.axis is None
        size = shape[self.axis]
        if not self.block_size:
            return isinstance(size, Sym) or self.scales.size in (1, size)
        return isinstance(size, int) and self.scales.shape == self._blocks_of(shape, self.axis)

    def _blocks_of(self, shape: Sequence[Any], axis: int) -> tuple[int, ...]:
        return (*shape[:axis], -(-shape[axis] // self.block_size), *shape[axis + 1 :])

    def transposed(self, perm: Sequence[int]) -> Quantization:
        """The quantisation of the tensor once it has been transposed by `perm`."""
        if self.axis is None:
            return self
        return self._moved(perm.index(self.axis), lambda array: array.transpose(perm))

    def reshaped(self, before: Shape, after: Shape) -> Quantization | None:
        """The quantisation of a reshaped tensor, or None if that breaks up a channel or a block."""
        if self.axis is None:
            return self
        length, inner = before[self.axis], dims.product(before[self.axis + 1 :])

        def has_whole_blocks(size: Dim) -> bool:
            return bool(self.block_size and isinstance(size, int) and size % self.block_size == 0)

        for axis, size in enumerate(after):
            is_intact = size == length or (has_whole_blocks(size) and has_whole_blocks(length))
            if is_intact and dims.product(after[axis + 1 :]) == inner:
                return self._moved(axis, lambda a: a.reshape(self._blocks_of(after, axis)))  # noqa: B023
        return None

    def _moved(self, axis: int, move: Callable[[NDArray[Any]], NDArray[Any]]) -> Quantization:
        if not self.block_size:
            return self.replace(axis=axis)
        return Quantization(move(self.scales), move(self.zero_points), axis, self.block_size)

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
    """A dtype and a shape, either of which may be None for unknown, and any quantisation.

    In a dynamic shape, a string names an open size, and None or -1 leaves one open without a name.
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
    def is_blockwise(self) -> bool:
        """Whether the tensor is quantised in blocks."""
        return bool(self.quantization and self.quantization.block_size)

    @property
    def nbytes(self) -> int | None:
        """How many bytes the tensor takes in a file, if that is fixed."""
        if self.dtype is None or self.dtype in OPAQUE or (size := self.size) is None:
            return None
        return byte_count(self.dtype, size)

    def merge(self, other: TensorType) -> TensorType:
        """Combines two descriptions of one tensor. Raises InvalidModel if they conflict."""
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
        """The type of a tensor that may have either type, such as the result of a branch."""
        if self.dtype and other.dtype and self.dtype != other.dtype:
            raise InvalidModel(f"one value is both {self} and {other}")
        ours, theirs, shape = self.shape, other.shape, None
        if ours is not None and theirs is not None and len(ours) == len(theirs):
            shape = tuple(a if a == b else dims.unknown() for a, b in zip(ours, theirs))
        return TensorType.of(self.dtype or other.dtype, shape, self.quantization)

    @property
    def knowledge(self) -> int:
        """A score that grows as more of the type is known, to tell whether inference gained."""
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
