"""A model: the signatures that share one file."""

from __future__ import annotations

from collections.abc import Mapping

from moco_nb.displays import Drawable
from moco_nb.errors import UsageError, suggestion
from moco_nb.ir.graph import Graph
from moco_nb.ir.provenance import Extras, Source

DEFAULT_SIGNATURE = "serving_default"


class Model(Drawable):
    """A graph for each signature, by key, and what the file holds beside them.

    The first signature is the one that a runtime runs by default. A weight that several of them
    use is stored once.
    """

    def __init__(self, signatures: Mapping[str, Graph], extras: Extras | None = None) -> None:
        """By default the extras are those of the first signature's source."""
        self.signatures = {key: _alone(graph, key) for key, graph in signatures.items()}
        self.extras = self.graph.provenance.extras if extras is None else extras

    @staticmethod
    def of(loaded: Graph | Model) -> Model:
        """A model as it is, or a graph under its own key, and then those loaded with it."""
        if isinstance(loaded, Model):
            return loaded
        graphs = loaded, *loaded.provenance.companions
        return Model({_key_of(each): each for each in graphs})

    @property
    def graph(self) -> Graph:
        """The first signature's graph."""
        return next(iter(self.signatures.values()))

    def left_out(self) -> list[str]:
        """The keys of the sources' signatures that are not in this model."""
        origins = [graph.provenance for graph in self.signatures.values()]

        def is_kept(source: Source | None, key: str) -> bool:
            holders = [each.source for each in origins if each.signature == key and each.source]
            return source is not None and any(map(source.is_same_model, holders))

        missing = [
            key
            for each in origins
            for key in each.signatures
            if key != each.signature and not is_kept(each.source, key)
        ]
        return list(dict.fromkeys(missing))


def _key_of(graph: Graph) -> str:
    return graph.provenance.key or graph.provenance.signature or DEFAULT_SIGNATURE


def _alone(graph: Graph, key: str) -> Graph:
    """The graph as one that, converted by itself, gives a file with just this signature."""
    is_alone = _key_of(graph) == key and not graph.provenance.companions
    return graph if is_alone else graph.with_provenance(key=key, companions=())


def no_such_signature(key: object, known: list[str]) -> UsageError:
    """The error for a key that is not among a model's."""
    listed, nearest = ", ".join(map(repr, known)) or "none", suggestion(str(key), known)
    return UsageError(f"There is no signature {key!r}. The model has {listed}.{nearest}")
