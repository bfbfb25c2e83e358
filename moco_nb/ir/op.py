"""Ops and the dialects that hold them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from moco_nb import collector

Family: TypeAlias = Literal[
    "convolution",
    "linear",
    "pooling",
    "normalization",
    "activation",
    "math",
    "reduction",
    "shape",
    "indexing",
    "recurrent",
    "quantization",
    "control",
    "other",
]
Rule: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Rule)


class AxisMap(NamedTuple):
    """Says that an op gives a transposed result when its data is transposed alike.

    The attributes `axis` and `axes` name axes, and `steps` has an entry for each axis.
    """

    data: int | None = 1
    """How many leading inputs are data, which broadcast against each other; None for all."""
    per_axis: tuple[int, ...] = ()
    """The inputs that have a row for each axis."""


class Op:
    """What a node computes.

    A Canonical op has `shape` and `dtype`, called as `rule(*input_values, **attrs)`, and
    `evaluate(*arrays, **attrs)`. Each gives a list where the op has several outputs. A composite
    also has `decompose(builder, *input_values, **attrs)`, which stands in for a missing `evaluate`.
    Any other op has only a `lowering` to Canonical, or is opaque.
    """

    def __init__(
        self,
        dialect: str,
        name: str,
        family: Family = "other",
        *,
        shape: Rule | None = None,
        dtype: Rule | str | None = None,
        evaluate: Rule | None = None,
        decompose: Rule | None = None,
        symbolic: Rule | None = None,
        quantization: Rule | None = None,
        axis_map: AxisMap | None = None,
        is_view: bool = False,
        folds: bool = True,
    ) -> None:
        self.dialect, self.name, self.family = dialect, name, family
        self.shape, self.evaluate, self.decompose = shape, evaluate, decompose
        self.dtype = dtype
        """A rule, a fixed dtype, or None for the first input's."""
        self.symbolic = symbolic
        """Called like `shape`; gives the elements of a small integer output, as far as known."""
        self.quantization = quantization
        self.axis_map = axis_map
        self.is_view = is_view
        """Evaluating it usually copies nothing."""
        self.folds = folds
        self.lowering: Lowering | None = None

    @property
    def is_canonical(self) -> bool:
        return self.dialect == "canonical"

    def __repr__(self) -> str:
        return self.name if self.is_canonical else f"{self.dialect}.{self.name}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Rules compare ops by identity, so an op is pickled by its name, as a function is."""
        return _unpickled_op, (self.dialect, self.name, self.lowering and self.lowering.module)


def _unpickled_op(dialect: str, name: str, lowering_module: str | None) -> Op:
    """Imports the module that registered the op's lowering, if this process has none for it."""
    extensions = import_module("moco_nb.extensions")
    if dialect == "canonical":
        op: Op = extensions.CANONICAL[name]
    elif dialect in extensions.DIALECTS:
        op = extensions.dialect(dialect)[name]
    else:
        op = Op(dialect, name)
    if lowering_module and not op.lowering:
        with suppress(ImportError):  # The op is then opaque, and converting it says so.
            import_module(lowering_module)
    return op


class Lowering:
    """A function `(builder, *inputs, **attrs)` that says in Canonical what an op means.

    It is given only the attributes that it names as keyword-only parameters, or all of them if it
    takes `**attrs`. It may also name `regions`, `output_types` (as the file declares them) and
    `op_name`.
    """

    __slots__ = ("function", "keywords", "module")

    def __init__(self, function: Rule) -> None:
        self.module = function.__module__ or ""
        is_built_in = self.module.startswith("moco_nb.")
        self.function = function if is_built_in else collector.as_usual()(function)
        code = function.__code__
        first = code.co_argcount
        takes_any = code.co_flags & 0x08
        self.keywords = None if takes_any else code.co_varnames[first:][: code.co_kwonlyargcount]

    def arguments(self, attrs: Mapping[str, Any], **context: Any) -> dict[str, Any]:
        context.update(attrs)
        if self.keywords is None:
            return context
        return {key: context[key] for key in self.keywords if key in context}


class Dialect:
    """A framework's ops, by name. An op that has no lowering is opaque."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.typed_only: set[str] = set()
        """Ops whose lowering gives their types, and then refuses to compute them."""
        self._ops: dict[str, Op] = {}

    def __getitem__(self, name: str) -> Op:
        if name not in self._ops:
            self._ops[name] = Op(self.name, name)
        return self._ops[name]

    def op(self, *names: str) -> Callable[[_Function], _Function]:
        """Registers the decorated function as the lowering of these ops, replacing any other."""

        def register(function: _Function) -> _Function:
            for name in names:
                self[name].lowering = Lowering(function)
            return function

        return register

    def supported(self) -> list[str]:
        return sorted(n for n, op in self._ops.items() if op.lowering and n not in self.typed_only)
