"""What the inspector shows of one item. This is the only view that reads weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from moco_nb.errors import printable
from moco_nb.ir import Node, Value
from moco_nb.ir.dtypes import OPAQUE
from moco_nb.ir.text import attr_text
from moco_nb.notebook.cards import named_operands, operand_text
from moco_nb.notebook.facts import stored_bytes
from moco_nb.notebook.formatting import dotted, file_size, shortened, type_label
from moco_nb.notebook.items import Item
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.rows import type_from

Json: TypeAlias = dict[str, Any]
Entry: TypeAlias = tuple[str, str, int | None]
"""A key, its text, and the id of the item that it links to."""

_BINS = 41
_MOST_SAMPLED = 2**17
_MOST_ENTRIES = 40
_MOST_HISTOGRAMS = 6


def details(item: Item, outline: Outline, link: Callable[[Value], int | None]) -> Json:
    """What inspector.js shows. `link` gives the id of the item that writes a value."""
    sections: dict[str, list[Entry]] = {}
    histograms = []
    if node := item.node:
        sections = _node_sections(node, set(item.reads), outline, link)
        stored = [(name, _stored(v, outline)) for name, v in named_operands(node)]
        weights = [(name, v) for name, v in stored if v and _has_a_spread(v)]
        histograms = [{"name": name, **histogram(v)} for name, v in weights[:_MOST_HISTOGRAMS]]
    elif item.value:
        source = link(item.value) if item.kind == "output" else None
        sections["tensor"] = [(item.name, _described(item.value), source)]
    return {
        "name": printable(item.name),
        "op": printable(str(node.op)) if node else item.kind,
        "description": printable(outline.facts.description(node)) if node else "",
        "note": printable(outline.facts.remark(node)) if node else "",
        "histograms": histograms,
        "sections": [
            (title, limited_entries(entries)) for title, entries in sections.items() if entries
        ],
    }


def _node_sections(
    node: Node, edges: set[Value], outline: Outline, link: Callable[[Value], int | None]
) -> dict[str, list[Entry]]:
    facts = outline.facts.of[node]
    costs = {"parameters": facts.parameters, "multiply-adds": facts.multiply_adds}

    def operand(index: int, name: str, value: Value) -> Entry:
        if value in edges:
            return f"input {index}", dotted(value.name, _described(value)), link(value)
        literal = operand_text(value)
        text = dotted(value.name, _described(value))
        return name, text if literal in text else f"{text} = {literal}", None

    return {
        "inputs": [operand(index, *pair) for index, pair in enumerate(named_operands(node))],
        "outputs": [
            (f"output {index}", dotted(value.name, _described(value), type_from(value)), None)
            for index, value in enumerate(node.outputs)
        ],
        "attributes": [(key, attr_text(node.attrs[key]), None) for key in sorted(node.attrs)],
        "cost": [(key, f"{count:,}", None) for key, count in costs.items() if count],
        "origin": [("", source, None) for source in node.sources],
    }


def _described(value: Value) -> str:
    nbytes = value.const and value.type.quantization and stored_bytes(value)
    return dotted(type_label(value.type), value.type.quantization, nbytes and file_size(nbytes))


def limited_entries(entries: list[Entry]) -> list[Entry]:
    """The first entries, with their text made printable and short enough to send."""
    if len(entries) > _MOST_ENTRIES:
        entries[_MOST_ENTRIES:] = [("", f"and {len(entries) - _MOST_ENTRIES} more", None)]
    return [(shortened(key, 60), shortened(text, 400), link) for key, text, link in entries]


def _stored(value: Value, outline: Outline) -> Value | None:
    """The constant itself, or the one that a chain of constant nodes makes it from."""
    while value.const is None and value in outline.facts.constant_values:
        value = next(filter(None, outline.facts.constant_values[value].inputs), Value())
    return value if value.const else None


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
    return {
        "counts": np.histogram(places, _BINS, (0, 1))[0].tolist(),
        "low": f"{low:.3g}",
        "high": f"{high:.3g}",
        "caption": dotted(type_label(value.type), *moments, *notes),
    }
