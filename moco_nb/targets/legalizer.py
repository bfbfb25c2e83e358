"""The legalizer, which turns Canonical ops into the operators that a profile has kernels for.

A format supplies rules, which say how each op is spelt. The steps around them are the same for
every format: fit the dtype to the kernel, fit the rank, else decompose, else refuse with a reason.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial, wraps
from itertools import takewhile
from typing import Any, TypeAlias, cast

from moco_nb.canonical import ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Graph, Node, Op, Shape, TensorType, Value
from moco_nb.options import Options
from moco_nb.rewrite import Log, Match, Replacement, Rule
from moco_nb.rewrite.driver import Sweep
from moco_nb.targets.profile import NO_KERNEL, Profile
from moco_nb.targets.ranks import lower_rank, rank_limit_exceeded
from moco_nb.targets.widening import data_dtype, data_operands, widen

TargetRule: TypeAlias = Callable[["TargetMatch"], Replacement]
Register: TypeAlias = Callable[[TargetRule], TargetRule]
Operator: TypeAlias = str | Callable[["TargetMatch"], str | None]
"""An operator's name, or a function that picks one for a node, or None if none suits it."""

_QUANTIZED = frozenset({"int8", "uint8", "int16"})


class TargetMatch(Match):
    """A match that knows the profile, and that writes the operators of its format by name."""

    __slots__ = ("operator", "options", "profile")
    operator: str
    """In a kernel rule, the operator to whose kernel the node has been fitted."""

    def __init__(self, profile: Profile, options: Options, sweep: Sweep, node: Node) -> None:
        Match.__init__(self, sweep, node)
        self.profile, self.options = profile, options

    @property
    def opset(self) -> int:
        """The ONNX opset that is being written."""
        assert self.profile.opset
        return self.profile.opset

    def has_kernel(self, operator: str) -> bool:
        """Whether the runtime runs this operator at the dtype and rank of the node's data."""
        kernel = self.profile.kernels.get(operator, NO_KERNEL)
        return data_dtype(self.node) in kernel.dtypes and not rank_limit_exceeded(self.node, kernel)

    def write(self, operator: str, *inputs: Value | None, **attrs: Any) -> tuple[Value, ...]:
        """Emits an operator that has the matched node's output types and regions."""
        types = [value.type for value in self.node.outputs]
        return self.emit_all(operator, types, *inputs, regions=self.node.regions, **attrs)

    def emit(
        self, operator: str, dtype: str, shape: Shape | None, *inputs: Value | None, **attrs: Any
    ) -> Value:
        """Emits an operator that has one output, of this dtype and shape."""
        return self.emit_all(operator, [TensorType.of(dtype, shape)], *inputs, **attrs)[0]

    def emit_all(
        self,
        operator: str,
        types: Iterable[TensorType],
        *inputs: Value | None,
        regions: tuple[Graph, ...] = (),
        **attrs: Any,
    ) -> tuple[Value, ...]:
        """Emits an operator that has outputs of these types."""
        if self.profile.opset:
            attrs["opset"] = self.profile.opset
        op = self.profile.format.dialects[0][operator]
        return self.b.emit_typed(op, inputs, attrs, types, regions)

    def reasons(self) -> list[str]:
        """Why the rules that were tried before this one have declined the node."""
        own = takewhile(lambda each: each.node is self.node, reversed(self._sweep.log.decisions))
        return [decision.text for decision in own]


class Rules:
    """One module's rules. Those for the same op are tried in the order in which they are written.

    A rule gives operators of the format, or other Canonical ops, which are legalized in turn.
    """

    def __init__(self) -> None:
        self.by_op: dict[Op, list[tuple[TargetRule, bool]]] = {}
        """Each rule, and whether it is optional."""

    def rule(self, *roots: Op, is_optional: bool = False) -> Register:
        """Adds a rule for these ops."""

        def register(rule: TargetRule) -> TargetRule:
            for root in roots:
                self.by_op.setdefault(root, []).append((rule, is_optional))
            return rule

        return register

    def optional(self, *roots: Op) -> Register:
        """Adds a fast form or a workaround, which applies only if the profile lists its name."""
        return self.rule(*roots, is_optional=True)

    def kernel(self, operators: Mapping[Op, Operator]) -> Register:
        """Adds a rule that writes each op as its operator, once the node fits that kernel."""

        def register(rule: TargetRule) -> TargetRule:
            self.rule(*operators)(wraps(rule)(lambda m: _fit(m, operators[m.node.op], rule)))
            return rule

        return register

    def emulation(self, *roots: Op, dtypes: Collection[str]) -> Register:
        """Adds a rule that is made of other ops and takes these dtypes. Others are widened."""

        def register(rule: TargetRule) -> TargetRule:
            self.rule(*roots)(
                wraps(rule)(lambda m: rule(m) if _takes(m, dtypes) else widen(m, dtypes))
            )
            return rule

        return register


