"""Lets `x * scale + shift` emit nodes, in a lowering, in a rule, or in a graph built by hand."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast
from weakref import WeakSet

from moco_nb.errors import UsageError

_Value = TypeVar("_Value")

running_builder: ContextVar[Callable[[], Any] | None] = ContextVar("running_builder", default=None)
"""Gives the builder of the lowering, rule or region whose function is running, if one is."""
hand_builders: WeakSet[Any] = WeakSet()
"""The builders that have an input. If none is running, operators use the maker of the value."""


def _emit(method: str, *operands: Any) -> Any:
    running = running_builder.get()
    return getattr(running() if running else _maker_of(operands), method)(*operands)


def _maker_of(operands: tuple[Any, ...]) -> Any:
    variables = [x for x in operands if isinstance(x, Arithmetic) and x.const is None]
    for builder in hand_builders:
        if all(map(builder.defines, variables)):
            return builder
    raise UsageError("An operator needs values from one moco_nb.Builder that is still in use.")


def _operator(method: str) -> Callable[[_Value, Any], _Value]:
    return lambda x, y: _emit(method, x, y)


def _reflected(method: str) -> Callable[[_Value, Any], _Value]:
    return lambda x, y: _emit(method, y, x)


class Arithmetic:
    """Python's arithmetic operators. `==` is not one: it tells whether two values are the same."""

    __slots__ = ("const",)
    __array_ufunc__ = None  # With this, `array * value` comes here instead of going to numpy.
    const: Any

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _reflected("floor_div")
    __mod__, __rmod__ = _operator("floor_mod"), _reflected("floor_mod")
    __pow__, __rpow__ = _operator("pow"), _reflected("pow")

    def __matmul__(self, other: Self) -> Self:
        return cast("Self", _emit("matmul", self, other))

    def __neg__(self) -> Self:
        return cast("Self", _emit("neg", self))

    def __abs__(self) -> Self:
        return cast("Self", _emit("abs", self))
