"""Opens the two models of `compare`, and pairs their signatures."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product
from typing import Any

from moco_nb.errors import UsageError
from moco_nb.importers import open_source
from moco_nb.ir import Graph, Model
from moco_nb.ir.model import no_such_signature
from moco_nb.loading import load
from moco_nb.options import names
from moco_nb.result import Result
from moco_nb.verify.running.pair import normalized
from moco_nb.verify.running.result import ResultRunner
from moco_nb.verify.running.runner import Runner, Workspace
from moco_nb.verify.running.source import SourceRunner

_FOR_EVERY_SIGNATURE = {"trusted", "tags", "state"}
"""The other keywords of `load` name tensors, so by default they are about one signature."""


def source_runner(graph: Graph, workspace: Workspace) -> Runner:
    """Runs what a graph was imported from. One that was built by hand stands for itself."""
    return SourceRunner(graph, workspace) if graph.provenance.source else Runner(graph)


class Signatures:
    """A runner for each signature of `a` and of `b` that the keywords of `load` ask for."""

    def __init__(self, a: Any, b: Any, keywords: dict[str, Any], workspace: Workspace) -> None:
        self._asked, self._workspace = keywords.pop("signature", None), workspace
        self._keys = {*names("signature", self._asked)} - {"*"}
        keywords = {name: given for name, given in keywords.items() if given is not None}
        is_shared = keywords.keys() - {"trusted"} and _format(a) == _format(b)
        self.ours = ours = self._runners(a, keywords)
        trusted = {"trusted": keywords.get("trusted", False)}
        self.theirs = self._runners(b, keywords if is_shared else trusted)
        if missing := self._keys - {*ours, *self.theirs}:
            raise no_such_signature(min(missing), list(ours))
        self.partners = {key: key for key in ours if key in self.theirs}
        """For each key of `a` that has a counterpart in `b`, the key of that one."""
        if not self.partners and 1 in (len(ours), len(self.theirs)):
            self.partners = dict([max(product(ours, self.theirs), key=self._names_in_common)])
        self.left_out: list[str] = []
        """The signatures that are not compared, though the user did not choose among them."""
        if _is_one_signature(a) or _is_one_signature(b):
            self.ours = {key: ours[key] for key in self.partners}
        elif not self._keys:
            self.left_out = Model({key: runner.graph for key, runner in ours.items()}).left_out()
            self.left_out += [key for key in self.theirs if key not in self.partners.values()]

    def _runners(self, model: Any, keywords: dict[str, Any]) -> dict[str, Runner]:
        """A model that has only one signature gives it, whichever key is asked for."""
        if isinstance(model, Result):
            parts = model.signatures
            if len(parts) > 1 and (missing := self._keys - parts.keys()):
                raise no_such_signature(min(missing), list(parts))
            keys = [key for key in parts if key in self._keys] or parts
            return {key: ResultRunner(parts[key], self._workspace) for key in keys}
        if isinstance(model, Graph):
            graph = load(model, **keywords) if any(keywords.values()) else model
            return {next(iter(Model.of(graph).signatures)): Runner(graph)}
        default = "*" if keywords.keys() <= _FOR_EVERY_SIGNATURE else None
        try:
            loaded = load(model, signature=self._asked or default, **keywords)
        except UsageError as error:
            if not self._keys:
                raise
            loaded = load(model, signature=default, **keywords)
            if isinstance(loaded, Model) and len(loaded.signatures) > 1:
                raise error from None
        graphs = (Model.of(loaded) if isinstance(loaded, Graph) else loaded).signatures
        if isinstance(model, Model):
            return {key: Runner(graph) for key, graph in graphs.items()}
        return {key: source_runner(graph, self._workspace) for key, graph in graphs.items()}

    def _names_in_common(self, keys: tuple[str, str]) -> int:
        return len(_io_names(self.ours[keys[0]]) & _io_names(self.theirs[keys[1]]))

    def lookalikes(self, key: str) -> list[str]:
        """The signatures of `b` whose inputs and outputs are named as those of this one of `a`."""
        own = _io_names(self.ours[key])
        return [other for other, runner in self.theirs.items() if _io_names(runner) == own]


def _io_names(runner: Runner) -> set[str]:
    return set(map(normalized, (*runner.graph.input_names, *runner.graph.output_names)))


def _format(model: Any) -> object:
    is_loaded = isinstance(model, Result | Graph | Model | Mapping)
    return id(model) if is_loaded else open_source(model).importer


def _is_one_signature(model: Any) -> bool:
    """Whether the user has picked one signature, so that no others are expected of it."""
    is_view = isinstance(model, Result) and len(model.signatures) < len(model.model.signatures)
    return is_view or isinstance(model, Graph)
