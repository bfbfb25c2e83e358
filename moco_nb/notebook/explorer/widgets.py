"""The explorers as notebook widgets."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from anywidget import AnyWidget
from traitlets import Dict, Int, List, Unicode, observe, validate

from moco_nb.errors import UsageError, printable, suggestion
from moco_nb.ir import Graph, Node
from moco_nb.notebook.comparison import Changes, has_same_recipe
from moco_nb.notebook.explorer import assets
from moco_nb.notebook.explorer.details import Json
from moco_nb.notebook.explorer.sheet import Sheet
from moco_nb.notebook.items import Item
from moco_nb.notebook.lineage import descends, sources_of, touches
from moco_nb.notebook.outline import Outline
from moco_nb.notebook.words import dotted
from moco_nb.rewrite import History, Rewrite
from moco_nb.rewrite.history import PassRecord

if TYPE_CHECKING:
    from moco_nb.result import Result


class _Explorer(AnyWidget):  # type: ignore[misc]
    """Answers the viewer's requests for scenes and details."""

    _css = assets.style_sheet()

    def __init__(self, **state: Any) -> None:
        super().__init__(**state)
        self._sheets: dict[int, Sheet] = {}
        self.on_msg(self._answer)

    def _answer(self, _: object, request: Json, buffers: object) -> None:
        if (sheet := self._sheets.get(request["sheet"])) is None:
            return  # of a step that has been left since
        if request["kind"] == "pick":
            self._pick(sheet.items[request["id"]])
        else:
            answer = sheet.answer(request["kind"], request["id"])
            self.send({"ticket": request["ticket"], "answer": answer})

    def _pick(self, item: Item) -> None:
        raise NotImplementedError


class GraphExplorer(_Explorer):
    """`selected` is the name of the selected node, and can be set. `node` is that node."""

    _esm = assets.script("graph", "kernel", "graph_widget")
    selected = Unicode(None, allow_none=True)
    _index = Dict().tag(sync=True)
    _selection = Int(0).tag(sync=True)

    def __init__(self, graph: Graph) -> None:
        self.graph, outline = graph, Outline(graph)
        self._sheet = Sheet(outline, outline.root.children, {})
        super().__init__(_index=self._sheet.index())
        self._sheets[0] = self._sheet

    @property
    def node(self) -> Node | None:
        return self._sheet.items[self._selection].node

    def _pick(self, item: Item) -> None:
        self._selection = self._sheet.ids[item]
        self.selected = item.name if self._selection else None

    @validate("selected")
    def _find(self, proposal: Any) -> str:
        name, sheet = proposal["value"], self._sheet
        if name != sheet.items[self._selection].name:
            self._selection = sheet.ids[sheet.outline.find(name)[0]]
        return sheet.items[self._selection].name

    @observe("selected")
    def _clear(self, change: Any) -> None:
        if change["new"] is None:  # which traitlets does not validate
            self._selection = 0

    def __repr__(self) -> str:
        return f"<Explorer of {self._index['title']}>"


class _Step(NamedTuple):
    """A whole stage, or one pass that changed something."""

    name: str
    description: str
    before: Graph
    after: Graph
    record: PassRecord | None = None

    @property
    def rewrites(self) -> Sequence[Rewrite]:
        return self.record.rewrites if self.record else ()


def _steps(history: History) -> list[_Step]:
    steps = []
    for (earlier, before), (stage, after) in pairwise(history.stages.items()):
        steps.append(_Step(stage, f"Every pass from {earlier!r} to {stage!r}.", before, after))
        steps += [
            _Step(record.name, record.pass_.description, record.before, record.after, record)
            for record in history.records
            if record.stage == stage and record.rewrites
        ]
    return steps


