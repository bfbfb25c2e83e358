"""The data behind one pane of an explorer: an index of its items, then scenes and details.

The details are the only view that reads weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any, TypeAlias

import numpy as np

from moco_nb.errors import printable
from moco_nb.ir import Node, Value
from moco_nb.ir.dtypes import OPAQUE
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.text import attr_text
from moco_nb.notebook.cards import Mark, named_operands, operand_text
from moco_nb.notebook.facts import stored_bytes
from moco_nb.notebook.formatting import (
    dotted,
    file_size,
    limited,
    shortened,
    shortened_name,
    type_label,
)
from moco_nb.notebook.outline import Item, Level
from moco_nb.notebook.overview import Overview
from moco_nb.notebook.rows import type_from
from moco_nb.notebook.scene import Scene
from moco_nb.notebook.style import FAMILY_COLORS, HEADING
from moco_nb.notebook.tracing import descends

Json: TypeAlias = dict[str, Any]
Entry: TypeAlias = tuple[str, str, int | None]
"""A key, its text, and the id of the item that it links to."""

_BINS = 41
_MOST_SAMPLED = 2**17
_MOST_ENTRIES = 41
_MOST_HISTOGRAMS = 6


class Pane:
    """Answers the viewer in JSON. An item's id is its place in `items`, and the root's is 0."""

    def __init__(self, level: Level, marks: Mapping[Node, Mark] = EMPTY) -> None:
        self.outline, self._facts, self._marks = level.outline, level.outline.facts, marks
        self.items = list(Item("group", "", children=level.items).walk())
        self.ids = {item: id_ for id_, item in enumerate(self.items)}
        self._writers = {value: id_ for item, id_ in self.ids.items() for value in item.writes}
        """An item comes after its groups, so it is the one that is kept for each value."""

    def index(self) -> Json:
        """What the viewer needs at the start: a row for each item, and the outermost scene."""
        parents = {child: id_ for id_, item in enumerate(self.items) for child in item.children}
        rows = [{"parent": parents.get(item), **self._row(item)} for item in self.items]
        return {"items": rows, "root": self.scene(0)}

    def _row(self, item: Item) -> Json:
        if item.kind == "group":
            return {}
        value, node = item.value or next(iter(item.writes), None), item.node
        row = {"name": item.name, "op": item.kind, "type": type_label(value.type) if value else ""}
        if node:
            facts = self._facts.of[node]
            row["op"], row["description"] = node.op.name, facts.description
            row["color"] = FAMILY_COLORS[facts.family]
            row["constants"] = " ".join(v.name for v in node.inputs if v and v.const)
            row["parameters"] = f"{facts.parameters:,}" if facts.parameters else ""
            row["products"] = f"{facts.multiply_adds:,}" if facts.multiply_adds else ""
        return {key: printable(text) for key, text in row.items()}

    def scene(self, id_: int) -> Json:
        """The content of an item, and the heading of its frame."""
        item = self.items[id_]
        scene = Scene(Level(self.outline, item.children), self._marks)
        title = "− " + shortened_name(dotted(item.node and item.node.op.name, item.title), 44)
        boxes = [
            {"id": self.ids.get(child), "opens": bool(child.children), "x": box.x, "y": box.y}
            | {"path": path, **vars(card)}
            for child, card, box, path in zip(scene.items, scene.cards, scene.boxes, scene.paths)
        ]
        size = {"width": scene.width, "height": scene.height, "headingWidth": HEADING.width(title)}
        return {"boxes": boxes, "heading": HEADING.text(0, 17, title, "ink", "middle"), **size}

    def descendants(self, sources: Set[str]) -> list[int]:
        """The ids of the nodes that were made from these source nodes."""
        return [i for item, i in self.ids.items() if item.node and descends(item.node, sources)]

    def details(self, id_: int) -> Json:
        """What the inspector shows of an item."""
        item, sections, weights = self.items[id_], dict[str, list[Entry]](), []
        if node := item.node:
            sections = self._sections(node, set(item.reads))
            stored = [(name, self._stored(value)) for name, value in named_operands(node)]
            weights = [(name, v) for name, v in stored if v.const and _has_a_spread(v)]
        elif item.value:
            source = self._writers.get(item.value) if item.kind == "output" else None
            sections["tensor"] = [(item.name, _described(item.value), source)]
        return {
            "name": printable(item.name),
            "op": printable(str(node.op)) if node else item.kind,
            "description": printable(self._facts.of[node].description) if node else "",
            "note": printable(self._facts.of[node].remark) if node else "",
            "histograms": [{"name": n, **histogram(v)} for n, v in weights[:_MOST_HISTOGRAMS]],
            "sections": [(title, sendable(own)) for title, own in sections.items() if own],
        }

    def _sections(self, node: Node, edges: set[Value]) -> dict[str, list[Entry]]:
        facts = self._facts.of[node]
        costs = {"parameters": facts.parameters, "multiply-adds": facts.multiply_adds}

        def operand(index: int, name: str, value: Value) -> Entry:
            text = _described(value, value.name)
            if value in edges:
                return f"input {index}", text, self._writers.get(value)
            literal = operand_text(value)
            return name, text if literal in text else f"{text} = {literal}", None

        outputs = [dotted(_described(v, v.name), type_from(v)) for v in node.outputs]
        return {
            "inputs": [operand(index, *pair) for index, pair in enumerate(named_operands(node))],
            "outputs": [(f"output {index}", text, None) for index, text in enumerate(outputs)],
            "attributes": [(key, attr_text(node.attrs[key]), None) for key in sorted(node.attrs)],
            "cost": [(key, f"{count:,}", None) for key, count in costs.items() if count],
            "origin": [("", source, None) for source in node.sources],
        }

    def _stored(self, value: Value) -> Value:
        """The constant that a chain of constant nodes makes this value from, or else the value."""
        while value.const is None and value in self._facts.constant_values:
            value = next(filter(None, self._facts.constant_values[value].inputs), Value())
        return value


def heading(whole: Overview, key: str) -> Json:
    """What the graph explorer says of one signature while nothing is selected."""
    own = whole.sections.get(key, whole)
    sections = {"model": [("", dotted(*map(" ".join, whole.figures))), *whole.lines]}
    lines = [*own.lines, *(("note", text) for text in own.warnings)]
    sections["model" if own is whole else "signature"] = lines
    caption = dotted(whole.kind, *map(" ".join, own.figures))
    return {"title": whole.title, "caption": caption, "sections": list(sections.items())}


def _described(value: Value, name: str = "") -> str:
    """The name is cut short, so that the longest ones leave room for the type."""
    nbytes = value.const and value.type.quantization and stored_bytes(value)
    type_ = type_label(value.type), value.type.quantization, nbytes and file_size(nbytes)
    return dotted(shortened_name(name, 120), *type_)


def sendable(entries: list[Entry]) -> list[Entry]:
    """The first entries, with their text made printable and short enough to send."""
    first = limited(entries, _MOST_ENTRIES, lambda more: ("", more, None))
    return [(shortened(key, 60), shortened(text, 400), link) for key, text, link in first]


def _has_a_spread(value: Value) -> bool:
    is_real = value.dtype not in OPAQUE and not value.dtype.startswith("complex")
    is_literal = operand_text(value).startswith("[")
    return is_real and not is_literal and (value.type.size or 0) > 1


def histogram(value: Value) -> Json:
    """A histogram of the stored numbers. A large tensor is sampled, alike on every run."""
    array = value.array
    is_sampled = array.size > _MOST_SAMPLED
    picks = np.random.default_rng(0).integers(array.size, size=_MOST_SAMPLED * is_sampled)
    numbers = array.flat[picks if is_sampled else slice(None)].astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    others = len(numbers) - len(finite)
    notes = "sampled" * is_sampled, others and f"{others:,} not finite"
    if not finite.size:
        return {"counts": [], "low": "", "high": "", "caption": dotted(*notes)}
    low, high = finite.min(), finite.max()
    scale = max(abs(low), abs(high)) or 1  # Dividing by it keeps sums from overflowing.
    finite /= scale
    span = high / scale - low / scale
    places = (finite - low / scale) / span if span else np.full_like(finite, 0.5)
    moments = f"mean {finite.mean() * scale:.3g}", f"deviation {finite.std() * scale:.3g}"
    counts = np.histogram(places, _BINS, (0, 1))[0].tolist()
    caption = dotted(type_label(value.type), *moments, *notes)
    return {"counts": counts, "low": f"{low:.3g}", "high": f"{high:.3g}", "caption": caption}
