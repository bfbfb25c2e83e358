"""The display methods that graphs and models share. The package's root says who draws them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame

_providers: list[Callable[[], Any]] = []


def attach(provider: Callable[[], Any]) -> None:
    """Sets what `views` calls. It is called from above, so the compiler depends on no display."""
    _providers[:] = [provider]


def views() -> Any:
    """The package that draws, which is imported only when something is shown."""
    return _providers[0]()


class Displayed:
    """Prints as a header of a few lines, and displays in a notebook as a picture."""

    def __repr__(self) -> str:
        return str(views().overview_of(self))

    def _repr_html_(self) -> str:
        return str(views().default_picture(self)._repr_html_())


class Drawable(Displayed):
    """Draws itself in a notebook, and describes itself in tables.

    The picture of a model has a section for each signature, and its tables have a `signature`
    column. A weight that is shared counts once, where it is first used.
    """

    def _repr_svg_(self) -> str:
        return str(views().default_picture(self)._repr_svg_())

    def table(self) -> DataFrame:
        """A row for each input, constant and node output, with its shape and dtype."""
        return views().table(self)  # type: ignore[no-any-return]

    def summary(self) -> DataFrame:
        """A row for each op: how many nodes, parameters and multiply-adds."""
        return views().summary(self)  # type: ignore[no-any-return]

    def show(self, around: str | None = None, depth: int = 2, **options: Any) -> Any:
        """The picture or a part of it, which can be saved as SVG.

        Of a model, it draws each signature that has the part.

        Args:
            around: Draws what is within `depth` edges of this node, tensor or name scope.
            inside: Draws the content of this group, name scope, or If or While region.
            groups: False draws every node, however many there are.
            constants: True draws the nodes of constant subgraphs too.
            theme: "light" or "dark". By default it is the viewer's.
        """
        return views().show(self, around, depth, **options)

    def explore(self) -> Any:
        """A widget to pan, zoom, search and inspect the graph, or each signature of a model."""
        return views().GraphExplorer(self)
