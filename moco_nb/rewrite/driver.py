"""Applies rules to a graph in one forward sweep over a worklist, and logs what they do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from moco_nb.canonical import Builder
from moco_nb.errors import MALFORMED, InvalidModel, LimitExceeded, Unsupported
from moco_nb.ir import Graph, Node, Op, TensorType, Value
from moco_nb.ir.arithmetic import running_builder
from moco_nb.ir.graph import needed
from moco_nb.ir.lowering import is_built_in
from moco_nb.ir.sharing import ConstantPool
from moco_nb.rewrite.weights import Weights, weight_uses

Nodes: TypeAlias = tuple[Node, ...]
Replacement: TypeAlias = Value | Sequence[Value] | None
Rule: TypeAlias = Callable[["Match"], Replacement]
"""Gives the values that replace the matched node's outputs, or None to leave it."""

_Found = TypeVar("_Found")
_MOST_GENERATIONS = 500


class Rewrite(NamedTuple):
    """One change that a rule made."""

    rule: str
    removed: Nodes
    added: Nodes
    replaced: tuple[tuple[Value, Value], ...] = ()
    """Each old value with the one that now stands for it."""


class Decision(NamedTuple):
    """What a step chose for a node without rewriting it, or why a rule left the node alone."""

    rule: str
    node: Node
    text: str
    is_declined: bool = False


class Log:
    """Collects one pass's rewrites, its decisions, and its notes to the user.

    A pass that is being replayed stops after `limit` rewrites. `signatures` has the graphs that go
    into the same file, the pass's own included, as they were before the pass.
    """

    def __init__(
        self, weights: Weights | None = None, signatures: Sequence[Graph] = (), limit: int = -1
    ) -> None:
        self.rewrites: list[Rewrite] = []
        self.decisions: list[Decision] = []
        self.notes: list[str] = []
        self.analyses: dict[tuple[Any, ...], Any] = {}
        """What `Match.cached` has computed in this run."""
        self.weights, self.signatures = weights or Weights(), tuple(signatures)
        self.limit = limit
        """The number of rewrites after which a pass that is being replayed stops."""

    @property
    def is_full(self) -> bool:
        """Whether a pass that is being replayed should stop here."""
        return len(self.rewrites) == self.limit


