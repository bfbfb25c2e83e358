"""Einstein summation, as transposes and matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical.indexing import Indexing
from moco_nb.canonical.linear import Linear
from moco_nb.canonical.movement import Size
from moco_nb.canonical.registry import require
from moco_nb.ir import Value

_FIRST_ELLIPSIS_LABEL = 0x100


def _parse(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """A label for every axis of each operand and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(ranks), f"{equation!r} does not fit {len(ranks)} operands")
    widths = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks)]
    batch = "".join(chr(_FIRST_ELLIPSIS_LABEL + i) for i in range(max(widths)))
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, widths)]
    require(list(map(len, terms)) == ranks, f"{equation!r} does not fit ranks {ranks}")
    result = result.replace("...", batch)
    is_sound = len(set(result)) == len(result) and set(result) <= set("".join(terms))
    require(is_sound, f"each label in the result of {equation!r} must be an operand's, and differ")
    return terms, result


class Einsum(Linear, Indexing):
    def einsum(self, equation: str, operands: Sequence[Value]) -> Value:
        """Einstein summation as in numpy, made of transposes, sums and matrix products."""
        terms, result = _parse(equation, [x.rank for x in operands])
        x, labels = self._diagonals(operands[0], terms[0])
        for i in range(1, len(terms)):
            later = result + "".join(terms[i + 1 :])
            y, others = self._diagonals(operands[i], terms[i])
            x, labels = self._sum_except(x, labels, later + others)
            y, others = self._sum_except(y, others, later + labels)
            x, labels = self._contract(x, labels, y, others, later)
        x, labels = self._sum_except(x, labels, result)
        return self.transpose(x, map(labels.index, result))

    def _diagonals(self, x: Value, labels: str) -> tuple[Value, str]:
        for label in dict.fromkeys(labels):
            while labels.count(label) > 1:
                first, last = labels.index(label), labels.rindex(label)
                counts = self.range(0, self.dim(x, first))
                is_on = self.equal(*(self.along(counts, axis, x.rank) for axis in (first, last)))
                x = self.reduce_sum(self.where(is_on, x, 0), [last])
                labels = labels[:last] + labels[last + 1 :]
        return x, labels

    def _sum_except(self, x: Value, labels: str, kept: str) -> tuple[Value, str]:
        axes = [axis for axis, label in enumerate(labels) if label not in kept]
        return self.reduce_sum(x, axes), "".join(label for label in labels if label in kept)

    def _contract(self, x: Value, left: str, y: Value, right: str, kept: str) -> tuple[Value, str]:
        batch = "".join(c for c in left if c in right and c in kept)
        inner = "".join(c for c in left if c in right and c not in kept)
        rows = "".join(c for c in left if c not in right)
        columns = "".join(c for c in right if c not in left)
        size = dict(zip(right, self.dims(y))) | dict(zip(left, self.dims(x)))

        def grouped(value: Value, labels: str, lead: str, *groups: str) -> Value:
            value = self.transpose(value, map(labels.index, lead + "".join(groups)))
            if all(len(group) == 1 for group in groups):
                return value
            sizes: list[Size] = [self.product(size[c] for c in group) for group in groups]
            return self.reshape(value, [*self.dims(value)[: len(lead)], *sizes])

        if rows and not batch:
            x = grouped(x, left, rows, inner)
        else:
            x = grouped(x, left, batch, rows, inner)
        product = self.matmul(x, grouped(y, right, batch, inner, columns))
        sizes = [*self.dims(product)[: len(batch)], *(size[c] for c in rows + columns)]
        return self.reshape(product, sizes), batch + rows + columns
