"""Lowerings and rewrite rules that users add, from a cell or a script."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, TypeVar

from moco_nb import collector
from moco_nb.canonical import CANONICAL
from moco_nb.errors import UsageError, suggestion
from moco_nb.ir import Dialect, Op
from moco_nb.options import one_of
from moco_nb.passes import USER_PASSES
from moco_nb.rewrite import Rule, RulePass

_Function = TypeVar("_Function", bound=Callable[..., Any])
DIALECTS = ("tf", "onnx", "aten", "tfl", "circle", "stablehlo")


def dialect(name: str) -> Dialect:
    """The ops of "tf", "onnx", "aten", "stablehlo", "tfl" or "circle", with their lowerings."""
    name = one_of("dialect", name, DIALECTS)
    import_module(f"moco_nb.dialects.{name}.lower")
    found: Dialect = getattr(import_module(f"moco_nb.dialects.{name}.dialect"), name)
    for module in found.rare_modules:
        import_module(module)
    return found


def lowering(
    dialect_name: str, *op_names: str, harmless: Iterable[str] = ()
) -> Callable[[_Function], _Function]:
    """Registers `function(builder, *inputs, **attrs)` as what these ops mean in Canonical.

    It replaces any earlier lowering. Attributes arrive as the keyword-only parameters it names.
    A node with any other attribute is refused, unless that is listed in `harmless`, only repeats
    the types, or is at the default that the framework gives it.
    """
    return dialect(dialect_name).op(*op_names, harmless=harmless)


def rule(*roots: Op | str, name: str | None = None) -> Callable[[Rule], Rule]:
    """Registers `function(match)` as a pass on Canonical, tried at each node of these ops.

    The pass is named after the function, and replaces an earlier one of that name.
    """

    def register(function: Rule) -> Rule:
        pass_ = RulePass(name or function.__name__, function.__doc__ or "Added with moco_nb.rule.")
        USER_PASSES[pass_.name] = pass_
        pass_.rule(*ops)(collector.as_usual()(function))
        return function

    ops = list(map(_canonical_op, roots))
    return register


def remove_rule(name: str) -> None:
    """Forgets a pass that `rule` registered."""
    if USER_PASSES.pop(name, None) is None:
        raise UsageError(f"No rule is named {name!r}.{suggestion(name, list(USER_PASSES))}")


def _canonical_op(root: Op | str) -> Op:
    if isinstance(root, Op):
        return root
    if root not in CANONICAL:
        nearest = suggestion(str(root), list(CANONICAL))
        raise UsageError(f"A rule starts at a Canonical op, and {root!r} is not one.{nearest}")
    return CANONICAL[root]
