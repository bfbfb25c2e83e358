"""Random draws."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.canonical.registry import Ints
from moco_nb.ir import Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import int32

rules = Rules()
OPERATORS = {ops.RandomUniform: "RANDOM_UNIFORM", ops.RandomNormal: "RANDOM_STANDARD_NORMAL"}


@rules.rule(*OPERATORS)
def draw(m: TargetMatch, shape: Value, *, seeds: Ints) -> Replacement:
    """Two zeros mean no seed, so a lone seed is paired with a 1."""
    if not m.profile.has_kernel(operator := OPERATORS[m.node.op], "float32"):
        return m.fail(f"{m.profile.runtime} has no kernel that draws random numbers")
    first, second = (*seeds, 1)[:2] if seeds else (0, 0)
    return m.write(operator, int32(m, shape), seed=first, seed2=second)
