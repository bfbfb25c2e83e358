"""Branches, loops and calls."""

from __future__ import annotations

from functools import partial

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.control import Regions, replaced, switch, while_regions
from moco_nb.canonical.lowerings.operands import Values
from moco_nb.dialects.stablehlo.dialect import stablehlo
from moco_nb.ir import Value


@stablehlo.op("while")
def while_(b: Builder, *state: Value, regions: Regions) -> Values:
    require(len(regions) == 2, "it needs a condition and a body")
    pairs = enumerate(zip(regions[1].inputs, regions[1].outputs))
    changing = [i for i, (before, after) in pairs if before is not after] or range(len(state))
    return replaced(state, changing, while_regions(b, regions, state, changing, Builder.scalar))


@stablehlo.op("case", "if")
def case(b: Builder, choice: Value, *arguments: Value, regions: Regions) -> Values:
    """An `if` takes its first branch if its condition is true."""
    require(regions, "it has no branch")
    branches = [partial(Builder.inline, graph=region, arguments=arguments) for region in regions]
    if choice.dtype != "bool":
        return switch(b, b.scalar(choice), branches)
    require(len(regions) == 2, "it needs two branches")
    return b.cond(choice, *branches)
