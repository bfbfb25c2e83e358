"""How far apart two models may be, given the precision in which each computes."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Graph
from moco_nb.ir.emitter import flattened
from moco_nb.measures import Error

TOLERANCE = 1e-4
_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}


class Grids(NamedTuple):
    """How finely a model holds its numbers."""

    weight_bits: int
    activation_bits: int
    is_calibrated: bool = False
    """Whether each activation has a fixed range, and not one that follows each input."""


_HALF = Grids(11, 11)
_INT16_BITS = 12
"""The kernels for 16-bit integers use tables and shifts that lose the last few bits."""


class Criterion(NamedTuple):
    """A float passes within `tolerance` of the largest magnitude, or at `min_snr` dB or more."""

    tolerance: float = TOLERANCE
    min_snr: float | None = None
    grids: Grids | None = None
    """Where these are known, the noise must also be about what rounding to them leaves."""

    def accepts(self, error: Error, is_float: bool) -> bool:
        if not is_float:
            return error.unequal <= (0 if self.min_snr is None else error.count // 5)
        return error.relative <= self.tolerance or (
            self.min_snr is not None and error.snr >= self.min_snr
        )

    def __str__(self) -> str:
        if self.min_snr is None:
            return f"within {self.tolerance:.0e} of the largest magnitude".replace("e-0", "e-")
        explained = " no more noise than rounding explains," * bool(self.grids)
        return f"{self.min_snr:g} dB or more in what varies,{explained} and no ruined channel"


class Precision(IntEnum):
    FULL = 0
    HALF_WEIGHTS = 1
    HALF = 2
    QUANTIZED = 3


def precision_of(graph: Graph) -> Precision:
    """The coarsest numbers in a graph of any dialect."""
    found = Precision.FULL
    for node in graph.walk():
        for part in (node, *(node.lowered or ())):
            values = list(filter(None, (*part.inputs, *part.outputs)))
            is_rounding = part.op is ops.FakeQuant or part.op.name.lower().endswith(
                "quantizelinear"
            )
            if (
                is_rounding
                or part.attrs.get("quantization")
                or any(v.type.quantization for v in values)
            ):
                return Precision.QUANTIZED
            for value in values:
                if value.type.dtype in ("float16", "bfloat16"):
                    found = max(found, Precision.HALF_WEIGHTS if value.const else Precision.HALF)
    return found


def criterion_for(before: Precision, after: Precision, graphs: Sequence[Graph]) -> Criterion:
    """Two runtimes round quantised numbers differently, but by less than quantising does."""
    if Precision.QUANTIZED in (before, after):
        return Criterion(TOLERANCE, 15 if before == after else 10, _coarsest_grids(graphs))
    return Criterion() if before == after != Precision.HALF else Criterion(TOLERANCE, 30, _HALF)


def _coarsest_grids(graphs: Sequence[Graph]) -> Grids:
    """Without calibrated activations, a layer may still round its input to 8 bits as it runs."""
    weights, activations = {8}, set[int]()
    for node in (node for graph in graphs for node in graph.walk()):
        weights |= {_BITS.get(v.type.dtype or "", 8) for v in node.inputs if v and v.const}
        for part in flattened([node]):
            if part.op is ops.FakeQuant and not part.output.const:
                low, high = part.attrs["levels"]
                activations.add(min(int(high - low).bit_length(), _INT16_BITS))
            elif part.op is ops.Quantize and not part.output.const:
                activations.add(_BITS.get(part.output.dtype, _INT16_BITS))
    return Grids(min(weights), min(activations, default=8), is_calibrated=bool(activations))


def channel_axes(graph: Graph) -> dict[int, tuple[int, ...]]:
    """By rank, the axes that may hold channels; the last for any rank that is not listed."""
    layouts = {node.attrs.get("channels_last") for node in flattened(graph.nodes)} - {None}
    images = (1,) if layouts == {False} else ()
    return {0: (), 1: (0,), 2: (1,), 3: (1, 2), 4: images or (3,), 5: images or (4,)}
