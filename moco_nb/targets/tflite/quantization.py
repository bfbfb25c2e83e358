"""QUANTIZE and DEQUANTIZE, and weights that stay quantised in the file."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Array, Constant, Quantization, TensorType, Value
from moco_nb.ir.dtypes import SIGNED
from moco_nb.ir.inference import evaluate
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.tflite.kernels import legalize

_SUB_BYTE = "int4", "uint4"


def _has_kernel(dtype: str, quantization: Quantization | None) -> bool:
    if quantization is None:
        return dtype == "float16"
    if dtype == "int16":
        return quantization.axis is None and not quantization.zero_points.any()
    return dtype in ("int8", "uint8")


@legalize.rule(ops.Quantize)
def quantize(m: Match) -> Replacement:
    if m.inputs[0].dtype == "float32" and _has_kernel(m.attrs["dtype"], m.attrs["quantization"]):
        return m.become(tfl["QUANTIZE"], *m.inputs)
    return None


@legalize.rule(ops.Dequantize)
def dequantize(m: Match) -> Replacement:
    """The kernel reads the parameters from its input's type."""
    (x,), quantization = m.inputs, m.attrs["quantization"]
    if x.const:
        stored = Value.constant(x.const, x.name, quantization)
        stored.origin = x.origin
        return m.become(tfl["DEQUANTIZE"], x if x.type == stored.type else stored)
    if quantization is None or not _has_kernel(x.dtype, quantization):
        return None
    if x.type.quantization != quantization:
        labelled = TensorType.of(x.dtype, x.type.shape, quantization)
        options = {"in_data_type": x.dtype, "out_data_type": x.dtype}
        (x,) = m.b.emit_typed(tfl["CAST"], [x], options, [labelled])
    return m.become(tfl["DEQUANTIZE"], x)


expand_constants = RulePass(
    "expand_constants", "Dequantises the constants that no kernel can, such as int32 biases."
)


@expand_constants.rule(tfl["DEQUANTIZE"])
def expand_constant(m: Match) -> Replacement:
    (x,) = m.inputs
    if not x.const or _has_kernel(x.dtype, x.type.quantization):
        return None
    stored: Constant = x.const
    quantization = x.type.quantization
    if stored.dtype in _SUB_BYTE:
        dtype = "int8" if stored.dtype in SIGNED else "uint8"
        wider = Constant(
            dtype, stored.shape, lambda: stored.numpy().astype(dtype), stored.steps + 1
        )
        return m.become(m.node.op, Value.constant(wider, x.name, quantization))

    def reals() -> Array:
        return evaluate(
            ops.Dequantize, [stored.numpy()], {"quantization": quantization}, ["float32"]
        )[0]

    return Value.constant(Constant("float32", stored.shape, reals, stored.steps + 1))
