"""The part of a runtime's profile that lists its integer and hybrid kernels.

The quantiser reads it to decide which tensors to round and at what scales. The integer fusion
reads it to turn QDQ patterns, which are float ops between Dequantize and Quantize, into kernels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from moco_nb.canonical import ops
from moco_nb.ir import Node, Op, Quantization
from moco_nb.ir.empty import EMPTY
from moco_nb.schemes import LayerForm

BYTES = ("int8", "uint8")
EVERY_WIDTH = (*BYTES, "int16")

SELECTS, COMPUTES, IGNORES_SCALE = "selects", "computes", "ignores scale"


def _in_bytes(scale: float, unsigned_zero: int) -> dict[str, Quantization]:
    signed_zero = unsigned_zero - 128
    return {"int8": Quantization(scale, signed_zero), "uint8": Quantization(scale, unsigned_zero)}


UNIT_INTERVAL = _in_bytes(2**-8, 0) | {"int16": Quantization(2**-15)}
"""By dtype, the scale and zero point that the TFLite specification fixes for results in [0, 1]."""
SIGNED_UNIT_INTERVAL = _in_bytes(2**-7, 128) | {"int16": Quantization(2**-15)}
"""The same for results in [-1, 1]."""
LOG_PROBABILITY = _in_bytes(2**-4, 255)
"""The same for results in [-16, 0]."""


def layer_forms(activations: str, weights: str) -> frozenset[LayerForm]:
    """The layers with these dtypes, whether their weights are per-channel or per-tensor."""
    return frozenset(LayerForm(activations, weights, each) for each in ("channel", "tensor"))


TFLITE_LAYERS = (
    layer_forms("int8", "int8")
    | layer_forms("int16", "int8")
    | {LayerForm("uint8", "uint8", "tensor")}
)
"""The layers that the TFLite specification has."""


class IntegerKernel(NamedTuple):
    """What one of the target's operators does with quantised activations."""

    dtypes: Collection[str]
    """The dtypes of the activations that it takes."""
    computes: tuple[Op, ...] = ()
    """The Canonical ops that the quantiser prepares for this kernel."""
    role: str = COMPUTES
    """With `SELECTS`, each output element is an input element, so rounding before or after the
    operator is the same. With `IGNORES_SCALE`, the integers give the same result as the reals."""
    keeps_scale: bool = False
    """Whether the output must have the input's scale and zero point."""
    fixed_output: Mapping[str, Quantization] = EMPTY
    """By dtype, the scale and zero point that the output must have."""
    usual_output: Mapping[str, Quantization] = EMPTY
    """By dtype, those that the format's own quantiser gives it, though the kernel takes any."""
    takes_scales: Callable[[str, Sequence[Quantization], Quantization], bool] | None = None
    """Given the dtype, whether the kernel can bring these inputs to this output."""
    is_accurate: Callable[[Node, str], bool] | None = None
    """Whether at this node's sizes the kernel is about as good as rounding the float result."""


class IntegerKernels(NamedTuple):
    """All the integer and hybrid kernels of one runtime."""

    operators: Mapping[str, IntegerKernel]
    """By the name of the operator in the target's format."""
    requantizes: Collection[tuple[str, str]] = ()
    """The pairs of dtypes that one operator converts from and to."""
    hybrid: Collection[str] = ()
    """The operators that take int8 weights with float data, for dynamic-range quantisation."""
    hybrid_pays: Callable[[Node], bool] = lambda layer: True
    """Whether a layer is faster in its hybrid kernel. Any other computes in float."""
    faster_than_float: Collection[str] = ()
    """On a CPU, which runs float kernels between integer ones at little cost, the dtypes whose
    layers are faster than float. Any other runtime is kept as wholly integer as it can be."""
    is_slow_in_bytes: Callable[[Node], bool] = lambda operator: False
    """Whether an operator is faster in float, between DEQUANTIZE and QUANTIZE, than on 8 bits."""
    fused_clamps: Collection[tuple[float, float]] = ((0, math.inf), (0, 6), (-1, 1))
    """The limits of the activation functions that a layer applies before it rounds."""
    gathers_int8: bool = True
    """Whether it can look up the rows of an int8 table, without a copy of it in another dtype."""
    is_qdq: bool = False
    """Whether the file keeps QDQ patterns, which the runtime fuses as it loads. Other runtimes
    read such a file too, so the quantiser also prepares the listed ops that this one lacks."""
    saturates_weight_pairs: bool = False
    """Whether the products of neighbouring int8 weights are added in 16 bits, which saturate."""
    layers: Collection[LayerForm] = TFLITE_LAYERS
    """The forms that its layers take, in those dtypes for which `operators` lists a layer."""

    def without_costs(self) -> IntegerKernels:
        """The same kernels for a runtime whose speeds differ: each is used wherever it is right."""
        costs = "hybrid_pays", "is_slow_in_bytes"
        return self._replace(**{name: self._field_defaults[name] for name in costs})

    def takes(self, form: LayerForm) -> bool:
        """Whether the quantiser may make layers of this form."""
        return form in self.layers and ops.Conv in self.by_canonical_op(form.activations)

    def wide_layer_form(self, form: LayerForm) -> LayerForm:
        """The form of an int16 layer among these. Beside uint8, ONE gives it int16 weights."""
        as_in_one = LayerForm("int16", "int16", "channel")
        is_as_in_one = form.weights == "uint8" and as_in_one in self.layers
        return as_in_one if is_as_in_one else as_in_one._replace(weights="int8")

    def has(self, operator: str, dtype: str) -> bool:
        """Whether the operator of this name takes activations of this dtype."""
        return operator in self.operators and dtype in self.operators[operator].dtypes

    def with_role(self, role: str) -> list[str]:
        """The names of the operators that have this role."""
        return [name for name, kernel in self.operators.items() if kernel.role == role]

    def by_canonical_op(self, dtype: str) -> dict[Op, IntegerKernel]:
        """The Canonical ops to quantise to `dtype`, each with the kernel whose demands to meet.

        An op that keeps its input's scale is always among them, since it costs no calibration.
        """
        return {
            op: kernel
            for kernel in self.operators.values()
            if dtype in kernel.dtypes or self.is_qdq or kernel.keeps_scale
            for op in kernel.computes
        }

    def restricted(self, has: Callable[[str, str], bool]) -> IntegerKernels:
        """These kernels, with only the dtypes for which `has(operator, dtype)` is true."""
        operators = {
            name: kernel._replace(dtypes=[dtype for dtype in kernel.dtypes if has(name, dtype)])
            for name, kernel in self.operators.items()
        }
        return self._replace(operators=operators)
