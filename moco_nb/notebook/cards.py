"""The SVG of one box, drawn from the middle of its top edge."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import unwrap
from itertools import chain, repeat
from textwrap import wrap
from typing import NamedTuple, TypeAlias

from moco_nb.errors import counted
from moco_nb.ir import Node, Value
from moco_nb.ir.declaration import Trait
from moco_nb.notebook.facts import fused_activation, is_packed, is_weight
from moco_nb.notebook.formatting import (
    amount,
    dotted,
    is_known,
    limited,
    shortened,
    shortened_name,
    sizes,
    type_label,
)
from moco_nb.notebook.outline import SPAN, Item, Level, leaves
from moco_nb.notebook.overview import Line, op_counts
from moco_nb.notebook.style import AMBER, FAMILY_COLORS, HEADING, RED, SMALL, TAG, Drawing

ARROW = 7
_HEAD, _LINE, _STRIP, _PAD, _CORNER = 22, 14, 17, 9, 6
_NAME_LENGTH, _TEXT_LENGTH = 30, 36
_MOST_OPERANDS, _MOST_LABELS, _MOST_ELEMENTS, _MOST_CAPTIONS = 4, 3, 6, 3


class Mark(NamedTuple):
    """An outline and a caption for a node. A closed group shows the heaviest of its marks."""

    color: str
    caption: str
    weight: float = 0


Marks: TypeAlias = Mapping[Node, Mark] | Callable[[Sequence[Node]], list[Mark]]
"""A mark for each node, or a function that gives those of a card from all the nodes in it."""


class Card:
    """One box, with the arrowhead above it and the types of its edges below it."""

    def __init__(self, box: Drawing, labels: Sequence[Line], has_arrow: bool) -> None:
        self.width, self.height, self.svg = box
        self.arrow = f'<path class="arrow" d="M-3.5 -{ARROW}h7L0 0z"/>' * has_arrow
        self.label = "".join(SMALL.text(6, _LINE * n, *line) for n, line in enumerate(labels, 1))
        """The SVG of the labels, drawn from the middle of the box's foot."""
        self.reach = max([box.width / 2, *(6 + SMALL.width(text) for text, _ in labels)])
        """How far it reaches to the right, with the labels."""
        self.depth = box.height + _LINE * len(labels) + 3
        """Its height with the labels."""


