"""Gives every spatial op the target's layout, with as few transposes as can be."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.canonical.windows import to_channels_first, to_channels_last
from moco_nb.rewrite import Match, Pass, Replacement, RulePass

SPATIAL = (
    ops.Conv,
    ops.TransposedConv,
    ops.MaxPool,
    ops.AvgPool,
    ops.Resize,
    ops.DepthToSpace,
    ops.SpaceToDepth,
    ops.LocalResponseNorm,
)


def layout_passes(channels_last: bool, io_layout: str | None) -> list[Pass]:
    adopt = RulePass("adopt_layout", "Gives spatial ops the target's layout, between transposes.")

    @adopt.rule(*SPATIAL)
    def change_layout(m: Match) -> Replacement:
        if m.attrs["channels_last"] == channels_last:
            return None
        into, back = (to_channels_last, to_channels_first)[:: 1 if channels_last else -1]
        rank, images = m.output.rank, 2 if m.node.op.family == "convolution" else 1
        moved = [m.b.transpose(value, into(rank)) for value in m.inputs[:images]]
        attrs = {**m.attrs, "channels_last": channels_last}
        return m.b.transpose(m.b.apply(m.node.op, *moved, *m.inputs[images:], **attrs), back(rank))

    return [adopt]
