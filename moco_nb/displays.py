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
    """The module that draws, which is imported only when something is shown."""
    return _providers[0]()


class Drawable:
    """Draws itself in a notebook, and describes itself in tables."""

    def __repr__(self) -> str:
        return str(views().plain_text(self))

    def _repr_html_(self) -> str:
        return str(views().html(self))

    def _repr_svg_(self) -> str:
        return str(views().svg(self))

    def table(self) -> DataFrame:
        """A row for each input, constant and node output, with its shape and dtype."""
        return views().table(self)  # type: ignore[no-any-return]

    def summary(self) -> DataFrame:
        """A row for each op: how many nodes, parameters and multiply-adds."""
        return views().summary(self)  # type: ignore[no-any-return]

    def show(self, around: str | None = None, depth: int = 2, **options: Any) -> Any:
        """The picture, or the part of it within `depth` edges of the node `around`."""
        return views().show(self, around, depth, **options)

    def explore(self) -> Any:
        """A widget to pan, zoom, search and inspect the graph."""
        return views().explore(self)