def _fit(m: TargetMatch, choice: Operator, rule: TargetRule) -> Replacement:
    """Applies a kernel rule, or takes the node one step nearer to what the kernel takes."""
    if (operator := choice if isinstance(choice, str) else choice(m)) is None:
        return None
    runtime, kernel = m.profile.runtime, m.profile.kernels.get(operator, NO_KERNEL)
    if not (_takes(m, kernel.dtypes) or _takes(m, kernel.fallback_dtypes)):
        widened = widen(m, kernel.dtypes) or widen(m, kernel.fallback_dtypes)
        return widened or m.fail(f"{runtime} has no kernel for {operator} in {data_dtype(m.node)}")
    for constraint in kernel.constraints:
        if not constraint.is_met(m):
            return m.fail(f"{runtime}'s {operator} needs {constraint.demand}")
    if limit := rank_limit_exceeded(m.node, kernel):
        return lower_rank(m, limit) or m.fail(f"{runtime}'s {operator} stops at rank {limit}")
    m.operator = operator
    return rule(m)


def _takes(m: TargetMatch, dtypes: Collection[str]) -> bool:
    """Whether a kernel for these dtypes can be given the node's data as it is.

    Canonical moves stored integers unchanged. A kernel that sees different scales on them would
    rescale them or fail, so such integers must be widened.
    """
    if (dtype := data_dtype(m.node)) not in dtypes:
        return False
    if dtype not in _QUANTIZED or not m.profile.format.has_quantized_tensors:
        return True
    return len({value.type.quantization for value in (*data_operands(m.node), m.output)}) == 1


def decompose(m: TargetMatch) -> Replacement:
    """The last rule for every Canonical op. It refuses an op that has no parts."""
    op, ancestry = m.node.op, m.cached(dict[Value, frozenset[object]])
    # Some ops decompose into each other, so a runtime that has neither would never be done.
    step, earlier = (op, m.inputs[0].type.dtype), ancestry.get(m.output, frozenset())
    # A Gather decomposes only into one without batch axes.
    if not op.decompose or step in earlier or (op is ops.Gather and not m.attrs["batch_dims"]):
        fallback = f"{m.profile.runtime} has no kernel for these types and attributes"
        raise Unsupported(next(iter(m.reasons()), fallback))
    parts: Replacement = op.decompose(m.b, *m.inputs, **m.attrs)
    ancestry |= dict.fromkeys([node.output for node in m.b.nodes], earlier | {step})
    return parts


class TargetPass:
    """Applies the rules that a profile asks for. Earlier sets of rules come before later ones."""

    def __init__(
        self,
        name: str,
        description: str,
        rule_sets: Sequence[Rules],
        profile: Profile,
        options: Options,
    ) -> None:
        self.name, self.description = name, description
        self._rule_sets, self._profile, self._options = rule_sets, profile, options

    def _rules_for(self, op: Op) -> list[TargetRule]:
        return [
            rule
            for rules in self._rule_sets
            for rule, is_optional in rules.by_op.get(op, ())
            if not is_optional or self._profile.wants(rule.__name__)
        ]

    def run(self, graph: Graph, log: Log) -> Graph:
        """Makes one sweep over the graph, unless it has no op that a rule is for."""
        is_idle = all(graph.ops.isdisjoint(rules.by_op) for rules in self._rule_sets)
        return graph if is_idle else self._sweep(graph, log, records_refusals=False)

    def _sweep(self, graph: Graph, log: Log, records_refusals: bool) -> Graph:
        rules_for = cast("Callable[[Op], list[Rule]]", cache(self._rules_for))
        new_match = partial(TargetMatch, self._profile, self._options)
        return Sweep(graph, rules_for, log, records_refusals, new_match).run()


class Legalizer(TargetPass):
    """Leaves no Canonical op. A node that it refuses becomes a blocker, so all are reported."""

    def _rules_for(self, op: Op) -> list[TargetRule]:
        return super()._rules_for(op) + [decompose] * op.is_canonical

    def run(self, graph: Graph, log: Log) -> Graph:
        """Makes one sweep, and gives a graph in the format's own dialect."""
        legal = self._sweep(graph, log, records_refusals=True)
        return legal.replace(dialect=self._profile.format.dialects[-1].name)
