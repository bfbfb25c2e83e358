"""The data behind one pane of an explorer: an index of its items, then scenes and details."""

from __future__ import annotations

from collections.abc import Mapping, Set

from moco_nb.errors import printable
from moco_nb.ir import Node
from moco_nb.ir.empty import EMPTY
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.explorer.inspector import Json, details
from moco_nb.notebook.formatting import dotted, shortened_name, type_label
from moco_nb.notebook.items import Item
from moco_nb.notebook.outline import Level
from moco_nb.notebook.overview import Overview
from moco_nb.notebook.scene import scene
from moco_nb.notebook.style import FAMILY_COLORS, HEADING
from moco_nb.notebook.tracing import descends


class Pane:
    """Answers the viewer in JSON. An item's id is its place in `items`, and the root's is 0."""

    def __init__(self, level: Level, marks: Mapping[Node, Mark] = EMPTY) -> None:
        self.outline, self._marks = level.outline, marks
        self.items = list(Item("group", "", children=level.items).walk())
        self.ids = {item: id_ for id_, item in enumerate(self.items)}
        leaves = [item for item in self.items if item.kind != "group"]
        self._writers = {value: self.ids[item] for item in leaves for value in item.writes}

    def index(self) -> Json:
        """What the viewer needs at the start: a row for each item, and the outermost scene."""
        parents = {child: id_ for id_, item in enumerate(self.items) for child in item.children}
        rows = [{"parent": parents.get(item), **self._row(item)} for item in self.items]
        return {"items": rows, "root": self.scene(0)}

    def _row(self, item: Item) -> Json:
        if item.kind == "group":
            return {}
        value = item.value or next(iter(item.writes), None)
        row: Json = {
            "name": printable(item.name),
            "op": printable(item.node.op.name) if item.node else item.kind,
            "type": printable(type_label(value.type)) if value else "",
        }
        if item.node:
            facts = self.outline.facts.of[item.node]
            constants = [value.name for value in item.node.inputs if value and value.const]
            row["constants"] = printable(" ".join(constants))
            row["description"] = printable(self.outline.facts.description(item.node))
            row["color"] = FAMILY_COLORS[facts.family]
            row["parameters"] = f"{facts.parameters:,}" if facts.parameters else ""
            row["products"] = f"{facts.multiply_adds:,}" if facts.multiply_adds else ""
        return row

    def scene(self, id_: int) -> Json:
        """The content of an item, and the heading of its frame."""
        item = self.items[id_]
        children, cards, layout = scene(Level(self.outline, item.children), self._marks)
        op = item.node.op.name if item.node else ""
        title = "− " + shortened_name(dotted(op, item.title), 44)
        boxes = [
            {"id": self.ids.get(child), "opens": bool(child.children), "x": x, "y": y, "path": path}
            | card._asdict()
            for child, card, (x, y), path in zip(children, cards, layout.places, layout.paths)
        ]
        return {
            "width": layout.width,
            "height": layout.height,
            "heading": HEADING.text(0, 17, title, "ink", "middle"),
            "headingWidth": HEADING.width(title),
            "boxes": boxes,
        }

    def descendants(self, sources: Set[str]) -> list[int]:
        """The ids of the nodes that were made from these source nodes."""
        return [i for item, i in self.ids.items() if item.node and descends(item.node, sources)]

    def details(self, id_: int) -> Json:
        """What the inspector shows of an item."""
        return details(self.items[id_], self.outline, self._writers.get)


def heading(whole: Overview, key: str) -> Json:
    """What the graph explorer says of one signature while nothing is selected."""
    own = whole.sections.get(key, whole)
    lines = [*own.lines, *(("note", text) for text in own.warnings)]
    sections = [("model", lines)]
    if own is not whole:
        totals = dotted(*map(" ".join, whole.figures))
        sections = [("model", [("", totals), *whole.lines]), ("signature", lines)]
    caption = dotted(whole.kind, *map(" ".join, own.figures))
    return {"title": whole.title, "caption": caption, "sections": sections}
