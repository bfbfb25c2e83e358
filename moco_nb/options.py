"""What the user asked for, checked and in normal form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from moco_nb.errors import UsageError
from moco_nb.ir import TensorType
from moco_nb.ir.graph import NO_ATTRS

TARGETS = ("tflite", "circle", "onnx")
QUANTIZE_MODES = ("float32", "float16", "dynamic", "int8", "int16x8")


class Selection(NamedTuple):
    """Which part of a model to load. Names are as the user wrote them: "x" means "x:0"."""

    inputs: Mapping[str, TensorType] | None = None
    outputs: tuple[str, ...] | None = None
    constants: Mapping[str, Any] = NO_ATTRS
    hints: Mapping[str, TensorType] = NO_ATTRS
    signature: str | None = None
    tags: tuple[str, ...] | None = None
    trusted: bool = False
    """Whether code inside the file may run."""

    @property
    def cuts(self) -> list[str]:
        """The tensors whose own producers are not needed."""
        return [*(self.inputs or ()), *self.constants]


class Options(NamedTuple):
    """How to convert."""

    to: str
    quantize: str | None = None
    calibration: Any = None
    keep_float: tuple[str, ...] = ()
    min_snr: float | None = None
    io_dtype: str | None = None
    io_layout: str | None = None
    opset: int | None = None
    custom_ops: tuple[str, ...] = ()
    skip_passes: tuple[str, ...] = ()

    @property
    def asks_for_quantization(self) -> bool:
        given = self.quantize, self.calibration, self.min_snr, self.io_dtype
        return bool(self.keep_float) or any(option is not None for option in given)


def names(keyword: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    if given is None or isinstance(given, str):
        return (given,) if given else ()
    listed = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(name, str) for name in listed):
        raise UsageError(f"{keyword}= takes a list of names, not {given!r}.")
    return listed


def input_types(inputs: Mapping[str, Any] | Iterable[str]) -> dict[str, TensorType]:
    if not isinstance(inputs, Mapping):
        inputs = dict.fromkeys(names("inputs", inputs))
    return {
        name: given if isinstance(given, TensorType) else TensorType(None, given)
        for name, given in inputs.items()
    }


def one_of(keyword: str, given: Any, choices: tuple[str, ...]) -> Any:
    chosen = given.lower() if isinstance(given, str) else given
    if chosen is not None and chosen not in choices:
        raise UsageError(f"{keyword}={given!r} is not one of {', '.join(map(repr, choices))}.")
    return chosen
