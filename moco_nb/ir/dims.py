"""Dynamic shapes: sizes that are known only at run time.

A dynamic size is an integer polynomial over symbols. A size that nothing is known about gets a
symbol of its own, so `==` between two dims always means that they are provably equal. A symbol's
label is only for show: two symbols may have one label and still stand for different sizes.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import add, mul
from typing import Any, TypeAlias, cast

from moco_nb.errors import InvalidModel

_LONGEST_AXIS = 500_000_000
_LONGEST_LABEL = 200
_LONGEST_FORMULA = 2000


class _Symbol(str):
    """A variable of the polynomials. Its text identifies it, and only its label is shown."""

    label: str | None = None
    is_only_of_label: bool = False
    """Whether every symbol that has this flag and this label is the same size."""
    uncapped: Dim | None = None
    """For min(n, whole) with a number n above 1, `whole`: either is 1 only if both are."""
    broadcast_of: frozenset[Sym] = frozenset()
    """The sizes that were broadcast against each other to give this one."""


_Terms: TypeAlias = dict[tuple[_Symbol, ...], int]


class Sym:
    """A dynamic size. Arithmetic with ints and Syms gives an int when the symbols cancel."""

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
        if isinstance(rest, int):
            return whole
        return whole + _dim_of(_derived("({})//{}", rest, other))

    def __rfloordiv__(self, other: Dim) -> Dim:
        return unknown()

    @property
    def is_anonymous(self) -> bool:
        """Whether any part of this size has no label."""
        return any(symbol.label is None for symbols in self.terms for symbol in symbols)

    def __repr__(self) -> str:
        return "?" if self.is_anonymous else _text(self, lambda symbol: symbol.label or "")


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def _text(dim: Dim, spell: Callable[[_Symbol], str] = str) -> str:
    terms = [(sorted(map(spell, symbols)), n) for symbols, n in _terms(dim).items()]
    parts = []
    for symbols, n in sorted(terms, key=lambda term: (-len(term[0]), term)):
        factors = symbols if abs(n) == 1 and symbols else (str(abs(n)), *symbols)
        parts.append(("-" if n < 0 else "+") + "*".join(factors))
    return "".join(parts).removeprefix("+")


def _new_symbol(text: str | None, label: str | None, is_only_of_label: bool = False) -> _Symbol:
    """Makes a symbol. Without a text it gets a random one, so that it equals no other anywhere."""
    is_usable = text is not None and len(text) <= _LONGEST_FORMULA
    symbol = _Symbol(text if is_usable else f"#{os.urandom(8).hex()}")
    symbol.label, symbol.is_only_of_label = label, is_only_of_label and is_usable
    return symbol


def _dim_of(symbol: _Symbol) -> Sym:
    return Sym({(symbol,): 1})


def named(name: str) -> Sym:
    """A size that equals every other that is made from this name."""
    return _dim_of(_new_symbol(repr(name), name, True))


def unknown(label: str | None = None) -> Sym:
    """A size that equals no other, even one that has the same label."""
    return _dim_of(_new_symbol(None, label))


def _derived(formula: str, *operands: Dim) -> _Symbol:
    """A size that no polynomial gives. The same formula of the same sizes gives the same one."""
    label = formula.format(*operands)
    has_label = all(map(knowledge, operands)) and len(label) <= _LONGEST_LABEL
    text = f"[{formula.format(*map(_text, operands))}]"
    return _new_symbol(text, label if has_label else None, all(map(_is_told_by_label, operands)))


def _is_told_by_label(dim: Dim) -> bool:
    """Whether its symbols come from names, and not from a label's later uses or a broadcast."""
    return all(symbol.is_only_of_label for symbols in _terms(dim) for symbol in symbols)


def look_alike(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal or have one label. Only the run can check a label's claim."""
    return a == b or (knowledge(a) > 0 and str(a) == str(b))


def _terms(dim: Dim) -> _Terms:
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)}


def _collect(terms: Iterable[tuple[tuple[_Symbol, ...], int]]) -> Dim:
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
    if more:  # Of a sum's multiples, only those by a number are found.
        factor = _terms(dividend).get(divisor_symbols, 0) // by
        return factor if divisor * factor == dividend else None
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


def symbols_in(dim: Dim) -> list[Sym]:
    """Each symbol of the polynomial once, as a size of its own."""
    return list(map(_dim_of, dict.fromkeys(itertools.chain(*_terms(dim)))))


def substituted(dim: Dim, sizes: Mapping[Sym, Dim]) -> Dim:
    """The polynomial with these sizes in place of some of its symbols."""
    terms = [(n, map(_dim_of, symbols)) for symbols, n in _terms(dim).items()]
    return sum(n * product(sizes.get(part, part) for part in parts) for n, parts in terms)