class ResultExplorer(_Explorer):
    """Steps through a conversion. `before` and `after` are the two graphs on show.

    `step` is an index into `steps`. `rewrite` counts a pass's rewrites from 1, and is 0 for the
    whole pass. `selected` names the node that is followed. All three can be set.
    """

    _esm = assets.script("kernel", "result_widget")
    step = Int(0).tag(sync=True)
    rewrite = Int(0).tag(sync=True)
    selected = Unicode(None, allow_none=True)
    _menu = List[Json]().tag(sync=True)
    _view = Dict().tag(sync=True)
    _followed = Dict().tag(sync=True)

    def __init__(self, result: Result) -> None:
        self._history, self._steps = result.history, _steps(result.history)
        self._sources: set[str] = set()
        self._shown: tuple[int, int] | None = None
        menu = [
            {"name": printable(s.name), "isStage": not s.record, "rewrites": len(s.rewrites)}
            for s in self._steps
        ]
        super().__init__(_menu=menu)
        self._show()

    @property
    def steps(self) -> list[str]:
        """Each stage's name, followed by those of its passes that changed something."""
        return [step.name for step in self._steps]

    def go(self, name: str, rewrite: int = 0) -> None:
        """Shows the stage or pass of this name, or one rewrite of that pass."""
        if name not in self.steps:
            hint = suggestion(name, self.steps)
            raise UsageError(f"No stage, and no pass that changed anything, is {name!r}.{hint}")
        with self.hold_sync(), self.hold_trait_notifications():
            self.step, self.rewrite = self.steps.index(name), rewrite

    @validate("step")
    def _step_in_range(self, proposal: Any) -> int:
        return int(min(max(proposal["value"], 0), len(self._steps) - 1))

    @validate("rewrite")
    def _rewrite_in_range(self, proposal: Any) -> int:
        step = self._steps[self._step_in_range({"value": self.step})]
        return int(min(max(proposal["value"], 0), len(step.rewrites)))

    @validate("selected")
    def _find(self, proposal: Any) -> str:
        name: str = proposal["value"]
        self._sources = sources_of(self._history, name)
        return name

    def _pick(self, item: Item) -> None:
        """A click follows the sources of that very node, which its name alone may not tell."""
        self.selected = item.name if item.node and item.name else None
        self._sources = set(item.node.sources if item.node else ())
        self._follow()

    @observe("step", "rewrite")
    def _show(self, _: object = None) -> None:
        step = self._steps[self.step]
        if self.rewrite > len(step.rewrites):
            self.rewrite = 0
        if self._shown == (self.step, self.rewrite):
            return
        self._shown = self.step, self.rewrite
        self.before, self.after, title = step.before, step.after, step.name
        if step.record and self.rewrite:
            self.before = step.record.graph_after(self.rewrite - 1)
            self.after = step.record.graph_after(self.rewrite)
            title += f": {step.rewrites[self.rewrite - 1].rule}"
        changes = Changes(self.before, self.after, has_same_recipe)
        first = max(self._sheets, default=0) + 1
        self._sheets = {
            first + side: Sheet(outline, level, changes.marks(side))
            for side, (outline, level) in enumerate(changes.levels(depth=1))
        }
        with self.hold_sync():
            self._view = {
                "position": self._shown,
                "title": printable(title),
                "caption": dotted(", ".join(map(" ".join, changes.figures())), step.description),
                "sheets": [{"key": key, **sheet.index()} for key, sheet in self._sheets.items()],
            }
            self._follow()

    @observe("selected")
    def _follow(self, _: object = None) -> None:
        sources = self._sources
        if self.selected is None:
            self._followed = {}
            return
        self._followed = {
            "name": printable(self.selected),
            "ids": {
                str(key): [
                    sheet.ids[i] for i in sheet.items if i.node and descends(i.node, sources)
                ]
                for key, sheet in self._sheets.items()
            },
            "stops": [
                (index, number)
                for index, step in enumerate(self._steps)
                for number, rewrite in enumerate(step.rewrites, 1)
                if touches(rewrite, sources)
            ],
        }

    def __repr__(self) -> str:
        return f"<Explorer of the conversion of {printable(self._history.graph.name)}>"