class Match:
    """A node offered to a rule. The nodes before it have been rewritten already.

    `node` is the matched node, and `inputs` and `attrs` are its own.
    """

    __slots__ = ("_builder", "_sweep", "attrs", "inputs", "node")

    def __init__(self, sweep: Sweep, node: Node) -> None:
        self._sweep, self.node, self.inputs, self.attrs = sweep, node, node.inputs, node.attrs
        self._builder: Builder | None = None

    @property
    def b(self) -> Builder:
        """Builds the replacement. Whatever the rule's result does not need is dropped."""
        if self._builder is None:
            self._builder = Builder(self.node.name, self.node.origin)
        return self._builder

    @property
    def output(self) -> Value:
        """The matched node's first output."""
        return self.node.outputs[0]

    @property
    def graph(self) -> Graph:
        """The graph or region as it was when the sweep began."""
        return self._sweep.graph

    @property
    def in_region(self) -> bool:
        """Whether the node is inside a loop or a branch."""
        return self._sweep.in_region

    @property
    def weights(self) -> Weights:
        """How the file will store its weights, and which of them a rule may replace."""
        return self._sweep.log.weights

    def is_shared(self, weight: Value) -> bool:
        """Whether a constant has several users, in any graph, region or signature of the file."""
        key = weight.const and self.weights.pool.weight_key(weight.const)
        return bool(key and self.in_file(weight_uses)[key] > 1)

    def may_replace(self, old: Value, new: Value) -> bool:
        """Whether new weights can stand for old ones without the file having to store both."""
        if not (is_free := self.weights.may_replace(old, new)):
            weights = f"the weights {old.name!r}" if old.name else "the weights"
            self.fail(f"{weights} are shared, and a changed copy for this use would grow the file")
        return is_free

    def cached(self, analyse: Callable[..., _Found], *arguments: Any) -> _Found:
        """`analyse(*arguments)`, computed once for all the matches in this run of the pass."""
        key, cache = (analyse, *arguments), self._sweep.log.analyses
        if key not in cache:
            cache[key] = analyse(*arguments)
        found: _Found = cache[key]
        return found

    def in_file(self, analyse: Callable[[ConstantPool, Sequence[Graph]], _Found]) -> _Found:
        """A cached analysis of all the signatures' graphs, as they were before this pass."""
        return self.cached(analyse, self.weights.pool, self._sweep.log.signatures)

    def uses(self, value: Value) -> int:
        """How many operands and graph outputs are this value."""
        return self._sweep.uses.get(value, 0)

    def producer(self, value: Value | int, *ops: Op) -> Node | None:
        """The node that makes a value, or the input of this index, if its op is among `ops`."""
        node = self._sweep.producers.get(self.inputs[value] if isinstance(value, int) else value)
        return node if node and (not ops or node.op in ops) else None

    def sole_producer(self, value: Value | int, *ops: Op) -> Node | None:
        """Like `producer`, but only if nothing else uses the value, as operator fusion requires."""
        operand = self.inputs[value] if isinstance(value, int) else value
        return self.producer(operand, *ops) if self._sweep.uses.get(operand) == 1 else None

    def fusable_producer(self, value: Value | int, *ops: Op) -> Node | None:
        """Like `sole_producer`, but if other users are what is in the way, it tells `fail` so."""
        if (node := self.producer(value, *ops)) and not self.sole_producer(value):
            return self.fail(f"the output of {node.op.name} {node.name!r} has other users")
        return node

    def canonical_producer(self, value: Value) -> Node | None:
        """Like `producer`, but gives the Canonical node that a target's own op stands for."""
        node = self._sweep.producers.get(value)
        is_targets = node and not node.op.is_canonical
        return self._sweep.stands_for.get(value, node) if is_targets else node

    def become(self, op: Op, *inputs: Value | None, **attrs: Any) -> tuple[Value, ...]:
        """Emits a node of another op, with the matched node's output types and regions."""
        types = [value.type for value in self.node.outputs]
        return self.b.emit_typed(op, inputs, attrs, types, self.node.regions)

    def redo(self, *first_inputs: Value | None, **changes: Any) -> Value:
        """Emits the matched node again, with its first inputs and some attributes changed."""
        return self.b.redo(self.node, *first_inputs, **changes)

    def fail(self, reason: str) -> _Found | None:
        """Declines with a reason that `Result.trace` shows, as in `return m.fail("...")`.

        It always returns None. The reason is dropped if a later rewrite fuses or removes the node.
        """
        declined = Decision(self._sweep.rule.__name__, self.node, reason, is_declined=True)
        self._sweep.log.decisions.append(declined)
        return None

    def note(self, text: str) -> None:
        """Tells the user, in the result's summary, of a change that the target forces."""
        self._sweep.log.notes.append(text)