def evaluated(dim: Sym, values: Mapping[Dim, Any]) -> Any:
    """The polynomial on anything that can be added and multiplied, in the order of `values`."""
    terms = []
    for symbols, n in sorted(dim.terms.items(), key=lambda term: not term[0]):
        parts: list[Dim] = list(map(_dim_of, symbols))
        factors = [value for size, value in values.items() for _ in range(parts.count(size))]
        terms.append(reduce(mul, factors + [n] * (n != 1 or not factors)))
    return reduce(add, terms)


def is_nonnegative(dim: Dim) -> bool:
    """Whether the size is provably zero or more."""
    return all(n >= 0 for n in _terms(dim).values())


def minimum(a: Dim, b: Dim) -> Dim:
    """The smaller of two sizes, neither of them negative."""
    if is_nonnegative(b - a):
        return a
    if is_nonnegative(a - b):
        return b
    a, b = sorted((a, b), key=lambda dim: (-knowledge(dim), str(dim), _text(dim)))
    symbol = _derived("min({},{})", a, b)
    symbol.uncapped = b if isinstance(a, int) and a > 1 else None
    return _dim_of(symbol)


def _as_symbol(dim: Sym) -> _Symbol:
    """The symbol that the size is, or else a blank one."""
    (symbols, n), *more = dim.terms.items()
    return symbols[0] if not more and n == 1 and len(symbols) == 1 else _Symbol()


def largest_magnitude(dim: Dim) -> int:
    """A bound on arithmetic on sizes, given that every axis is shorter than `_LONGEST_AXIS`."""
    return sum(abs(n) * int(_LONGEST_AXIS ** len(symbols)) for symbols, n in _terms(dim).items())


def fits_int32(dim: Dim) -> bool:
    """Whether it surely fits. A product of two dynamic sizes, for example, may not."""
    return largest_magnitude(dim) < 2**31


def product(dims: Iterable[Dim]) -> Dim:
    """The product of the sizes, which is a number if they all are."""
    return cast("Dim", math.prod(cast("Any", dims)))


def is_static(dims: Iterable[Dim]) -> bool:
    """Whether every size is a number."""
    return Sym not in map(type, dims)


def knowledge(dim: Dim) -> int:
    """2 for a number, 1 for a size with a label, 0 for an anonymous one."""
    return 2 if isinstance(dim, int) else 0 if dim.is_anonymous else 1


def unify(a: Dim, b: Dim) -> Dim:
    """The better known of two sizes that must be equal."""
    if a == b:
        return a
    if isinstance(a, int) and isinstance(b, int):
        raise InvalidModel(f"sizes {a} and {b} must be equal")
    # A label's first use wins, so that the caches of a language model share one batch size.
    return max(a, b, key=lambda dim: (knowledge(dim), _is_told_by_label(dim)))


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
        return _broadcast_dynamic(a, b)
    return unify(a, b)


def _broadcast_dynamic(a: Sym, b: Sym) -> Sym:
    """The broadcast of two dynamic sizes, of which either may turn out to be 1.

    It remembers its parts, so that adding one mask in layer after layer gives one size.
    """
    both = {*broadcast_parts(a), *broadcast_parts(b)}
    parts = [dim for dim in both if _as_symbol(dim).uncapped not in both]
    if len(parts) == 1:
        return parts[0]
    is_labelled = knowledge(parts[0]) and all(look_alike(dim, parts[0]) for dim in parts)
    text = f"[either({','.join(sorted(map(_text, parts)))})]"
    symbol = _new_symbol(text, str(parts[0]) if is_labelled else None)
    if symbol == text:  # A symbol of too many parts has a random text, and forgets them.
        symbol.broadcast_of = frozenset(parts)
    return _dim_of(symbol)


def broadcast_parts(dim: Sym) -> frozenset[Sym]:
    """The dynamic sizes whose broadcast this one is; for most sizes, just itself."""
    return _as_symbol(dim).broadcast_of or frozenset([dim])


def fixed_sizes(shape: Sequence[Dim] | None) -> list[int] | None:
    """A constant operand for a reshape, if a single -1 can stand for all that is dynamic."""
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape or ()]
    return None if shape is None or sizes.count(-1) > (0 not in sizes) else sizes


def shape_text(shape: Sequence[Dim] | None) -> str:
    """A shape for display; "[...]" if its rank is unknown."""
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def plain_shape(shape: Shape | None) -> tuple[int | str | None, ...] | None:
    """A shape as users write it: numbers, names, and None where a size has no name."""
    if shape is None:
        return None
    return tuple(d if isinstance(d, int) else None if d.is_anonymous else str(d) for d in shape)
