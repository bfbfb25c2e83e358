"""A graph as a tree of items, with its constant subgraphs folded into their consumers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from moco_nb.errors import UsageError, suggestion
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.names import spellings
from moco_nb.notebook.facts import facts_of, region_names
from moco_nb.notebook.formatting import counted
from moco_nb.notebook.items import Grouper, Item, boundary

_MOST_UNGROUPED_INPUTS = 12
"""The same limit holds for outputs."""
_MOST_STUBS = 5


class Level(NamedTuple):
    """The items of an outline that are drawn side by side. Groups among them are drawn closed."""

    outline: Outline
    items: Sequence[Item]

    def families(self) -> set[str]:
        """The families of all the nodes in it."""
        return {self.outline.facts.of[node].family for item in self.items for node in item.nodes()}

    def regions(self) -> list[Item]:
        """The If and While regions in it, at any depth."""
        owners = [inner for item in self.items for inner in item.walk() if inner.node]
        return [region for owner in owners for region in owner.children]


class Outline:
    """The tree of one graph's items, in which they can be looked up by name."""

    def __init__(self, graph: Graph, unfolded: Iterable[Node] = (), groups: bool = True) -> None:
        """`unfolded` are nodes to draw even if they are constant."""
        self.graph, self.facts = graph, facts_of(graph)
        self.uses: Counter[Value] = Counter()
        self._groups, self._unfolded = groups, set(unfolded)
        self._grouper = Grouper(self.uses)
        self._leaves: list[Item] = []
        self.root = Item("group", graph.name, children=self._items_in(graph))
        self.top = Level(self, self.root.children)
        """The outermost level, which shows the whole graph."""

    def _items_in(self, graph: Graph) -> list[Item]:
        facts = self.facts.of
        shown = [n for n in graph.nodes if not facts[n].is_constant or n in self._unfolded]
        nodes = shown or graph.nodes
        edges = set(graph.inputs).union(*[node.outputs for node in nodes])
        items = []
        for index, value in enumerate(graph.inputs):
            items.append(Item("input", value.name or f"argument {index}", (), [value], value=value))
        items += [self._node_item(node, edges) for node in nodes]
        for index, (name, value) in enumerate(zip(graph.output_names, graph.outputs)):
            items.append(Item("output", name or f"result {index}", [*edges & {value}], value=value))
        self.uses.update(value for item in items for value in item.reads)
        self._leaves += items
        return self._nested(items)

    def _node_item(self, node: Node, edges: set[Value]) -> Item:
        """An operand that is not among `edges` is listed on the card instead."""
        reads = [value for value in dict.fromkeys(node.inputs) if value in edges]
        regions = [
            Item("group", f"{node.name}/{name}", children=self._items_in(region), title=name)
            for name, region in zip(region_names(node), node.regions)
        ]
        return Item("node", _name(node), reads, node.outputs, regions, node=node)

    def _nested(self, items: Sequence[Item]) -> list[Item]:
        if not self._groups:
            return list(items)
        level = []
        for kind in ("input", "node", "output"):
            alike = [item for item in items if item.kind == kind]
            nested = self._grouper.nest(alike)
            is_crowd = kind != "node" and len(alike) > _MOST_UNGROUPED_INPUTS
            level += [self._grouper.group(f"{kind}s", nested)] if is_crowd else nested
        return level

    def with_stubs(self, items: Sequence[Item]) -> list[Item]:
        """The items, between stubs for the tensors that enter and leave them."""
        entering, leaving = boundary(items, self.uses)
        above = [Item("stub", name, writes=values) for name, values in _stubs(entering)]
        below = [Item("stub", name, reads=values) for name, values in _stubs(leaving)]
        return [*above, *items, *below]

    def near(self, centre: Iterable[Item], depth: int) -> Level:
        """The items within `depth` edges of these, grouped if they are many."""
        if not isinstance(depth, int) or depth < 0:
            raise UsageError(f"depth= is a whole number from 0 up, not {depth!r}.")
        writers = {value: item for item in self._leaves for value in item.writes}
        neighbours: dict[Item, list[Item]] = {item: [] for item in self._leaves}
        for item in self._leaves:
            for value in item.reads:
                neighbours[item].append(writers[value])
                neighbours[writers[value]].append(item)
        found = frontier = set(centre)
        while depth > 0 and frontier:
            frontier = {other for item in frontier for other in neighbours[item]} - found
            found, depth = found | frontier, depth - 1
        return Level(self, self._nested([item for item in self._leaves if item in found]))

    def items_of(self, nodes: Iterable[Node]) -> list[Item]:
        """The items of those of these nodes that are drawn."""
        wanted = set(nodes)
        return [item for item in self._leaves if item.node in wanted]

    def named(self, name: str) -> list[Item]:
        """The nodes, inputs and outputs of this name, or that write a tensor of this name."""
        return self._matching(name, lambda item: (item, item.node, *item.writes))

    def users(self, name: str) -> list[Item]:
        """The nodes that read a tensor of this name."""
        return self._matching(name, lambda item: item.node.inputs if item.node else ())

    def _matching(self, name: str, parts: Callable[[Item], Iterable[Any]]) -> list[Item]:
        names = checked_spellings(name)
        return [item for item in self._leaves if any(p and p.name in names for p in parts(item))]

    def _in_scope(self, name: str) -> list[Item]:
        """The items in a name scope, which a graph has even if it is too small to be grouped."""
        return [item for item in self._leaves if item.name.startswith(f"{name.rstrip('/')}/")]

    def find(self, name: str) -> list[Item]:
        """The items that a name means: a node, a constant's users, a scope, or a name's end."""
        found = self.named(name) or self.users(name) or self._in_scope(name)
        ending = name.removeprefix("…")
        if found := found or [item for item in self._leaves if item.name.endswith(ending)][:1]:
            return found
        names = [item.name for item in self._leaves]
        raise UsageError(f"There is no node or tensor named {name!r}.{suggestion(name, names)}")

    def _groups_named(self, name: str) -> list[Item]:
        names, groups = checked_spellings(name), _groups_in(self.root.children)
        exact = [group for group in groups if names & {group.name, group.title, group.heading}]
        return exact or [group for group in groups if group.name.endswith(name.removeprefix("…"))]

    def group_or_node(self, name: str) -> list[Item]:
        """The group of this name, or else the nodes of that name or in that scope."""
        return self._groups_named(name)[:1] or self.named(name) or self._in_scope(name)

    def group_named(self, name: str) -> Item:
        """The outermost group or region whose name is `name`, or else ends with it."""
        if found := self._groups_named(name):
            return found[0]
        if scope := self._in_scope(name):
            return Item("group", name, children=self._nested(scope))
        titles = [group.heading for group in _groups_in(self.root.children)]
        raise UsageError(f"There is no group or region named {name!r}.{suggestion(name, titles)}")


def _groups_in(items: Sequence[Item]) -> list[Item]:
    """The groups and the nodes that have regions, outermost first."""
    groups = [item for item in items if item.children]
    return groups and groups + _groups_in([child for group in groups for child in group.children])


def _name(node: Node) -> str:
    """A fused node goes by the last of its sources, as its tensor does in the table."""
    tensor = node.output.name if node.outputs else ""
    is_renamed = tensor != node.name and len(node.sources) > 1 and tensor in node.sources
    return tensor if is_renamed or not node.name else node.name


def checked_spellings(name: str) -> set[str]:
    """The spellings of a name that a user gave."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"Give the name of a node or a tensor, not {name!r}.")
    return set(spellings(name))


def _stubs(values: Sequence[Value]) -> list[tuple[str, Sequence[Value]]]:
    if len(values) > _MOST_STUBS:
        return [(counted(len(values), "tensor"), values)]
    return [(value.name or "…", [value]) for value in values]