class Sweep:
    """One pass over one graph or region. It keeps producers and use counts up to date.

    With `records_refusals`, a rule that raises Unsupported makes its node a blocker. Without it,
    such a rule declines for that reason. `new_match` may be a subclass of Match.
    """

    def __init__(
        self,
        graph: Graph,
        rules_for: Callable[[Op], Sequence[Rule]],
        log: Log,
        records_refusals: bool = False,
        new_match: Callable[[Sweep, Node], Match] = Match,
        in_region: bool = False,
    ) -> None:
        self.graph, self.log, self._new_match, self.in_region = graph, log, new_match, in_region
        self.producers: Mapping[Value, Node] = graph.producers
        self.uses: Mapping[Value, int] = graph.use_counts
        self.stands_for: dict[Value, Node] = {}
        """For each value that a rewrite made, the node whose output it replaced."""
        self._rules_for, self._records_refusals = rules_for, records_refusals
        self._replaced: dict[Value, Value] = {}
        self._dead: set[Node] = set()
        self._pending: list[Node] = []
        self._generations: dict[tuple[Value, ...], int] = {}
        self._changed = False
        self.rule: Rule
        """The rule that is being tried."""
        self._match: Match

    def run(self) -> Graph:
        """The rewritten graph. Meanwhile, the operators of values emit into the current match."""
        outer = running_builder.set(lambda: self._match.b)
        try:
            return self._rewritten()
        finally:
            running_builder.reset(outer)
            vars(self).pop("_match", None)  # It refers to this sweep, which would make a cycle.

    def _rewritten(self) -> Graph:
        graph, replaced, dead = self.graph, self._replaced, self._dead
        rules_for, rewrites, limit = cache(self._rules_for), self.log.rewrites, self.log.limit
        pending = self._pending = list(reversed(graph.nodes))
        done = []
        while pending:
            node = pending.pop()
            if node in dead:
                continue
            if replaced and not replaced.keys().isdisjoint(node.inputs):
                before, inputs = node.inputs, tuple(map(self._resolve, node.inputs))
                node = self._update(node, inputs=inputs, lowered=None)
                has_learnt = node.op.is_canonical and any(map(_says_more, inputs, before))
                if has_learnt and self._reinfer(node):
                    continue
            if node.regions:
                node = self._sweep_regions(node)
            if (rules := rules_for(node.op)) and len(rewrites) != limit:
                node = self._try(node, rules)
            done.append(node)
        if not self._changed:
            return graph
        nodes = [node for node in done if node not in dead]
        return graph.replace(nodes=nodes, outputs=map(self._resolve, graph.outputs))

    def _indexes(self) -> tuple[dict[Value, Node], dict[Value, int]]:
        """The producers and use counts, copied from the graph's own on the first change."""
        if not self._changed:
            self._changed = True
            self.producers, self.uses = dict(self.producers), dict(self.uses)
        return self.producers, self.uses  # type: ignore[return-value]

    def _resolve(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _update(self, node: Node, **changes: Any) -> Node:
        node = node.replace(**changes)
        producers, _ = self._indexes()
        producers |= dict.fromkeys(node.outputs, node)
        return node

    def _reinfer(self, node: Node) -> bool:
        """Replaces the node if its new inputs tell more about its outputs. Says whether it did."""
        match = self._match = Match(self, node)
        try:
            outputs = match.b.copy(node, node.inputs)
        except InvalidModel as error:
            raise _invalid(node, "its operands do not fit", error) from error
        if tells_more := any(map(_says_more, outputs, node.outputs)):
            self._commit(match, outputs)
        return tells_more

    def _sweep_regions(self, node: Node) -> Node:
        settings = self._rules_for, self.log, self._records_refusals, self._new_match
        swept = node.map_regions(lambda region: Sweep(region, *settings, True).run())
        return node if swept is node else self._update(node, regions=swept.regions)

    def _try(self, node: Node, rules: Sequence[Rule]) -> Node:
        if isinstance(node.blocker, InvalidModel):
            return node  # Rules may assume that a node is well formed.
        match = self._match = self._new_match(self, node)
        for rule in rules:
            self.rule, match._builder = rule, None
            try:
                result = rule(match)
            except Unsupported as error:
                if self._records_refusals:
                    return self._update(node, blocker=copy(error))
                match.fail(str(error))
                continue
            except Exception as error:
                # A damaged model can cause the MALFORMED errors. Any other is a bug in the rule.
                blamed = (InvalidModel, *MALFORMED) if is_built_in(rule) else InvalidModel
                if isinstance(error, blamed):
                    raise _invalid(node, f"{rule.__name__} failed on it", error) from error
                error.add_note(f"This arose in the rule {rule.__name__}, at {node}.")
                raise
            if result is not None:
                self._apply(match, (result,) if isinstance(result, Value) else tuple(result))
                break
        return node

    def _apply(self, match: Match, results: tuple[Value, ...]) -> None:
        """Commits and logs a rule's results. It stops rules that keep rewriting their own."""
        node, name = match.node, self.rule.__name__
        try:
            removed, added = self._commit(match, results)
        except InvalidModel as error:
            raise InvalidModel(f"{name} rewrote {node} wrongly: {error}") from None
        if (generation := self._generations.pop(node.outputs, 0) + 1) > _MOST_GENERATIONS:
            raise LimitExceeded(
                f"Node {node.name!r} ({node.op.name} giving {node.output.type}) is rewritten "
                f"without end, last by the rule {name!r}."
            )
        self._generations |= {new.outputs: generation for new in added}
        self.log.rewrites.append(Rewrite(name, removed, added, tuple(zip(node.outputs, results))))

    def _commit(self, match: Match, results: Sequence[Value]) -> tuple[Nodes, Nodes]:
        """Puts the results in place of the matched outputs. Gives the removed and added nodes."""
        root, (producers, uses) = match.node, self._indexes()
        if len(results) != len(root.outputs):
            raise InvalidModel(f"it gave {len(results)} values for {len(root.outputs)} outputs")
        built = match._builder.nodes if match._builder else []
        if built and built[-1].outputs == results and _takes_over(built[-1], root):
            built[-1].outputs = results = root.outputs  # Their readers then need no update.
        fresh = {value for node in built for value in node.outputs}
        live = [new for old, new in zip(root.outputs, results) if uses.get(old)]
        added = needed([n for n in built if not all(v.const for v in n.outputs)], live)
        for node in added:
            producers |= dict.fromkeys(node.outputs, node)
            for value in node.inputs:
                uses[value] = uses.get(value, 0) + 1
        for old, new in zip(root.outputs, results):
            if new is old:
                self.stands_for[old] = root
                if producers[old] is root:
                    del producers[old]  # It is unused or a constant, so it needs no node.
                continue
            merged = old.type if new.type is old.type else _merged(old, new)
            if new in fresh or (new.const and not new.name and new not in uses):
                fresh.discard(new)
                self.stands_for[new] = root
                new.name, new.type = old.name, merged
                if new.const:
                    new.origin = (new.origin, root.origin)
                elif new.elements is None:
                    new.elements = old.elements
            self._replaced[old] = new
            uses[new] = uses.get(new, 0) + uses.pop(old, 0)
        removed = self._remove(root)
        origin = tuple([node.origin for node in removed]) if len(removed) > 1 else root.origin
        for node in added:
            node.origin = origin if node.origin is root.origin else (node.origin, origin)
            node.note, node.role = node.note or root.note, node.role or root.role
        self._pending.extend(reversed(added))
        return removed, tuple(added)

    def _remove(self, root: Node) -> Nodes:
        """Drops a node and all that only it needed; gives them earliest first."""
        producers, uses = self._indexes()
        removed = [root]
        self._dead.add(root)
        for node in removed:
            for value in node.inputs:
                uses[value] -= 1
                if uses[value] or not (producer := producers.get(value)):
                    continue
                if producer not in self._dead and not any(map(uses.get, producer.outputs)):
                    self._dead.add(producer)
                    removed.append(producer)
        return tuple(reversed(removed))


def _invalid(node: Node, what: str, error: Exception) -> InvalidModel:
    return InvalidModel(f"Node {node.name!r} ({node.op.name}): {what} ({error}).")


def _takes_over(new: Node, old: Node) -> bool:
    """Whether a target's operator gives just what the node that it replaces gave."""
    is_alike = len(old.outputs) == 1 and new.outputs[0].type is old.outputs[0].type
    return is_alike and not new.op.is_canonical and not old.outputs[0].const


def _merged(old: Value, new: Value) -> TensorType:
    """The new value's type, keeping the old symbols, which later nodes' types refer to."""
    merged = old.type.merge(new.type)
    merged.quantization = new.type.quantization or old.type.quantization
    return merged


def _says_more(new: Value | None, old: Value | None) -> bool:
    """Whether `new` is a constant where `old` was not, or has a better known shape."""
    if new is old or new is None or old is None:
        return False
    if new.const and not old.const:
        return True
    return new.type.shape != old.type.shape and new.type.knowledge > old.type.knowledge
