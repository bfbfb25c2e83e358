"""Gives every spatial op the target's layout, with as few transposes as can be.

Spatial ops are first put between transposes. Ops that work in any axis order then form groups,
each group takes its cheapest order, and the transposes that meet cancel.
"""

from __future__ import annotations

from functools import partial

from moco_nb.passes.layout.boundary import change_io_layout, explain_transposes
from moco_nb.passes.layout.permuting import adopt_layout, assign_layout
from moco_nb.passes.movement import merge_transposes
from moco_nb.rewrite import GraphPass, Pass

__all__ = ["explain_transposes", "layout_passes"]


def layout_passes(channels_last: bool, io_layout: str | None) -> list[Pass]:
    """The passes for a target with this layout, and for the user's `io_layout=`."""
    passes: list[Pass] = [adopt_layout(channels_last), merge_transposes, assign_layout]
    if io_layout:
        change = partial(change_io_layout, channels_last=io_layout == "nhwc")
        passes.insert(0, GraphPass("io_layout", "Lays out image inputs and outputs.", change))
    return [*passes, merge_transposes]
