"""Sizes that may stay open until run time.

An open size is an integer polynomial over named symbols. A size that nothing is known about gets
a symbol of its own, so `==` between two dims always means that they are provably equal.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from moco_nb.errors import InvalidModel

_Terms: TypeAlias = dict[tuple[str, ...], int]
_ANONYMOUS = "\0"
_LONGEST_FORMULA = 200
_serial = itertools.count()


class Sym:
    """An open size. Arithmetic with ints and other Syms gives an int when the symbols cancel."""

    __slots__ = ("terms",)

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        pairs = itertools.product(self.terms.items(), _terms(other).items())
        return _collect((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if (quotient := divide_exactly(self, other)) is not None:
            return quotient
        if isinstance(other, Sym) or other <= 0:
            return unknown()
        whole = _collect((symbols, n // other) for symbols, n in self.terms.items())
        rest = self - whole * other
        return whole if isinstance(rest, int) else whole + _derived(f"({rest._text()})//{other}")

    def __rfloordiv__(self, other: Dim) -> Dim:
        return unknown()

    @property
    def is_anonymous(self) -> bool:
        """Whether any part of this size has no name."""
        return any(_ANONYMOUS in symbol for symbols in self.terms for symbol in symbols)

    def _text(self) -> str:
        parts = []
        for symbols, n in sorted(self.terms.items(), key=lambda term: (-len(term[0]), term[0])):
            factors = symbols if abs(n) == 1 and symbols else (str(abs(n)), *symbols)
            parts.append(("-" if n < 0 else "+") + "*".join(factors))
        return "".join(parts).removeprefix("+")

    def __repr__(self) -> str:
        return "?" if self.is_anonymous else self._text()


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def named(name: str) -> Sym:
    return Sym({(name,): 1})


def unknown() -> Sym:
    """A size that equals no other."""
    return named(f"{_ANONYMOUS}{next(_serial)}")


def _derived(formula: str) -> Sym:
    return named(formula) if len(formula) <= _LONGEST_FORMULA else unknown()


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)}


def _collect(terms: Iterable[tuple[tuple[str, ...], int]]) -> Dim:
    total: _Terms = {}
    for symbols, n in terms:
        total[symbols] = total.get(symbols, 0) + n
    total = {symbols: n for symbols, n in total.items() if n}
    if not any(total):
        return total.get((), 0)
    return Sym(total) if len(total) <= 16 and max(map(len, total)) <= 16 else unknown()


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if it is whole for every value of the symbols."""
    if divisor == 0:
        return None
    if dividend == divisor:
        return 1
    (divisor_symbols, by), *more = _terms(divisor).items()
    if more:
        return None
    quotient = []
    for symbols, n in _terms(dividend).items():
        left = list(symbols)
        for symbol in divisor_symbols:
            if symbol not in left:
                return None
            left.remove(symbol)
        if n % by:
            return None
        quotient.append((tuple(left), n // by))
    return _collect(quotient)


def is_nonnegative(dim: Dim) -> bool:
    return all(n >= 0 for n in _terms(dim).values())


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes, neither of them negative."""
    if is_nonnegative(b - a):
        return a
    if is_nonnegative(a - b):
        return b
    texts = sorted((isinstance(d, Sym), Sym(_terms(d))._text()) for d in (a, b))
    return _derived(f"min({texts[0][1]},{texts[1][1]})")


def _is_capped(dim: Sym, whole: Sym) -> bool:
    """Whether `dim` is min(n, whole) for an n above 1, so that it is 1 only if `whole` is."""
    cap = dim._text().removeprefix("min(").partition(",")[0]
    return cap.isdecimal() and int(cap) > 1 and dim == minimum(int(cap), whole)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def is_static(dims: Iterable[Dim]) -> bool:
    return Sym not in map(type, dims)


def knowledge(dim: Dim) -> int:
    """2 for a number, 1 for a named size, 0 for an anonymous one."""
    return 2 if isinstance(dim, int) else 0 if dim.is_anonymous else 1


def unify(a: Dim, b: Dim) -> Dim:
    """The better known of two sizes that must be equal."""
    if a == b:
        return a
    if isinstance(a, int) and isinstance(b, int):
        raise InvalidModel(f"sizes {a} and {b} must be equal")
    return max(a, b, key=knowledge)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that numpy's broadcasting gives."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            pairs = itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1)
            try:
                result = tuple(itertools.starmap(_broadcast_dim, pairs))[::-1]
            except InvalidModel:
                listed = " and ".join(map(shape_text, shapes))
                raise InvalidModel(f"shapes {listed} do not broadcast") from None
    return result


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, Sym) and isinstance(b, Sym):
        # Otherwise either may turn out to be 1.
        return a if _is_capped(b, a) else b if _is_capped(a, b) else unknown()
    return unify(a, b)


def fixed_sizes(shape: Sequence[Dim] | None) -> list[int] | None:
    """A constant operand for a reshape, if a single -1 can stand for all that is open."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape or ()]
    return None if shape is None or sizes.count(-1) > (0 not in sizes) else sizes


def shape_text(shape: Sequence[Dim] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def plain_shape(shape: Shape | None) -> tuple[int | str | None, ...] | None:
    """A shape as users write it: numbers, names, and None where a size has no name."""
    if shape is None:
        return None
    return tuple(d if isinstance(d, int) else None if d.is_anonymous else str(d) for d in shape)
