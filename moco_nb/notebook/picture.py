"""The still picture of a graph, a model or a result, or of a part of one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from html import escape
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from moco_nb.errors import UsageError
from moco_nb.ir import Graph, Model
from moco_nb.notebook.formatting import counted, dotted, quoted_keys, shortened, shortened_name
from moco_nb.notebook.outline import Level, Outline
from moco_nb.notebook.overview import overview_of
from moco_nb.notebook.page import PAGE_WIDTH, Picture, page
from moco_nb.notebook.scene import draw_level
from moco_nb.notebook.signatures import graphs_of, is_keyed, where_found
from moco_nb.notebook.style import FAMILY_COLORS

if TYPE_CHECKING:
    from moco_nb.result import Result

_MOST_LISTED_REGIONS = 4
_MOST_DRAWN_SIGNATURES = 8
_REGION_BYTES = 120_000
"""How much HTML the regions may add, so that a notebook's output stays small."""

_pictures: WeakKeyDictionary[Graph | Model | Result, Picture] = WeakKeyDictionary()


def default_picture(shown: Graph | Model | Result) -> Picture:
    """What a notebook displays. It asks for each format in turn, so the picture is cached."""
    if shown not in _pictures:
        _pictures[shown] = _draw(shown, most_signatures=_MOST_DRAWN_SIGNATURES)
    return _pictures[shown]


def show(shown: Graph | Model, around: str | None = None, depth: int = 2, **given: Any) -> Picture:
    """See `Drawable.show`."""
    if unknown := given.keys() - (known := _draw.__kwdefaults__ or {}):
        raise UsageError(f"{min(unknown)}= is not a keyword. The keywords are {', '.join(known)}.")
    return _draw(shown, around=around, depth=depth, **given)


def _draw(
    shown: Graph | Model | Result,
    most_signatures: int | None = None,
    *,
    around: str | None = None,
    depth: int = 2,
    inside: str | None = None,
    groups: bool = True,
    constants: bool = False,
    theme: str | None = None,
) -> Picture:
    def select(graph: Graph) -> tuple[Level, str]:
        """What to draw of one signature, and how the header describes it."""
        outline = Outline(graph, groups=groups, unfolded=graph.walk() if constants else ())
        if around is not None:
            level = _around(outline, around, depth, groups)
            return level, f"within {counted(depth, 'edge')} of {shortened_name(around, 80)}"
        if inside is not None:
            group = outline.group_named(inside)
            return Level(outline, group.children), f"inside {shortened_name(group.name, 80)}"
        return outline.top, ""

    graphs = list(graphs_of(shown).items())
    found = where_found(dict(graphs[:most_signatures]), select)
    levels = {key: level for key, (level, _) in found.items()}
    undrawn = quoted_keys([key for key, _ in graphs if key not in levels])
    overview = overview_of(shown).with_line("showing", next(iter(found.values()))[1])
    overview = overview.with_line("not drawn", undrawn)
    drawings = {key: draw_level(level, {}, PAGE_WIDTH) for key, level in levels.items()}
    families = {family for level in levels.values() for family in level.families()}
    legend = {family: color for family, color in FAMILY_COLORS.items() if family in families}
    owner = "model" if is_keyed(levels) else "graph"
    hint = max((_hint(level, owner) for level in levels.values()), key=bool)
    regions = list(_regions(levels, theme))
    if len(regions) > _MOST_LISTED_REGIONS:
        regions = [_collapsed("If and While regions", "".join(regions))]
    return Picture(page(overview, drawings, legend, hint, theme), str(overview), "".join(regions))


def _around(outline: Outline, name: str, depth: int, groups: bool) -> Level:
    """Constant subgraphs are drawn too if the name is inside one."""
    if not outline.named(name):
        unfolded = Outline(outline.graph, groups=groups, unfolded=outline.graph.walk())
        outline = unfolded if unfolded.named(name) or unfolded.users(name) else outline
    return outline.near(outline.find(name), depth)


def _hint(level: Level, owner: str = "graph") -> str:
    """Says how to open the largest of the level's groups, if it has any."""
    if not (closed := [item for item in level.items if item.kind == "group"]):
        return ""
    name = shortened_name(max(closed, key=lambda item: len(item.nodes())).heading, 40)
    return f"Open a group with the {owner}'s .show(inside={name!r}) or .explore()."


def _regions(levels: Mapping[str, Level], theme: str | None) -> Iterator[str]:
    """A closed <details> for each If and While region, while there is room."""
    regions = [
        (key, region, Level(outline, region.children))
        for key, (outline, items) in levels.items()
        for item in items
        for owner in item.walk()
        for region in (owner.children if owner.node else ())
    ]
    room = _REGION_BYTES
    for count, (key, region, level) in enumerate(regions):
        name = shortened_name(region.name, 80)
        whole = page(None, {key: draw_level(level, {}, PAGE_WIDTH)}, {}, _hint(level), theme)
        image = Picture(whole, name)._repr_html_()
        if (room := room - len(image)) < 0:
            left = counted(len(regions) - count, "more region")
            yield f"<p>{left}: <code>{escape(f'graph.show(inside={name!r})')}</code></p>"
            return
        title = f"{name}: {counted(len(region.nodes()), 'node')}"
        yield _collapsed(dotted(shortened(key, 48), title), image)


def _collapsed(title: str, html: str) -> str:
    summary = f'<summary style="cursor:pointer">{escape(title)}</summary>'
    return f'<details style="margin:4px 0 4px 12px">{summary}{html}</details>'
