"""What differs between two graphs, such as two stages of one conversion."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from moco_nb.errors import UsageError, counted
from moco_nb.ir import Graph, Model, Node, Value
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.graph import source_names
from moco_nb.ir.names import bare
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.facts import facts_of
from moco_nb.notebook.formatting import dotted, shortened_name
from moco_nb.notebook.outline import MOST_UNGROUPED, Level, Outline, leaves
from moco_nb.notebook.overview import (
    Overview,
    joined,
    kind_of,
    op_counts,
    other_signatures,
    title_of,
)
from moco_nb.notebook.picture import PAGE_WIDTH, Picture, page
from moco_nb.notebook.scene import draw_level
from moco_nb.notebook.signatures import UNKEYED, graphs_of, where_found
from moco_nb.notebook.style import AMBER, GREEN, HEADING, RED, Drawing
from moco_nb.notebook.tracing import descends

if TYPE_CHECKING:
    from pandas import DataFrame

_COLORS = {"removed": RED, "added": GREEN, "changed": AMBER}
_Comparison: TypeAlias = Callable[[Value, Value], bool]
_MOST_UNFOLDED = 12
_PANEL_GAP = 44


def _tensor_name(node: Node) -> Hashable:
    return node.outputs and bare(node.output.name)


def _first_source(node: Node) -> Hashable:
    sources = node.sources
    return (sources[0], all(value.const for value in node.outputs)) if sources else None


# The ways to pair a node before with one after, surest first: by what they have in common, the keys
# of which they must also share one.
_IDENTITIES: Mapping[str, Sequence[Callable[[Node], Hashable]]] = {
    "op": (attrgetter("outputs"), _tensor_name, _first_source),
    "family": (attrgetter("outputs"), _first_source),
    "": (attrgetter("outputs"), _first_source, _tensor_name),
}


class Changes:
    """Pairs the nodes of two graphs, and lists those that were removed, added and changed."""

    def __init__(self, before: Graph, after: Graph, is_same_constant: _Comparison) -> None:
        self.graphs = before, after
        self.removed, self.added = dict.fromkeys(before.walk()), dict.fromkeys(after.walk())
        """The nodes that have no partner, in order."""
        self._partner: dict[Node, Node] = {}
        for common, identities in _IDENTITIES.items():
            for identity in identities:
                self._match(identity, common)
        pairs = [(old, self._partner[old]) for old in before.walk() if old in self._partner]
        self.changed = [(*p, what) for p in pairs if (what := _difference(*p, is_same_constant))]
        """Each node before and after, with what differs."""

    def _match(self, identity: Callable[[Node], Hashable], common: str) -> None:
        def kind(node: Node, side: int) -> Hashable:
            if common == "family":
                return facts_of(self.graphs[side]).of[node].family
            return common and node.op

        candidates: dict[Hashable, deque[Node]] = defaultdict(deque)
        for node in self.added:
            candidates[identity(node), kind(node, 1)].append(node)
        for node in list(self.removed):
            if (key := identity(node)) and (alike := candidates[key, kind(node, 0)]):
                partner = self._partner[node] = alike.popleft()
                del self.removed[node], self.added[partner]

    def marks(self, side: int) -> dict[Node, Mark]:
        """The marks for one side: 0 is the graph before, and 1 the graph after."""
        what, nodes = ("added", self.added) if side else ("removed", self.removed)
        kinds = dict.fromkeys(nodes, what) | {pair[:2][side]: "changed" for pair in self.changed}
        return {node: Mark(_COLORS[kind], kind) for node, kind in kinds.items()}

    def levels(self, depth: int, around: str | None = None) -> list[Level]:
        """What to draw of each graph: what is near `around` or a small change, or else all."""
        return self._near_changes(depth) if around is None else self._near_name(around, depth)

    def _near_changes(self, depth: int) -> list[Level]:
        marked = [list(self.marks(side)) for side in (0, 1)]
        unfolded = marked if sum(map(len, marked)) <= _MOST_UNFOLDED else [[], []]
        outlines = list(map(Outline, self.graphs, unfolded))
        centres = [outline.items_of(nodes) for outline, nodes in zip(outlines, marked)]
        size = max(len(outline.root.nodes()) for outline in outlines)
        if not 0 < max(map(len, centres)) <= min(size // 6, MOST_UNGROUPED // 2):
            return [outline.top for outline in outlines]
        # Where a node only went away, the other side shows the place where it was.
        partners = self._partner, {new: old for old, new in self._partner.items()}
        nearby = [outline.near(centre, depth).items for outline, centre in zip(outlines, centres)]
        for side, other in ((0, 1), (1, 0)):
            nodes = [partners[other].get(node) for item in nearby[other] for node in item.nodes()]
            centres[side] = list(leaves(nearby[side]))
            centres[side] += outlines[side].items_of(filter(None, nodes))
        return [outline.near(centre, 0) for outline, centre in zip(outlines, centres)]

    def _near_name(self, name: str, depth: int) -> list[Level]:
        """What to draw of each graph for one group or node, which either graph may have."""
        outlines = list(map(Outline, self.graphs))
        found = outlines[0].group_or_node(name) or outlines[1].group_or_node(name)
        nodes = [node for item in found or outlines[0].find(name) for node in item.nodes()]
        sources = {source for node in nodes for source in node.sources}
        kin = [[node for node in o.facts.of if descends(node, sources)] for o in outlines]
        return [o.near(o.items_of(nodes), depth) for o, nodes in zip(outlines, kin)]

    def overview(self) -> Overview:
        """A header that counts the changes, and names their ops."""
        before, after = self.graphs
        changed = [new for _, new, _ in self.changed]
        lists = dict(zip(_COLORS, (list(self.removed), list(self.added), changed)))
        figures = [(f"{len(nodes):,}", what) for what, nodes in lists.items()]
        lines = [(what, op_counts(nodes)) for what, nodes in lists.items() if nodes]
        return Overview(title_of(after), f"{kind_of(before)} → {kind_of(after)}", figures, lines)

    def records(self) -> Iterator[tuple[str, ...]]:
        """The rows of `Diff.table`."""
        yield from (("removed", node.name, str(node.op), "", "") for node in self.removed)
        yield from (("added", node.name, "", str(node.op), "") for node in self.added)
        yield from (("changed", b.name, str(a.op), str(b.op), what) for a, b, what in self.changed)


def _types(values: Sequence[Value | None]) -> list[object]:
    return [v and (v.type.dtype, plain_shape(v.type.shape), v.type.quantization) for v in values]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or repr(one) == repr(other)


def _has_same_data(one: Value, other: Value) -> bool:
    a, b = one.array, other.array
    return bool(((a == b) | ((a != a) & (b != b))).all())


def has_same_derivation(one: Value, other: Value) -> bool:
    """Within one conversion, tells whether two constants are the same without computing them."""
    assert one.const and other.const
    if not one.const.steps and not other.const.steps:
        return _has_same_data(one, other)
    is_as_long = one.const.steps == other.const.steps
    return is_as_long and source_names(one.origin) == source_names(other.origin)


def _difference(old: Node, new: Node, is_same_constant: _Comparison) -> str:
    """Lists what differs between two paired nodes. It is empty if nothing does."""
    if old is new:
        return ""
    if old.op is not new.op:
        return "op"
    keys = sorted(old.attrs.keys() | new.attrs.keys())
    found = [key for key in keys if not _is_same(old.attrs.get(key), new.attrs.get(key))]
    constants = [(a, b) for a, b in zip(old.inputs, new.inputs) if a and b and a.const and b.const]
    if _types(old.inputs) != _types(new.inputs):
        found.append("input types")
    elif not all(a.const is b.const or is_same_constant(a, b) for a, b in constants):
        found.append("constants")
    if _types(old.outputs) != _types(new.outputs):
        found.append("output types")
    if new.note != old.note:
        found.append("note")
    return ", ".join(found)


def diff(
    before: Graph | Model,
    after: Graph | Model,
    *,
    around: str | None = None,
    depth: int = 1,
    theme: str | None = None,
) -> Diff:
    """Draws two graphs side by side, marking the nodes that were removed, added and changed.

    Of large graphs that differ little, it draws what is within `depth` edges of the changes.
    `around` narrows it to one group or node, and what that became. The signatures of two models
    are paired by key, and one that only one of them has counts as removed or added.
    """
    if not (isinstance(before, Graph | Model) and isinstance(after, Graph | Model)):
        raise UsageError(
            "diff takes two graphs or models, such as moco_nb.load(path) and result.graph or "
            "result.model."
        )
    changes = {key: Changes(a, b, _has_same_data) for key, (a, b) in _pairs(before, after).items()}
    return Diff(changes, around, depth, theme)


def _pairs(*sides: Graph | Model) -> dict[str, list[Graph]]:
    """The two graphs of each signature. An empty graph stands in for one that a side lacks."""
    if all(len(graphs_of(side)) == 1 for side in sides):
        return {UNKEYED: [graph for side in sides for graph in graphs_of(side).values()]}
    models = list(map(Model.of, sides))
    empty = [m.graph.replace(inputs=(), nodes=(), outputs=(), output_names=()) for m in models]
    keys = [key for model in models for key in model.signatures]
    return {key: [m.signatures.get(key, none) for m, none in zip(models, empty)] for key in keys}


class Diff(Picture):
    """Two graphs side by side for each signature, with the changes marked."""

    def __init__(
        self, changes: Mapping[str, Changes], around: str | None, depth: int, theme: str | None
    ) -> None:
        self._changes = changes
        levels = where_found(changes, lambda each: each.levels(depth, around))
        if any(changes):
            counts = Counter(record[0] for each in changes.values() for record in each.records())
            totals = [(f"{counts[what]:,}", what) for what in _COLORS]
            overview = joined({key: each.overview() for key, each in changes.items()}, totals)
        else:
            others = max(map(other_signatures, changes[UNKEYED].graphs), key=bool)
            overview = changes[UNKEYED].overview().with_line("signature", others)
        if around is not None:
            overview = overview.with_line("showing", f"around {shortened_name(around, 80)}")
        drawings = {key: _side_by_side(changes[key], pair) for key, pair in levels.items()}
        kinds = {item.kind for pair in levels.values() for level in pair for item in level.items}
        hint = "Give a group's or a node's name as around= to see it closely." * ("group" in kinds)
        super().__init__(page(overview, drawings, _COLORS, hint, theme), str(overview))

    def table(self) -> DataFrame:
        """A row for each node that was removed, added or changed."""
        from moco_nb.notebook.tables import frame

        records = {key: changes.records() for key, changes in self._changes.items()}
        return frame(records, ("change", "name", "op_before", "op_after", "what"))


def _side_by_side(changes: Changes, levels: Sequence[Level]) -> Drawing:
    left, right = map(_panel, ("before", "after"), levels, map(changes.marks, (0, 1)))
    half, height = max(left.width, right.width), max(left.height, right.height)
    svg = f'<path class="rule" d="M{half + _PANEL_GAP // 2}.5 0v{height}"/>'
    for x, panel in ((0, left), (half + _PANEL_GAP, right)):
        svg += panel.at(x + (half - panel.width) // 2, 0)
    return Drawing(2 * half + _PANEL_GAP, height, svg)


def _panel(title: str, level: Level, marks: Mapping[Node, Mark]) -> Drawing:
    drawing = draw_level(level, marks, (PAGE_WIDTH - _PANEL_GAP) // 2)
    caption = dotted(title, counted(len(level.outline.facts.of), "node"))
    width = max(drawing.width, HEADING.width(caption))
    svg = HEADING.text(width / 2, 8, caption, "muted", "middle")
    return Drawing(width, drawing.height + 26, svg + drawing.at((width - drawing.width) / 2, 26))
