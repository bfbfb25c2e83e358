"""How far apart two models may be, given the precision in which each computes."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Graph
from moco_nb.ir.emitter import flattened
from moco_nb.measures import Error as Error
from moco_nb.measures import is_float as is_float

TOLERANCE = 1e-4
_HALF_BITS = 11


class Criterion(NamedTuple):
    """A float passes within `tolerance` of the largest magnitude, or at `min_snr` dB or more."""

    tolerance: float = TOLERANCE
    min_snr: float | None = None
    weight_bits: int = 0
    activation_bits: int = 0
    """Where these are set, the noise must also be about what rounding to so many bits leaves."""

    def accepts(self, error: Error, is_float: bool) -> bool:
        if not is_float:
            return error.unequal <= (0 if self.min_snr is None else error.count // 5)
        return error.relative <= self.tolerance or (
            self.min_snr is not None and error.snr >= self.min_snr
        )

    def __str__(self) -> str:
        if self.min_snr is None:
            return f"within {self.tolerance:.0e} of the largest magnitude".replace("e-0", "e-")
        explained = " no more noise than rounding explains," * bool(self.weight_bits)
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


def criterion_for(before: Precision, after: Precision, weight_bits: int = 8) -> Criterion:
    """Two runtimes round quantised numbers differently, but by less than quantising does."""
    if Precision.QUANTIZED in (before, after):
        return Criterion(TOLERANCE, 15 if before == after else 10, weight_bits, 8)
    if before == after != Precision.HALF:
        return Criterion()
    return Criterion(TOLERANCE, 30, _HALF_BITS, _HALF_BITS)


def narrowest_weights(graph: Graph) -> int:
    """The bits of the narrowest integers in a graph of any dialect, up to 8."""
    dtypes = {value.type.dtype for node in graph.walk() for value in node.inputs if value}
    return next((bits for bits in (2, 4) if {f"int{bits}", f"uint{bits}"} & dtypes), 8)


def channel_axes(graph: Graph) -> dict[int, tuple[int, ...]]:
    """By rank, the axes that may hold channels; the last for any rank that is not listed."""
    layouts = {node.attrs.get("channels_last") for node in flattened(graph.nodes)} - {None}
    images = (1,) if layouts == {False} else ()
    return {0: (), 1: (0,), 2: (1,), 3: (1, 2), 4: images or (3,), 5: images or (4,)}
