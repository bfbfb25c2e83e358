"""What a picture is made of: inputs, outputs, nodes, and groups of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

from moco_nb.ir import Node, Value

Kind: TypeAlias = Literal["input", "output", "node", "group", "stub"]
"""A stub stands for tensors that enter or leave the part that is drawn."""

SPAN = " … "
"""Joins the first and last titles of a group that has no name of its own."""


class Item:
    """One box. The children of a node are its regions, each of them a group."""

    __slots__ = ("children", "kind", "name", "node", "reads", "title", "value", "writes")

    def __init__(
        self,
        kind: Kind,
        name: str,
        reads: Iterable[Value] = (),
        writes: Iterable[Value] = (),
        children: Sequence[Item] = (),
        *,
        title: str = "",
        node: Node | None = None,
        value: Value | None = None,
    ) -> None:
        self.kind, self.name, self.title, self.children = kind, name, title or name, children
        self.reads, self.writes = tuple(reads), tuple(writes)
        self.node, self.value = node, value

    @property
    def heading(self) -> str:
        """What a group's card calls it."""
        _, is_span, last = self.title.rpartition(SPAN)
        return "up to " * bool(is_span) + last

    def walk(self) -> Iterator[Item]:
        """Yields this item and all that it holds, outermost first."""
        pending = [self]
        while pending:
            item = pending.pop()
            yield item
            pending += reversed(item.children)

    def nodes(self) -> list[Node]:
        """The nodes of this item and of all that it holds."""
        return [item.node for item in self.walk() if item.node]


def boundary(items: Sequence[Item], uses: Counter[Value]) -> tuple[list[Value], list[Value]]:
    """The values that enter these items from outside, and those that others use."""
    ungrouped = list(leaves(items))
    written = dict.fromkeys(value for item in ungrouped for value in item.writes)
    read = Counter(value for item in ungrouped for value in item.reads)
    entering = [value for value in read if value not in written]
    return entering, [value for value in written if uses[value] > read[value]]


def leaves(items: Sequence[Item]) -> Iterator[Item]:
    """Yields the items with every group replaced by its content. Regions stay in their nodes."""
    pending = list(reversed(items))
    while pending:
        item = pending.pop()
        if item.kind == "group":
            pending += reversed(item.children)
        else:
            yield item
