"""One level of an outline, laid out and drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from moco_nb.ir import Node
from moco_nb.notebook.card_layout import Layout, lay_out
from moco_nb.notebook.cards import Card, Cards, Mark
from moco_nb.notebook.grouping import predecessors
from moco_nb.notebook.items import Item
from moco_nb.notebook.outline import Level
from moco_nb.notebook.page import Drawing


def scene(
    level: Level, marks: Mapping[Node, Mark], page_width: int = 0
) -> tuple[list[Item], list[Card], Layout]:
    """The level's items, with stubs for what lies outside it, their cards, and where each goes.

    With a `page_width`, a tall scene is wrapped into as many columns as fit in it.
    """
    items = level.outline.with_stubs(level.items)
    cards = list(map(Cards(level.outline, marks, _shared_scope(level.items)).card, items))
    return items, cards, lay_out(cards, predecessors(items), page_width)


def draw_level(level: Level, marks: Mapping[Node, Mark], page_width: int) -> Drawing:
    """The scene as a still drawing."""
    _, cards, layout = scene(level, marks, page_width)
    parts = [f'<path class="edge" d="{"".join(layout.paths)}"/>']
    for card, (x, y) in zip(cards, layout.places):
        label = card.label and f'<g transform="translate(0 {card.height})">{card.label}</g>'
        parts.append(f'<g transform="translate({x} {y})">{card.svg}{card.arrow}{label}</g>')
    return Drawing(layout.width, layout.height, "".join(parts))


def _shared_scope(items: Sequence[Item]) -> str:
    """The longest name scope that holds most of the nodes, which their cards then leave out."""
    paths = [item.name[:500].split("/")[:-1] for item in items if item.node]
    scopes = Counter(
        "/".join([*path[:end], ""]) for path in paths for end in range(1, len(path) + 1)
    )
    shared = [scope for scope, count in scopes.items() if count > max(1, 0.6 * len(paths))]
    return max(shared, key=len, default="")
