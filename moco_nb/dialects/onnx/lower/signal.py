"""Fourier transforms. A last axis of size 2 holds real and imaginary parts; of size 1, reals."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb import limits
from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings import fourier
from moco_nb.canonical.lowerings.control import on_axis
from moco_nb.canonical.lowerings.operands import Values, cut_or_padded
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import dtype_of, optional
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Value

_TWIDDLE_DRIFT = 4.5e-7
"""The measured angle by which rounded twiddle factors turn the results of onnxruntime's FFT."""


def _parts(b: Builder, x: Value) -> fourier.Signal:
    """The real part of a signal, and its imaginary part if it has one."""
    require(x.static_dim(-1) in (1, 2), "its last axis must have size 1 or 2")
    real, *imaginary = b.unstack(x, -1)
    return real, imaginary[0] if imaginary else None


def _onnxruntime_residue(length: int, bins: int) -> Array:
    """Gives the first and the middle bin's imaginary parts the signs that onnxruntime's have.

    They are zero in theory, so a rounding error decides whether a phase is pi or -pi. That error
    is systematic, and a network that reads phases, as Kokoro does, depends on it. It comes from
    the float32 angles of Bluestein's algorithm, and is scaled down here to keep only its sign.
    """
    steps, residue = np.arange(length), np.zeros((length, bins))
    is_bluestein = bool(length & (length - 1))
    counts = steps.astype(np.float32)
    chirp = (np.float32(np.pi) * counts * counts / np.float32(length)).astype(np.float64)
    for k in (k for k in range(bins) if 2 * k % length == 0 and (k or is_bluestein)):
        angles = chirp + chirp[k] - chirp[abs(steps - k)] if is_bluestein else np.pi * steps
        residue[:, k] = -np.sin(angles + _TWIDDLE_DRIFT)
    return residue * 2**-10


@onnx.op("DFT")
def dft(
    b: Builder, x: Value, *rest: Any, opset: int, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    given_length, chosen = optional(b, rest, None, axis if opset < 20 else -2, dtype="int32")

    def transform(b: Builder, real: Value, imag: Value | None) -> Values:
        if inverse and onesided:
            length = b.size(given_length or b.maximum((b.dim(real, -1) - 1) * 2, 1))
            return [fourier.inverse_real_dft(b, real, imag or b.fill_like(real, 0), length)]
        if given_length:
            real = cut_or_padded(b, real, b.size(given_length))
            imag = imag and cut_or_padded(b, imag, b.size(given_length))
        return fourier.dft(b, (real, imag), inverse, onesided, _onnxruntime_residue)

    def along(b: Builder, axis: int) -> Value:
        parts = transform(b, *_parts(b, b.move_axis(x, axis, -2)))
        return b.move_axis(b.stack(parts, -1), -2, axis)

    return on_axis(b, b.wrap_indices(chosen, x.rank), x.rank - 1, along)


@onnx.op("STFT")
def stft(b: Builder, signal: Value, step: Value, *rest: Any, onesided: int = 1) -> Value:
    window, frame_length = optional(b, rest, None, None)
    signal = signal if signal.rank == 3 else b.unsqueeze(signal, [2])
    total = b.dim(signal, 1)
    length = b.dim(window, 0) if window else b.size(frame_length or total)
    starts = b.range(0, total - length + 1, b.size(step))
    frames = b.gather(signal, b.unsqueeze(starts, [1]) + b.range(0, length), 1)
    frames = frames * b.unsqueeze(window, [1]) if window else frames
    return b.stack(fourier.dft(b, _parts(b, frames), False, onesided, _onnxruntime_residue), -1)


@onnx.op("MelWeightMatrix")
def mel_weight_matrix(b: Builder, *operands: Value, output_datatype: int = 1) -> Value:
    """Triangles between whole frequency bins, evenly spaced in mels."""
    bands, length, rate, *hertz = (x.item for x in operands)
    if (length // 2 + 1) * max(bands, 1) > limits.FOLD_GROWTH_BYTES:
        raise Unsupported("its matrix is too large")
    low, high = np.log10(1 + np.array(hertz) / 700)
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = (length + 1) * 700 * (10**mels - 1) // rate
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    offsets = np.arange(length // 2 + 1)[:, None] - centre
    widths = np.maximum(np.where(offsets < 0, centre - left, right - centre), 1)
    return b.const(np.maximum(1 - abs(offsets) / widths, 0), dtype_of(output_datatype))
