"""What differs between two graphs, such as two stages of one conversion."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.graph import source_names
from moco_nb.ir.names import bare
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.facts import facts_of
from moco_nb.notebook.grouping import MOST_UNGROUPED
from moco_nb.notebook.items import Item, leaves
from moco_nb.notebook.lineage import descends
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import Overview, kind_of, op_counts, title_of
from moco_nb.notebook.picture import PAGE_WIDTH, Drawing, Picture, page
from moco_nb.notebook.scene import scene
from moco_nb.notebook.style import AMBER, GREEN, HEADING, RED
from moco_nb.notebook.words import counted, dotted, shortened, shortened_name

if TYPE_CHECKING:
    from pandas import DataFrame

MARKS = {
    "removed": Mark(RED, "removed"),
    "added": Mark(GREEN, "added"),
    "changed": Mark(AMBER, "changed"),
}
_Comparison: TypeAlias = Callable[[Value, Value], bool]
_MOST_UNFOLDED = 12
_PANEL_GAP = 44


def _tensors(node: Node) -> Hashable:
    return node.outputs


def _tensor_name(node: Node) -> Hashable:
    return node.outputs and bare(node.output.name)


def _first_source(node: Node) -> Hashable:
    sources = node.sources
    return (sources[0], all(value.const for value in node.outputs)) if sources else None


# What makes two nodes the same node, surest first, and what else they must have in common.
_IDENTITIES: Sequence[tuple[Callable[[Node], Hashable], str]] = (
    (_tensors, "op"),
    (_tensor_name, "op"),
    (_first_source, "op"),
    (_tensors, "family"),
    (_first_source, "family"),
    (_tensors, ""),
    (_first_source, ""),
    (_tensor_name, ""),
)


class Changes:
    def __init__(self, before: Graph, after: Graph, is_same_constant: _Comparison) -> None:
        self.graphs = before, after
        self.removed, self.added = list(before.walk()), list(after.walk())
        self.changed: list[tuple[Node, Node, str]] = []
        """Each node before and after, with what differs."""
        self._partner: dict[Node, Node] = {}
        for identity in _IDENTITIES:
            self._match(*identity)
        for old in before.walk():
            if (new := self._partner.get(old)) and (
                what := _difference(old, new, is_same_constant)
            ):
                self.changed.append((old, new, what))

    def _match(self, identity: Callable[[Node], Hashable], common: str) -> None:
        def kind(node: Node, side: int) -> Hashable:
            if common == "family":
                return facts_of(self.graphs[side]).of[node].family
            return common and node.op

        candidates: dict[Hashable, deque[Node]] = defaultdict(deque)
        for node in self.added:
            candidates[identity(node), kind(node, 1)].append(node)
        for node in self.removed:
            if (key := identity(node)) and (alike := candidates[key, kind(node, 0)]):
                self._partner[node] = alike.popleft()
        matched = set(self._partner.values())
        self.removed = [node for node in self.removed if node not in self._partner]
        self.added = [node for node in self.added if node not in matched]

    def marks(self, side: int) -> dict[Node, Mark]:
        """For the graph before, which is side 0, or after."""
        own = dict.fromkeys(*[(self.removed, MARKS["removed"]), (self.added, MARKS["added"])][side])
        return own | {(old, new)[side]: MARKS["changed"] for old, new, _ in self.changed}

    def levels(self, depth: int) -> list[tuple[Outline, Sequence[Item]]]:
        """What to draw of each graph: the surroundings of a small change, or else the whole."""
        marked = [list(self.marks(side)) for side in (0, 1)]
        unfolds = sum(map(len, marked)) <= _MOST_UNFOLDED
        outlines = [
            Outline(graph, unfolded=nodes if unfolds else ())
            for graph, nodes in zip(self.graphs, marked)
        ]
        wholes: list[tuple[Outline, Sequence[Item]]] = [(o, o.root.children) for o in outlines]
        centres = [outline.items_of(nodes) for outline, nodes in zip(outlines, marked)]
        size = max(len(outline.root.nodes()) for outline in outlines)
        if not 0 < max(map(len, centres)) <= min(size // 6, MOST_UNGROUPED // 2):
            return wholes
        # Where a node only went away, the other side shows the place where it was.
        partners = self._partner, {new: old for old, new in self._partner.items()}
        nearby = [outline.near(centre, depth) for outline, centre in zip(outlines, centres)]
        for side, other in ((0, 1), (1, 0)):
            nodes = [partners[other].get(node) for item in nearby[other] for node in item.nodes()]
            centres[side] = list(leaves(nearby[side]))
            centres[side] += outlines[side].items_of(filter(None, nodes))
        return [(outline, outline.near(centre, 0)) for outline, centre in zip(outlines, centres)]

    def levels_about(self, name: str, depth: int) -> list[tuple[Outline, Sequence[Item]]]:
        """What to draw of each graph for one group or node, which either graph may have."""
        outlines = list(map(Outline, self.graphs))
        found = outlines[0].group_or_node(name) or outlines[1].group_or_node(name)
        nodes = [node for item in found or outlines[0].find(name) for node in item.nodes()]
        sources = {source for node in nodes for source in node.sources}
        kin = [[node for node in o.facts.of if descends(node, sources)] for o in outlines]
        return [(o, o.near(o.items_of(nodes), depth)) for o, nodes in zip(outlines, kin)]

    def figures(self) -> list[tuple[str, str]]:
        counts = len(self.removed), len(self.added), len(self.changed)
        return [(f"{count:,}", what) for count, what in zip(counts, MARKS)]


def _type(value: Value | None) -> object:
    type_ = value and value.type
    return type_ and (type_.dtype, plain_shape(type_.shape), type_.quantization)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or repr(one) == repr(other)


def _has_same_data(one: Value, other: Value) -> bool:
    a, b = one.array, other.array
    return bool(((a == b) | ((a != a) & (b != b))).all())


def has_same_recipe(one: Value, other: Value) -> bool:
    """Within one conversion, tells whether two constants are the same without computing them."""
    assert one.const and other.const
    if not one.const.steps and not other.const.steps:
        return _has_same_data(one, other)
    is_as_long = one.const.steps == other.const.steps
    return is_as_long and source_names(one.origin) == source_names(other.origin)


def _difference(old: Node, new: Node, is_same_constant: _Comparison) -> str:
    if old is new:
        return ""
    if old.op is not new.op:
        return "op"
    keys = sorted(old.attrs.keys() | new.attrs.keys())
    found = [key for key in keys if not _is_same(old.attrs.get(key), new.attrs.get(key))]
    if list(map(_type, old.inputs)) != list(map(_type, new.inputs)):
        found.append("input types")
    elif not all(
        a.const is b.const or is_same_constant(a, b)
        for a, b in zip(old.inputs, new.inputs)
        if a and a.const and b.const
    ):
        found.append("constants")
    if list(map(_type, old.outputs)) != list(map(_type, new.outputs)):
        found.append("output types")
    if new.note != old.note:
        found.append("note")
    return ", ".join(found)


class Diff(Picture):
    """Two graphs side by side, with the removed, added and changed nodes marked."""

    def __init__(
        self, before: Graph, after: Graph, around: str | None, depth: int, theme: str | None
    ) -> None:
        changes = self._changes = Changes(before, after, _has_same_data)
        levels = changes.levels(depth) if around is None else changes.levels_about(around, depth)
        panels = [
            _panel(title, outline, level, changes.marks(side))
            for side, (title, (outline, level)) in enumerate(zip(("before", "after"), levels))
        ]
        half, height = (max(sizes) for sizes in list(zip(*panels))[:2])
        svg = f'<path class="rule" d="M{half + _PANEL_GAP // 2}.5 0v{height}"/>'
        for x, panel in zip((0, half + _PANEL_GAP), panels):
            svg += panel.at(x + (half - panel.width) // 2, 0)
        lists = changes.removed, changes.added, [new for _, new, _ in changes.changed]
        lines = [(what, op_counts(nodes)) for what, nodes in zip(MARKS, lists) if nodes]
        if around is not None:
            lines.append(("showing", f"around {shortened_name(around, 80)}"))
        overview = Overview(
            title_of(after),
            shortened(f"{kind_of(before)} → {kind_of(after)}", 80),
            changes.figures(),
            lines,
            [],
        )
        legend = [(what, mark.color) for what, mark in MARKS.items()]
        is_grouped = any(item.kind == "group" for _, level in levels for item in level)
        hint = "Give a group's or a node's name as around= to see it closely." * is_grouped
        drawing = Drawing(2 * half + _PANEL_GAP, height, svg)
        super().__init__(page(drawing, overview, legend, hint, theme), str(overview))

    def table(self) -> DataFrame:
        """A row for each node that was removed, added or changed."""
        from moco_nb.notebook.tables import frame

        changes = self._changes
        records = [("removed", node.name, str(node.op), "", "") for node in changes.removed]
        records += [("added", node.name, "", str(node.op), "") for node in changes.added]
        records += [
            ("changed", b.name, str(a.op), str(b.op), what) for a, b, what in changes.changed
        ]
        return frame(records, ("change", "name", "op_before", "op_after", "what"))


def _panel(title: str, outline: Outline, level: Sequence[Item], marks: dict[Node, Mark]) -> Drawing:
    drawing = Drawing.of(scene(outline, level, marks, (PAGE_WIDTH - _PANEL_GAP) // 2))
    caption = dotted(title, counted(len(outline.facts.of), "node"))
    width = max(drawing.width, HEADING.width(caption))
    svg = HEADING.text(width / 2, 8, caption, "muted", "middle")
    return Drawing(width, drawing.height + 26, svg + drawing.at((width - drawing.width) / 2, 26))
