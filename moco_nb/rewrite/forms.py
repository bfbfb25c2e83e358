"""Other forms of a matched node, which passes and targets both build."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.ir import Node, Value
from moco_nb.rewrite.driver import Match


def redo(b: Builder, node: Node, *first_inputs: Value | None, **attrs: object) -> Value:
    """A node again, with its first inputs and some attributes changed."""
    inputs = (*first_inputs, *node.inputs[len(first_inputs) :])
    return b.emit(node.op, inputs, {**node.attrs, **attrs} if attrs else node.attrs)[0]


def with_unit_height(m: Match) -> Value:
    """A channels-last convolution or pool, with one more spatial axis."""
    geometry = {
        key: ((0, 0) if key == "padding" else 1, *value)
        for key, value in m.attrs.items()
        if isinstance(value, tuple)
    }
    lifted = [m.b.unsqueeze(value, [1]) for value in m.inputs[:2]]
    return m.b.squeeze(redo(m.b, m.node, *lifted, **geometry), [1])
