"""Every error that a model, a file or an argument can cause."""

from __future__ import annotations

from collections.abc import Iterable

MALFORMED = ValueError, IndexError, ArithmeticError
"""What Python and numpy raise for a wrong rank, size or index, which a model's data can cause.

Any other error, such as a TypeError, AttributeError or KeyError, is a bug in the code.
"""


def printable(text: str) -> str:
    """Text from a model, with anything that a terminal would act on written as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(number: int, noun: str) -> str:
    """The number with its noun, as in "1 node" and "1,200 nodes"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(texts: Iterable[str], most: int = 8) -> str:
    """The first few texts, and how many more there are."""
    texts = list(texts)
    return ", ".join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


class MocoError(Exception):
    """The base of every error that a model, a file or an argument can cause."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class UsageError(MocoError):
    """An argument is wrong, or does not fit the model."""


class InvalidCall(UsageError, TypeError):
    """Code has asked a builder for a node whose operands or attributes the op does not have."""


class InvalidModel(MocoError):
    """The file is damaged, or its graph contradicts itself."""


class LimitExceeded(MocoError):
    """The input is past one of the limits in `moco_nb.limits`."""


class Unsupported(MocoError):
    """The model is valid but cannot be converted exactly."""

    def __init__(self, reason: str, way_out: str = "") -> None:
        """`way_out` is a sentence for a node that the usual advice would not help."""
        super().__init__(reason)
        self.way_out = way_out


class UnknownType(Unsupported):
    """A dtype, rank or size that the conversion needs is not known."""


class NotConstant(Unsupported):
    """An operand that must be known at conversion time is computed at run time."""


class NotOnDevice(Unsupported):
    """The file could hold the node, but the device could not run it."""


class NeedsFloat64(Unsupported):
    """The target cannot compute an op in float64, and it has not been narrowed to float32."""


def suggestion(name: str, known: list[str]) -> str:
    """A closing sentence that offers the known name nearest to a misspelt one."""
    from difflib import get_close_matches

    nearest = get_close_matches(name, known, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