class Cards:
    """Draws the items of one level, whose names lose the scope that they all share."""

    def __init__(self, level: Level, marks: Marks) -> None:
        self._uses, self._facts, self._marks = level.outline.uses, level.outline.facts, marks
        self._scope = _shared_scope(level.items)

    def card(self, item: Item) -> Card:
        """The card of a node, a closed group, an input, an output or a stub."""
        draw = self._group if item.kind == "group" else self._pill
        box = self._node(item, item.node) if item.node else draw(item)
        labels = _labels([value for value in item.writes if self._uses[value]] or item.writes[:1])
        return Card(box, labels, has_arrow=bool(item.reads))

    def _name(self, item: Item) -> str:
        scope = self._scope if item.kind in ("node", "group") else ""
        return shortened_name(item.name.removeprefix(scope), _NAME_LENGTH)

    def _pill(self, item: Item) -> Drawing:
        name, is_stub = self._name(item), item.kind == "stub"
        if item.kind == "output" and item.value and not item.reads:
            name += f" = {operand_text(item.value)}"
        font, height = (SMALL, 20) if is_stub else (HEADING, 24)
        width = _even(font.width(name) + 26)
        pill = _rect(width, height, f'class="{"stub" if is_stub else "ink"}"', corner=height // 2)
        text = font.text(0, height / 2 + 4, name, "muted" if is_stub else "reversed", "middle")
        return Drawing(width, height, pill + text)

    def _node(self, item: Item, node: Node) -> Drawing:
        facts = self._facts.of[node]
        op, activation = shortened(node.op.name, _TEXT_LENGTH), fused_activation(node)[:16]
        lines = [(self._name(item), ""), *_operands(item, node), *_window(facts.principal)]
        lines += [(region.title, counted(len(region.nodes()), "node")) for region in item.children]
        lines = list(filter(any, [*lines, *_remarks(node)]))
        marks = self._marks_of(item)
        tag_width = TAG.width(activation) + 14 if activation else 0
        width = _width(HEADING.width(op) + tag_width, lines, marks)
        head = _cap(-width // 2, 0, width, _HEAD, FAMILY_COLORS[facts.family], (_CORNER, _CORNER))
        head += HEADING.text(_PAD - width // 2, 15.5, op, "white")
        if activation:
            x = width // 2 - tag_width
            head += _cap(x, 0, tag_width, _HEAD, FAMILY_COLORS["activation"], (0, _CORNER))
            head += TAG.text(x + tag_width / 2, 15, activation, "white", "middle")
        return self._finished(item, Drawing(width, _HEAD + 1, head), lines, marks)

    def _group(self, item: Item) -> Drawing:
        nodes = item.nodes()
        facts = [self._facts.of[node] for node in nodes]
        parameters = sum(known.parameters for known in facts)
        first, is_span, _ = item.title.rpartition(SPAN)
        title = shortened_name(item.heading, _TEXT_LENGTH)
        count = counted(len(nodes), "node") if nodes else counted(len([*leaves([item])]), "item")
        lines = [(f"from {shortened_name(first, _NAME_LENGTH)}", "")] if is_span else []
        lines += [(dotted(count, parameters and f"{amount(parameters)} parameters"), "")]
        shares = Counter(known.family for known in facts)
        families = [family for family in FAMILY_COLORS if family in shares]
        leading = [node for node, known in zip(nodes, facts) if known.family == families[0]]
        lines += [(op_counts(leading, _TEXT_LENGTH), "")] if nodes else []
        marks = self._marks_of(item)
        width = _width(max(HEADING.width(title), 140), lines, marks)
        x = float(_PAD - width // 2)
        head = HEADING.text(x, 17, title)
        for family in families:
            length = (width - 2 * _PAD) * shares[family] / len(nodes)
            head += f'<path d="M{x:.1f} 23h{length:.1f}v5H{x:.1f}" fill="{FAMILY_COLORS[family]}"/>'
            x += length
        return self._finished(item, Drawing(width, 30, head), lines, marks)

    def _finished(self, item: Item, head: Drawing, lines: list[Line], marks: list[Mark]) -> Drawing:
        """Adds the lines below the head, then the captions and the frame."""
        width, y, inside = head
        for key, text in lines:
            y += _LINE
            inside += SMALL.text(_PAD - width // 2, y - 1, key, "muted") * bool(key)
            inside += SMALL.text(width // 2 - _PAD, y - 1, text, "ink", "end") * bool(text)
        y += 6
        for count, mark in enumerate(marks, 1):
            corner = _CORNER * (count == len(marks))
            inside += _cap(-width // 2, y + _STRIP, width, -_STRIP, mark.color, (corner, corner))
            inside += TAG.text(0, y + 12, mark.caption, "white", "middle")
            y += _STRIP
        if marks:
            inside += _rect(width, y, f'fill="none" stroke="{marks[0].color}" stroke-width="2.5"')
        elif self._marks:
            inside = f'<g opacity=".55">{inside}</g>'
        surface, is_stack = f'class="{"card" if item.node else "panel"}"', bool(item.children)
        sheet = _rect(width - 12, y + 4, surface) * is_stack
        return Drawing(width, y + 4 * is_stack, sheet + _rect(width, y, surface) + inside)

    def _marks_of(self, item: Item) -> list[Mark]:
        """A node's own marks, or else those of what the card hides."""
        if callable(given := self._marks):
            return given(item.nodes())
        own = self._ranked([item.node], given, are_inside=False) if item.node else []
        return own or self._ranked(item.nodes()[bool(item.node) :], given, are_inside=True)

    def _ranked(
        self, nodes: Iterable[Node], given: Mapping[Node, Mark], are_inside: bool
    ) -> list[Mark]:
        """The marks to show, heaviest first. Those of hidden nodes are counted or cut to one."""
        marks: Counter[Mark] = Counter()
        for node in nodes:
            marks.update([Mark(RED, "unsupported")] * self._facts.of[node].is_unsupported)
            marks.update([Mark(AMBER, "on the CPU")] * bool(node.cpu_fallback))
            marks.update([given[node]] if node in given else [])
        shown = sorted(marks, key=lambda mark: -mark.weight)
        if are_inside and len(shown) <= _MOST_CAPTIONS and not any(m.weight for m in shown):
            shown = [mark._replace(caption=f"{marks[mark]} {mark.caption}") for mark in shown]
        elif are_inside:
            shown = shown[:1]
        return [mark._replace(caption=shortened(mark.caption, _TEXT_LENGTH)) for mark in shown]


def _shared_scope(items: Sequence[Item]) -> str:
    """The longest name scope that holds most of the nodes, which their cards then leave out."""
    paths = [item.name[:500].split("/")[:-1] for item in items if item.node]
    scopes = Counter(
        "/".join([*path[:end], ""]) for path in paths for end in range(1, len(path) + 1)
    )
    shared = [scope for scope, count in scopes.items() if count > max(1, 0.6 * len(paths))]
    return max(shared, key=len, default="")


def _operands(item: Item, node: Node) -> list[Line]:
    """A line for each operand that is not drawn as an edge."""
    edges = set(item.reads)
    lines = [(name, operand_text(v)) for name, v in named_operands(node) if v not in edges]
    return limited(lines, _MOST_OPERANDS, lambda more: (more, "")) + _blocks(node)


def _remarks(node: Node) -> list[Line]:
    """Says why the node falls to the CPU, or else why it is there."""
    if not node.cpu_fallback:
        return [(shortened(node.note, _TEXT_LENGTH), "")]
    reason = shortened(node.cpu_fallback.reason, 4 * _TEXT_LENGTH)
    return [(line, "") for line in wrap(reason, _TEXT_LENGTH)]


def _blocks(node: Node) -> list[Line]:
    """Lines that say how the node's weights are quantised in blocks, if they are."""
    if is_packed(node):
        return [(key.replace("_", " "), str(node.attrs[key])[:9]) for key in ("bits", "block_size")]
    quantizations = [value.type.quantization for value in node.inputs if value]
    return [("block size", str(q.block_size)) for q in quantizations if q and q.block_size][:1]


def named_operands(node: Node) -> list[tuple[str, Value]]:
    """Each input that is present, with what the op's declaration or lowering calls it."""
    names: Sequence[str] = ()
    if declaration := node.op.declaration:
        names = [] if declaration.is_variadic else [part.name for part in declaration.operands]
    elif node.op.lowering:
        code = unwrap(node.op.lowering.function).__code__
        names = code.co_varnames[1 : code.co_argcount]
    return [
        (name.strip("_") if len(name) > 1 else _role(node, index, value), value)
        for index, (value, name) in enumerate(zip(node.inputs, chain(names, repeat(""))))
        if value
    ]


def _role(node: Node, index: int, value: Value) -> str:
    """What to call an operand that has no name, or only a letter."""
    if not is_weight(value):
        return "constant"
    is_layer = any(Trait.WEIGHTED in part.op.traits for part in node.lowered or ())
    return "bias" if is_layer and index == 2 and len(value.type.shape or ()) == 1 else "weights"


def operand_text(value: Value) -> str:
    """The elements of a small constant, or the type of any other operand."""
    const, type_ = value.const, value.type
    is_small = const and 0 < const.size <= _MOST_ELEMENTS and not const.steps
    if is_small and (not is_weight(value) or type_.size == 1) and not type_.quantization:
        elements = value.array.ravel().tolist()
        texts = [f"{e:.4g}" if isinstance(e, float) else str(e) for e in elements]
        return shortened(f"[{', '.join(texts)}]" if type_.shape else texts[0], 26)
    return shortened(sizes(type_.shape) if type_.dtype == "float32" else type_label(type_), 30)


def _window(principal: Node | None) -> list[Line]:
    """A line for each of a sliding window's settings that is not all ones."""
    if principal is None or principal.op.family not in ("convolution", "pooling"):
        return []
    settings = [(key, principal.attrs.get(key, ())) for key in ("kernel", "strides", "dilations")]
    return [(key, shortened(sizes(steps), 26)) for key, steps in settings if set(steps) - {1}]


def _labels(values: Sequence[Value]) -> list[Line]:
    """The types to write beside a card's edges, each with its ink."""
    inks = {True: "muted", False: "warning"}
    counts = Counter((shortened(type_label(v.type), 44), inks[is_known(v.type)]) for v in values)
    labels = [(text + f" (×{n})" * (n > 1), ink) for (text, ink), n in counts.items()]
    return limited(labels, _MOST_LABELS, lambda more: (f"{more} types", "muted"))


def _width(head: int, lines: Iterable[Line], marks: Iterable[Mark]) -> int:
    """The width of a card that fits a head this wide, and these lines and captions."""
    texts = [SMALL.width(key) + SMALL.width(text) + 12 * bool(text) for key, text in lines]
    captions = [TAG.width(mark.caption) for mark in marks]
    return _even(max(84, head + 4, *texts, *captions) + 2 * _PAD)


def _even(width: int) -> int:
    return width + width % 2


def _rect(width: int, height: int, paint: str, corner: int = _CORNER) -> str:
    return f'<rect x="{-width // 2}" width="{width}" height="{height}" rx="{corner}" {paint}/>'


def _cap(x: int, y: int, width: int, height: int, color: str, corners: tuple[int, int]) -> str:
    """A band whose left and right corners at `y` are round. With a negative height it is a foot."""
    (a, b), down = corners, 1 if height > 0 else -1
    path = f"M{x} {y + height}V{y + down * a}q0 {-down * a} {a} {-down * a}"
    path += f"h{width - a - b}q{b} 0 {b} {down * b}V{y + height}z"
    return f'<path d="{path}" fill="{color}"/>'
