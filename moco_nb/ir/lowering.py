"""A lowering: the function that says in Canonical what a framework's op means."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from moco_nb import collector
from moco_nb.errors import MALFORMED, InvalidModel, MocoError, Unsupported

Rule: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Rule)

_VARIABLE_KEYWORDS = 0x08  # This is inspect.CO_VARKEYWORDS, but `inspect` is slow to import.
_ATTRIBUTE_KINDS: dict[str, Any] = {"int": int, "bool": int, "float": int | float, "str": str}
_ATTRIBUTE_KINDS |= dict.fromkeys(["Ints", "tuple", "Sequence"], tuple | list)
"""For each annotation of a keyword, the types in which a file's attribute may arrive."""


def is_built_in(function: Rule) -> bool:
    """Whether a lowering or a rule is ours, and not a user's."""
    return (function.__module__ or "").startswith("moco_nb.")


def keywords_of(function: Any) -> frozenset[str] | None:
    """The attributes that a function or a NamedTuple names, or None if it takes any at all."""
    if hasattr(function, "_fields"):
        return frozenset(function._fields)
    code = function.__code__
    own = frozenset(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])
    forwarded = getattr(function, "forwarded", None) if code.co_flags & _VARIABLE_KEYWORDS else ()
    return None if forwarded is None else own.union(forwarded)


def forwards(*callees: Any) -> Callable[[_Function], _Function]:
    """Declares that a function's `**attrs` are the keywords of these functions, and no others."""

    def declare(function: _Function) -> _Function:
        names: list[Any] = list(map(keywords_of, callees))
        vars(function)["forwarded"] = None if None in names else frozenset().union(*names)
        return function

    return declare


class Lowering:
    """A function `(builder, *inputs, **attrs)`, and what its signature says that it reads.

    It is given the attributes that it names as keyword-only parameters or `forwards`, or else all
    of them if it takes `**attrs`. It may also name `regions`, `output_types` (as the file declares
    them) and `op_name`.
    """

    __slots__ = ("function", "keywords")

    def __init__(self, function: Rule) -> None:
        self.function = function if is_built_in(function) else collector.as_usual()(function)
        self.keywords = keywords_of(function)

    def arguments(self, attrs: Mapping[str, Any], **context: Any) -> dict[str, Any]:
        """The function's keyword arguments. No attribute from a file can replace the context."""
        context = {**attrs, **context}
        if self.keywords is None:
            return context
        return {key: context[key] for key in self.keywords if key in context}

    def refusal(
        self, error: Exception, inputs: Sequence[object], arguments: Mapping[str, Any]
    ) -> MocoError | None:
        """Why the node is at fault for an error in the function, or None if the code is.

        Only a failure pays for this search. A user's function may just not cover a valid node. In
        one of ours, a MALFORMED error is taken for a check that it lacks: users are told that the
        node is invalid, but the tests on damaged files do not accept that answer.
        """
        mismatch = self._mismatch(inputs, arguments)
        if not is_built_in(self.function):
            name = self.function.__name__
            return Unsupported(f"for the lowering {name}, {mismatch}") if mismatch else None
        if not mismatch and isinstance(error, MALFORMED):
            mismatch = f"its inputs or attributes are not valid ({error})"
        return InvalidModel(mismatch) if mismatch else None

    def _mismatch(self, inputs: Sequence[object], attrs: Mapping[str, Any]) -> str | None:
        """How a node contradicts the function's signature, if it does."""
        from inspect import signature

        _, *parameters = signature(self.function).parameters.values()
        operands = [p for p in parameters if p.kind < p.VAR_POSITIONAL]
        rest = [p for p in parameters if p.kind is p.VAR_POSITIONAL]
        fewest = sum(p.default is p.empty for p in operands)
        if len(inputs) < fewest:
            return f"it lacks its input {len(inputs)} ({operands[len(inputs)].name})"
        if len(inputs) > len(operands) and not rest:
            return f"it has {len(inputs)} inputs, but takes at most {len(operands)}"
        for index, (value, p) in enumerate(zip(inputs, operands + rest * len(inputs))):
            is_needed = p.annotation in ("Value", "Size") or p.annotation is p.default is p.empty
            if value is None and is_needed:
                return f"it lacks its input {index} ({p.name})"
        for p in (p for p in parameters if p.kind is p.KEYWORD_ONLY):
            kind = str(p.annotation).removesuffix(" | None")
            types = _ATTRIBUTE_KINDS.get(kind.partition("[")[0], object)
            if p.name not in attrs and p.default is p.empty:
                return f"it lacks the attribute {p.name}"
            if p.name in attrs and "|" not in kind and not isinstance(attrs[p.name], types):
                return f"its attribute {p.name} cannot be of type {type(attrs[p.name]).__name__}"
        return None
