"""One level of an outline, laid out and drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moco_nb.ir import Node
from moco_nb.notebook.cards import Card, Cards, Mark
from moco_nb.notebook.grouping import predecessors
from moco_nb.notebook.items import Item
from moco_nb.notebook.layout import Layout, lay_out
from moco_nb.notebook.outline import Outline


class Scene(NamedTuple):
    items: Sequence[Item]
    cards: Sequence[Card]
    layout: Layout

    def svg(self) -> str:
        boxes = [
            f'<g transform="translate({x} {y})">{card.svg}{card.arrow}'
            + f'<g transform="translate(0 {card.height})">{card.label}</g>' * bool(card.label)
            + "</g>"
            for card, (x, y) in zip(self.cards, self.layout.places)
        ]
        return "".join([f'<path class="edge" d="{"".join(self.layout.paths)}"/>', *boxes])


def scene(
    outline: Outline, level: Sequence[Item], marks: Mapping[Node, Mark], page_width: int = 0
) -> Scene:
    """With a `page_width`, a tall scene is wrapped into as many columns as fit in it."""
    items = outline.with_stubs(level)
    cards = list(map(Cards(outline, marks, _shared_scope(level)).card, items))
    return Scene(items, cards, lay_out(cards, predecessors(items), page_width))


def _shared_scope(items: Sequence[Item]) -> str:
    """The longest scope that holds most of the nodes."""
    paths = [item.name[:500].split("/")[:-1] for item in items if item.node]
    scopes = Counter(
        "/".join([*path[:end], ""]) for path in paths for end in range(1, len(path) + 1)
    )
    shared = [scope for scope, count in scopes.items() if count > max(1, 0.6 * len(paths))]
    return max(shared, key=len, default="")
