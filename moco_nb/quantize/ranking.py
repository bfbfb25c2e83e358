"""Estimates the noise that each unit makes at the outputs, from a bounded number of runs.

Noise powers add up, so units can be tried in groups, and only the noisiest groups split further.
This is adaptive group testing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from moco_nb.ir import Value
from moco_nb.progress import progress

Unit: TypeAlias = tuple[Value, ...]
"""Nodes that change precision together: a loop, or a weight's users with their activations."""


class Share(NamedTuple):
    """The power of one unit's noise, over that of the output's signal."""

    noise: float
    is_measured: bool
    """Whether it was tried alone. Otherwise it has a part of its group's noise."""


def noise_shares(
    units: Sequence[Unit],
    noise_of: Callable[[Sequence[Unit]], float],
    own_noises: Callable[[], Mapping[Unit, float]],
    probes: int,
) -> dict[Unit, Share]:
    """Calls `noise_of`, which quantises only the units that it is given, at most `probes` times.

    `own_noises` gives each unit's noise at its own result, by which a group's noise is shared out.
    """
    if len(units) <= probes:
        return {unit: Share(noise_of([unit]), True) for unit in progress(units, "Ranking layers")}
    own, count = own_noises(), max(probes // 2, 1)
    runs = [units[len(units) * i // count : len(units) * (i + 1) // count] for i in range(count)]
    noises = {tuple(group): noise_of(group) for group in progress(runs, "Ranking layers")}
    for _ in progress(range((probes - count) // 2), "Ranking the noisiest layers"):
        noisiest = max((group for group in noises if len(group) > 1), key=noises.__getitem__)
        del noises[noisiest]
        ordered, half = tuple(sorted(noisiest, key=own.__getitem__)), (len(noisiest) + 1) // 2
        noises |= {part: noise_of(part) for part in (ordered[:half], ordered[half:])}
    return {
        unit: Share(noise * (own[unit] / sum(map(own.__getitem__, group))), len(group) == 1)
        for group, noise in noises.items()
        for unit in group
    }
