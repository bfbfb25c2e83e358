"""The explorers as notebook widgets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from anywidget import AnyWidget
from traitlets import Dict, Int, List, Unicode, observe, validate

from moco_nb.errors import UsageError, printable, suggestion
from moco_nb.ir import Graph, Model, Node
from moco_nb.ir.model import no_such_signature
from moco_nb.notebook import tracing
from moco_nb.notebook.cards import Mark
from moco_nb.notebook.explorer import assets
from moco_nb.notebook.explorer.pane import Entry, Json, Pane, heading, sendable
from moco_nb.notebook.formatting import dotted
from moco_nb.notebook.graph_diff import Changes, has_same_derivation
from moco_nb.notebook.outline import Item, Outline
from moco_nb.notebook.overview import overview_of
from moco_nb.notebook.signatures import graphs_of, where_found
from moco_nb.notebook.style import BLUE, GREY
from moco_nb.result import Result
from moco_nb.rewrite import Decision, History, PassRecord, Rewrite

_DECISION_MARKS = {False: Mark(BLUE, "decided"), True: Mark(GREY, "declined")}


class _Explorer(AnyWidget):  # type: ignore[misc]
    """Shows one signature at a time, and answers the viewer's requests for scenes and details.

    A subclass has three methods. `_open` shows the current signature, and `_pick` handles a click.
    `_find` looks a name up in a signature, and gives the new `selected` and `_selection`.
    """

    _css = assets.style_sheet()
    signature = Unicode().tag(sync=True)
    selected = Unicode(None, allow_none=True)
    _signatures = List[tuple[str, str]]().tag(sync=True)
    """Each key, with its printable form."""

    def __init__(self, parts: Mapping[str, Any], title: str) -> None:
        """`parts` has what the subclass needs of each signature."""
        self._parts, self._title, self._panes = dict(parts), title, dict[int, Pane]()
        menu = [(key, printable(key)) for key in parts]
        super().__init__(_signatures=menu, signature=next(iter(parts)))
        self.on_msg(self._answer)

    def __repr__(self) -> str:
        return f"<Explorer of {printable(self._title)}>"

    @validate("signature")
    def _check_signature(self, proposal: Any) -> Any:
        if proposal["value"] not in self._parts:
            raise no_such_signature(proposal["value"], list(filter(None, self._parts)))
        return proposal["value"]

    @observe("signature")
    def _open_signature(self, _: object = None) -> None:
        with self.hold_sync():
            self.selected = None
            self._open()

    @validate("selected")
    def _check_selected(self, proposal: Any) -> Any:
        """If the signature on show lacks the name, this moves to the first one that has it."""
        keys = {key: key for key in (self.signature, *self._parts)}
        found = where_found(keys, lambda key: self._find(key, proposal["value"]))
        self.signature = next(iter(found))
        name, self._selection = found[self.signature]
        return name

    def _replace_panes(self, *panes: Pane) -> list[Json]:
        """Gives their indexes. Each pane has a new key, so late requests to an old one are lost."""
        self._panes = dict(enumerate(panes, max(self._panes, default=0) + 1))
        return [{"key": key, **pane.index()} for key, pane in self._panes.items()]

    def _answer(self, _: object, request: Json, buffers: object) -> None:
        if (pane := self._panes.get(request["pane"])) is None:
            return
        if request["kind"] == "pick":
            self._pick(pane.items[request["id"]])
        else:
            answer = pane.scene if request["kind"] == "scene" else pane.details
            self.send({"ticket": request["ticket"], "answer": answer(request["id"])})


class GraphExplorer(_Explorer):
    """Explores a graph, or each signature of a model.

    `selected` is the name of the selected node, and `signature` the key of the signature on show.
    Both can be set. `node` is that node, and `graph` that signature's graph.
    """

    _esm = assets.script("graph", "kernel", "graph_widget")
    _index = Dict().tag(sync=True)
    _selection = Int(0).tag(sync=True)

    def __init__(self, shown: Graph | Model) -> None:
        self._overview = overview_of(shown)
        panes = {key: Pane(Outline(graph).top) for key, graph in graphs_of(shown).items()}
        super().__init__(panes, self._overview.title)

    @property
    def node(self) -> Node | None:
        """The selected node. It is None for an input or an output, and if nothing is selected."""
        return self._pane.items[self._selection].node

    def _open(self) -> None:
        self._pane: Pane = self._parts[self.signature]
        self.graph, self._selection = self._pane.outline.graph, 0
        self._index = heading(self._overview, self.signature) | self._replace_panes(self._pane)[0]

    def _find(self, key: str, name: str) -> tuple[str, int]:
        """Several items may have one name, so the one that was clicked stays selected."""
        pane, item = self._parts[key], self._pane.items[self._selection]
        if (key, name) != (self.signature, item.name):
            item = pane.outline.find(name)[0]
        return item.name, pane.ids[item]

    def _pick(self, item: Item) -> None:
        self._selection = self._pane.ids[item]
        self.selected = item.name if self._selection else None

    @observe("selected")
    def _clear(self, change: Any) -> None:
        if change["new"] is None:  # traitlets does not validate None.
            self._selection = 0


class _Step(NamedTuple):
    """A whole stage, or one pass that changed or decided something."""

    name: str
    description: str
    before: Graph
    after: Graph
    record: PassRecord | None = None
    rewrites: Sequence[Rewrite] = ()
    decisions: Sequence[Decision] = ()

    def marks(self, graph: Graph) -> dict[Node, Mark]:
        """Marks the nodes of the graph that this step made decisions about."""
        key_of = tracing.lasting_key
        marks = {key_of(each.node): _DECISION_MARKS[each.is_declined] for each in self.decisions}
        return {node: marks[key_of(node)] for node in graph.walk() if key_of(node) in marks}


def _entry(pass_name: str, decision: Decision) -> Entry:
    """A decision as the viewer lists it."""
    by = tracing.cause(pass_name, decision.rule) + (" declined" if decision.is_declined else "")
    return decision.node.name, dotted(by, decision.text), None


def _steps(history: History) -> Iterator[_Step]:
    decided = tracing.decisions_by_record(history)
    for (earlier, before), (stage, after) in pairwise(history.stages.items()):
        yield _Step(stage, f"Every pass from {earlier!r} to {stage!r}.", before, after)
        for run, decisions in decided:
            if run.stage == stage and (run.rewrites or decisions):
                text = run.pass_.description
                yield _Step(run.name, text, run.before, run.after, run, run.rewrites, decisions)


class ResultExplorer(_Explorer):
    """Steps through a conversion. `before` and `after` are the two graphs on show.

    `signature` is the key of the signature on show, and `step` an index into `steps`. `rewrite`
    counts a pass's rewrites from 1, and is 0 for the whole pass. `selected` names the node that is
    followed. All four can be set.
    """

    _esm = assets.script("kernel", "result_widget")
    step = Int(0).tag(sync=True)
    rewrite = Int(0).tag(sync=True)
    _menu = List[Json]().tag(sync=True)
    _view = Dict().tag(sync=True)
    _followed = Dict().tag(sync=True)

    def __init__(self, result: Result) -> None:
        histories = {key: each.history for key, each in result.signatures.items()}
        super().__init__(histories, f"the conversion of {result.graph.name}")

    @property
    def steps(self) -> list[str]:
        """Each stage's name, followed by those of its passes that changed or decided something."""
        return [step.name for step in self._steps]

    def go(self, name: str, rewrite: int = 0) -> None:
        """Shows the stage or pass of this name, or one rewrite of that pass."""
        if name not in self.steps:
            hint = suggestion(name, self.steps)
            raise UsageError(f"No stage, and no pass that did anything, is {name!r}.{hint}")
        with self.hold_sync(), self.hold_trait_notifications():
            self.step, self.rewrite = self.steps.index(name), rewrite

    @validate("step")
    def _step_in_range(self, proposal: Any) -> int:
        return int(min(max(proposal["value"], 0), len(self._steps) - 1))

    @validate("rewrite")
    def _rewrite_in_range(self, proposal: Any) -> int:
        step = self._steps[self._step_in_range({"value": self.step})]
        return int(min(max(proposal["value"], 0), len(step.rewrites)))

    def _open(self) -> None:
        self._steps = list(_steps(self._parts[self.signature]))
        self._shown: tuple[int, int] | None = None
        self._menu = [
            {"name": printable(s.name), "isStage": not s.record}
            | {"rewrites": len(s.rewrites), "decisions": len(s.decisions)}
            for s in self._steps
        ]
        self.go(self.steps[0])
        self._show()

    def _find(self, key: str, name: str) -> tuple[str, set[str]]:
        return name, tracing.sources_of(self._parts[key], name)

    def _pick(self, item: Item) -> None:
        """A click follows the sources of that very node, which its name alone may not tell."""
        self.selected = item.name if item.node and item.name else None
        self._selection: set[str] = set(item.node.sources if item.node else ())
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
            step = step._replace(decisions=())  # They belong to the whole pass.
        changes = Changes(self.before, self.after, has_same_derivation)
        marks = [step.marks(graph) | changes.marks(i) for i, graph in enumerate(changes.graphs)]
        counts = ", ".join(map(" ".join, changes.overview().figures))
        with self.hold_sync():
            self._view = {
                "position": self._shown,
                "title": printable(title),
                "caption": dotted(counts, step.description),
                "panes": self._replace_panes(*map(Pane, changes.levels(depth=1), marks)),
                "decisions": sendable([_entry(step.name, each) for each in step.decisions]),
            }
            self._follow()

    @observe("selected")
    def _follow(self, _: object = None) -> None:
        """Finds the followed node in both panes, and each rewrite and decision that concerns it."""
        if self.selected is None:
            self._followed = {}
            return
        sources, stops = self._selection, list[tuple[int, int]]()
        decided = tracing.decisions_about(self._parts[self.signature], sources)
        own = {decision for _, decision in decided}
        for index, step in enumerate(self._steps):
            if not own.isdisjoint(step.decisions):
                stops.append((index, 0))
            for number, rewrite in enumerate(step.rewrites, 1):
                if any(tracing.descends(n, sources) for n in (*rewrite.removed, *rewrite.added)):
                    stops.append((index, number))
        self._followed = {
            "name": printable(self.selected),
            "ids": {str(key): pane.descendants(sources) for key, pane in self._panes.items()},
            "stops": stops,
            "decisions": sendable([_entry(run.name, each) for run, each in decided]),
        }
