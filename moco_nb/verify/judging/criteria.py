"""How far apart two models may be, given the precision in which each computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node
from moco_nb.ir.emitter import flattened
from moco_nb.ir.empty import EMPTY
from moco_nb.measures import Error
from moco_nb.quantize.weight_only import FORMATS
from moco_nb.targets.profile import Accuracy
from moco_nb.verify.running.runners import Runner

TOLERANCE = 1e-4
_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}
_HALVES = "float16", "bfloat16"
_HALF_BITS = 11
_ONNX_QUANTIZED = "quantizelinear", "matmulnbits", "gatherblockquantized"
"""The ops that show a graph to be quantised before it is lowered, as its types have no scales."""


class WeightFormat(NamedTuple):
    """How finely a weight is held."""

    bits: int
    block_size: int = 0
    """How many elements in a row share a scale; 0 if the whole tensor does."""


class BitWidths(NamedTuple):
    """How finely a model holds its numbers."""

    weights: WeightFormat
    """The format of any weight that is not in `by_size`."""
    activations: int
    is_calibrated: bool = False
    """Whether each activation has a fixed range, and not one that follows each input."""
    by_size: Mapping[int, WeightFormat] = EMPTY
    """The formats of weights by their numbers of elements, which no change of layout alters."""


class Criterion(NamedTuple):
    """A float passes within `tolerance` of the largest magnitude, or at `min_snr` dB or more."""

    tolerance: float = TOLERANCE
    min_snr: float | None = None
    widths: BitWidths | None = None
    """Where these are known, the noise must also be about what rounding to them leaves."""
    accuracy: Accuracy = Accuracy()
    """What the runtime's kernels are known to lose."""
    has_same_weights: bool = False
    """Whether only weights are quantised, and should be equal: all noise is then a kernel's."""

    @property
    def is_noisy(self) -> bool:
        """Whether noise is expected, so that a signal-to-noise ratio decides."""
        return self.min_snr is not None

    def accepts(self, error: Error, is_float: bool) -> bool:
        """Whether the error is small enough, whatever its cause."""
        if not is_float:
            return error.unequal <= (error.count // 5 if self.is_noisy else 0)
        is_clear = self.min_snr is not None and error.snr >= self.min_snr
        return error.relative <= self.tolerance or is_clear

    def __str__(self) -> str:
        if self.min_snr is None:
            return f"within {self.tolerance:.0e} of the largest magnitude".replace("e-0", "e-")
        explained = " no more noise than rounding explains," * bool(self.widths)
        return f"{self.min_snr:g} dB or more in what varies,{explained} and no ruined channel"


class Precision:
    """The kinds of number in a model of any dialect."""

    def __init__(self, runner: Runner) -> None:
        nodes = [part for node in runner.graph.walk() for part in (node, *(node.lowered or ()))]
        values = {value for node in nodes for value in (*node.inputs, *node.outputs) if value}
        halves = [value for value in values if value.type.dtype in _HALVES]
        self.has_halves, self.computes_in_half = bool(halves), not all(v.const for v in halves)
        self.is_quantized = any(map(_quantizes, nodes)) or any(v.type.quantization for v in values)
        self.accuracy = runner.profile.accuracy if runner.profile else Accuracy()
        self.activation_bits: set[int] = set()
        """The widths of the activations that have calibrated ranges."""
        self.weights: dict[int, WeightFormat] = {}
        """By number of elements, the coarsest format of the quantised weights."""
        self.constant_sizes: set[int] = set()
        self.rounds_activations = False
        for node in flattened(runner.canonical.walk()) if self.is_quantized else ():
            self._add(node)

    def _add(self, node: Node) -> None:
        if node.op in (ops.FakeQuant, ops.Quantize, ops.Round) and not node.output.const:
            self.rounds_activations, most = True, self.accuracy.int16_bits
            if node.op is ops.FakeQuant:
                low, high = node.attrs["levels"]
                self.activation_bits.add(min(int(high - low).bit_length(), most))
            elif node.op is ops.Quantize:
                self.activation_bits.add(_BITS.get(node.output.dtype, most))
        for value in (value for value in node.inputs if value and value.const):
            self.constant_sizes.add(size := value.type.size or 0)
            if q := node.attrs.get("quantization") or value.type.quantization:
                bits = _BITS.get(value.dtype, 8)
                has_blocks = bits < 8 and q.axis is not None
                held = WeightFormat(bits, has_blocks * (q.block_size or size // q.scales.size))
                self.weights[size] = min(held, self.weights.get(size, held))

    def has_weights_of(self, other: Precision) -> bool:
        """Whether both have low-bit weights, and the same formats for all quantised ones."""
        return self.weights == other.weights and any(f.bits < 8 for f in self.weights.values())

    @property
    def is_weight_only(self) -> bool:
        """Whether it has quantised weights, and computes with them in float32."""
        return self.is_quantized and not (self.rounds_activations or self.computes_in_half)


def _quantizes(node: Node) -> bool:
    is_rounding = node.op is ops.FakeQuant or node.op.name.lower().endswith(_ONNX_QUANTIZED)
    return is_rounding or bool(node.attrs.get("quantization")) or _widens_weights(node)


def _widens_weights(node: Node) -> bool:
    """ONNX files also dequantise a layer's weights by a Cast and a Mul."""
    if node.op is not ops.Cast or not (weights := node.inputs[0].const):
        return False
    is_large = len(weights.shape) > 1 and weights.size >= FORMATS["int8"].fewest_elements
    return is_large and weights.dtype == "int8" and node.output.dtype == "float32"


def criterion_for(before: Precision, after: Precision, is_quantized_anew: bool) -> Criterion:
    """The criterion for two models. `is_quantized_anew` says that we rounded what `before` has."""
    if before.is_quantized or after.is_quantized:
        activations = before.activation_bits | after.activation_bits
        # Without calibrated ranges, a hybrid kernel may still round its input to 8 bits.
        widths = BitWidths(WeightFormat(8), min(activations, default=8), bool(activations))
        if new := {n: f for n, f in after.weights.items() - before.weights.items() if f.bits < 8}:
            # A weight whose size the other model lacks was fused or split, and may be any of these.
            by_size = dict.fromkeys(after.constant_sizes, widths.weights) | new
            widths = widths._replace(weights=min(new.values()), by_size=by_size)
        # Two runtimes round quantised numbers differently, but by less than quantising does.
        are_both = before.is_quantized and after.is_quantized and not is_quantized_anew
        return Criterion(TOLERANCE, 15 if are_both else 10, widths, after.accuracy)
    had_halves = before.has_halves and not is_quantized_anew
    if before.computes_in_half or after.computes_in_half or had_halves != after.has_halves:
        return Criterion(TOLERANCE, 30, BitWidths(WeightFormat(_HALF_BITS), _HALF_BITS))
    return Criterion(accuracy=after.accuracy)


def channel_axes(graph: Graph) -> Callable[[int], tuple[int, ...]]:
    """For the rank of a tensor, the axes that may hold its channels."""
    layouts = {node.attrs.get("channels_last") for node in flattened(graph.nodes)} - {None}
    known = {0: (), 3: (1, 2)} | ({4: (1,), 5: (1,)} if layouts == {False} else {})
    return lambda rank: known.get(rank, (rank - 1,))
