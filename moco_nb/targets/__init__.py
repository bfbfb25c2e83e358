"""From Canonical to a target's dialect, and from that to a file."""

from __future__ import annotations

from importlib import import_module
from typing import Protocol, cast

from moco_nb.formats.files import Files
from moco_nb.ir import Model
from moco_nb.options import Options
from moco_nb.rewrite import Pass


class Exporter(Protocol):
    """A module of this package, named after its format."""

    CHANNELS_LAST: bool
    """The layout that its convolutions and pools take."""
    DIALECTS: tuple[str, ...]
    """The dialects whose ops it can write."""
    KEEPS_SIGNATURES: bool
    """Whether it can write more than one signature."""

    def before_lowering(self, options: Options) -> list[Pass]:
        """Passes on the imported graph, which may keep nodes that are the target's own already."""

    def passes(self, options: Options) -> list[Pass]:
        """They end in the target's dialect. Any node left outside it blocks the conversion."""

    def export(self, model: Model, file_name: str) -> Files:
        """Reads no weights: they are evaluated when the chunks are written."""


def exporter(target: str) -> Exporter:
    return cast("Exporter", import_module(f"moco_nb.targets.{target}.exporter"))
