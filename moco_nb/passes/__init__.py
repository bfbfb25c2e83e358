"""The passes on Canonical, in the order in which they run."""

from __future__ import annotations

from moco_nb.passes.cleanup import (
    canonicalize,
    fold_constants,
    remove_dead_nodes,
    remove_identities,
)
from moco_nb.passes.layout import layout_passes
from moco_nb.rewrite import Pass

__all__ = ["canonicalize", "layout_passes", "simplifications"]


def simplifications() -> list[Pass]:
    return [fold_constants, remove_dead_nodes, remove_identities]
