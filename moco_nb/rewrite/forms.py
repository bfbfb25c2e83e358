"""Other forms of a matched node, which passes and targets both build."""

from __future__ import annotations

from moco_nb.ir import Value
from moco_nb.rewrite.driver import Match


def with_unit_height(m: Match) -> Value:
    """A channels-last convolution or pool, with one more spatial axis."""
    geometry = {
        key: ((0, 0) if key == "padding" else 1, *value)
        for key, value in m.attrs.items()
        if isinstance(value, tuple)
    }
    lifted = [m.b.unsqueeze(value, [1]) for value in m.inputs[:2]]
    return m.b.squeeze(m.redo(*lifted, **geometry), [1])
