"""The quantisation schemes that `quantize=` names."""

from __future__ import annotations

from typing import NamedTuple


class Scheme(NamedTuple):
    """How a converted model stores its weights and its activations."""

    name: str
    weights: str | None = None
    """The dtype that weights are stored in, or None if they stay as they are."""
    activations: str | None = None
    """The integer dtype of the activations, which need calibration. None leaves them float."""
    bias: str | None = None
    """The dtype of the biases, which is that of an integer kernel's accumulator."""
    io_dtypes: tuple[str, ...] = ()
    """What `io_dtype=` may be."""
    is_hybrid: bool = False
    """Whether kernels may quantise float data at run time: dynamic-range quantisation."""
    narrows_float64: bool = True
    """Whether float64 is computed in float32."""


EXACT = Scheme("none", narrows_float64=False)
"""What a conversion without `quantize=` uses."""
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("float32"),
        Scheme("float16", weights="float16"),
        Scheme("dynamic", weights="int8", is_hybrid=True),
        Scheme("int8", "int8", "int8", bias="int32", io_dtypes=("int8", "uint8")),
        Scheme("int16x8", "int8", "int16", bias="int64", io_dtypes=("int16",)),
    )
}
