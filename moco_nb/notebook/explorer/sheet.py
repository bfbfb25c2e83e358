"""A graph as the viewer takes it: an index of the items, then scenes and details on request."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from moco_nb.errors import printable
from moco_nb.ir import Node
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.explorer.details import Json, details
from moco_nb.notebook.items import Item
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.overview import graph_overview
from moco_nb.notebook.scene import scene
from moco_nb.notebook.style import FAMILY_COLORS, HEADING
from moco_nb.notebook.words import dotted, shortened_name, type_label


class Sheet:
    """An item's id is its place in `items`. The root is 0."""

    def __init__(self, outline: Outline, level: Sequence[Item], marks: Mapping[Node, Mark]) -> None:
        self.outline, self._marks = outline, marks
        self.items = list(Item("group", "", children=level).walk())
        self.ids = {item: id_ for id_, item in enumerate(self.items)}
        leaves = [item for item in self.items if item.kind != "group"]
        self._writers = {value: self.ids[item] for item in leaves for value in item.writes}

    def index(self) -> Json:
        overview = graph_overview(self.outline.graph)
        parents = {child: id_ for id_, item in enumerate(self.items) for child in item.children}
        return {
            "title": overview.title,
            "caption": dotted(overview.kind, *map(" ".join, overview.figures)),
            "lines": [*overview.lines, *(("note", text) for text in overview.warnings)],
            "items": [{"parent": parents.get(item), **self._row(item)} for item in self.items],
            "root": self.scene(0),
        }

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
            row["color"] = FAMILY_COLORS[facts.family]
            row["parameters"] = f"{facts.parameters:,}" if facts.parameters else ""
            row["products"] = f"{facts.multiply_adds:,}" if facts.multiply_adds else ""
        return row

    def scene(self, id_: int) -> Json:
        """The content of an item, and the heading of its frame."""
        item = self.items[id_]
        drawn = scene(self.outline, item.children, self._marks)
        op = item.node.op.name if item.node else ""
        title = "− " + shortened_name(dotted(op, item.title), 44)
        boxes = [
            {
                "id": self.ids.get(child),
                "opens": bool(child.children),
                "x": x,
                "y": y,
                "path": path,
                **card._asdict(),
            }
            for child, card, (x, y), path in zip(
                drawn.items, drawn.cards, drawn.layout.places, drawn.layout.paths
            )
        ]
        return {
            "width": drawn.layout.width,
            "height": drawn.layout.height,
            "heading": HEADING.text(0, 17, title, "ink", "middle"),
            "headingWidth": HEADING.width(title),
            "boxes": boxes,
        }

    def details(self, id_: int) -> Json:
        return details(self.items[id_], self.outline, self._writers.get)

    def answer(self, kind: str, id_: int) -> Json:
        return self.scene(id_) if kind == "scene" else self.details(id_)
