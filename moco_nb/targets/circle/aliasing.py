"""Keeps onert from reusing the memory of a tensor that a branch or a loop is still to read.

Its CPU backend frees a tensor after the last of its own operators that reads it, but IF and WHILE
belong to another backend. A tensor that no operator of the CPU backend reads is never freed.
"""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.outputs import copy_when_run

rules = Rules()


@rules.optional(tfl["IF"], tfl["WHILE"])
def copy_shared_operands(m: TargetMatch) -> Replacement:
    """Copies each computed operand that has other users too."""
    shared = {x for x in m.inputs if m.producer(x) and m.uses(x) > m.inputs.count(x)}
    if not shared:
        return None
    operands = [copy_when_run(m.profile, m.b, x) if x in shared else x for x in m.inputs]
    return m.write(m.node.op.name, *operands)
