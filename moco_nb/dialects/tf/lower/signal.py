"""Fourier transforms and the audio front end."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.complex import joined, parts, squared_magnitude
from moco_nb.canonical.lowerings.fourier import dft, dft_along, inverse_real_dft
from moco_nb.canonical.lowerings.operands import arange, cut_or_padded
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value

_AXES = {"": 1, "2D": 2, "3D": 3}
_SMALLEST_ENERGY = 1e-12


@tf.op(*[f"{kind}{suffix}" for kind in ("FFT", "IFFT") for suffix in _AXES])
def fft(b: Builder, z: Value, *, op_name: str) -> Value:
    direction, suffix = op_name.split("FFT")
    return joined(b, *dft_along(b, parts(b, z), range(-_AXES[suffix], 0), direction == "I"))


@tf.op(*[f"RFFT{suffix}" for suffix in _AXES])
def real_fft(b: Builder, x: Value, lengths: Value) -> Value:
    sizes = b.elements(lengths)
    for axis, size in enumerate(sizes, -len(sizes)):
        x = cut_or_padded(b, x, size, axis)
    return joined(
        b, *dft_along(b, dft(b, (x, None), one_sided=True), range(-len(sizes), -1), False)
    )


@tf.op(*[f"IRFFT{suffix}" for suffix in _AXES])
def inverse_real_fft(b: Builder, z: Value, lengths: Value) -> Value:
    *outer, length = b.elements(lengths)
    real, imag = parts(b, z)
    axes = range(-1 - len(outer), -1)
    for axis, size in zip(axes, outer):
        real, imag = cut_or_padded(b, real, size, axis), cut_or_padded(b, imag, size, axis)
    return inverse_real_dft(b, *dft_along(b, (real, imag), axes, True), length)


@tf.op("AudioSpectrogram")
def audio_spectrogram(
    b: Builder, audio: Value, *, window_size: int, stride: int, magnitude_squared: bool
) -> Value:
    """From [samples, channels] to [channels, frames, bins], under a periodic Hann window."""
    require(1 < window_size <= 2**20 and stride > 0, "its window or its stride is out of range")
    count = b.maximum(b.floor_div(b.dim(audio, 0) + (stride - window_size), stride), 0)
    places = b.unsqueeze(arange(b, count) * stride, [1]) + arange(b, window_size)
    frames = b.gather(b.transpose(audio, (1, 0)), places, 1)
    window, length = np.hanning(window_size + 1)[:-1], 1 << (window_size - 1).bit_length()
    # The kernel works in float64. In float32 a steady level would bury the quiet bins in rounding,
    # which a logarithm then magnifies, so each frame's level is transformed apart from the rest.
    level, steady = b.gather(frames, [0], 2), np.fft.rfft(window, length)
    padded = cut_or_padded(b, (frames - level) * window, length)
    real, imag = dft(b, (padded, None), one_sided=True)
    power = squared_magnitude(b, (real + level * steady.real, imag + level * steady.imag))
    return power if magnitude_squared else b.sqrt(power)


@tf.op("Mfcc")
def mfcc(
    b: Builder,
    power: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Value:
    """Triangular filters evenly spaced in mels, then a logarithm and a cosine transform."""
    channels, bins = filterbank_channel_count, power.static_dim(2)
    require(0 < dct_coefficient_count <= channels <= 2**12, "its channel counts are out of range")
    dtype = "float64" if sample_rate.const else "float32"
    low, high = np.log1p(np.array([lower_frequency_limit, upper_frequency_limit]) / 700)
    bin_width = b.cast(sample_rate, dtype) / (2 * (bins - 1))
    numbers = b.unsqueeze(arange(b, bins, dtype), [1])
    position = (b.log1p(numbers * (bin_width / 700)) - low) * ((channels + 1) / (high - low))
    filters = b.relu(1 - abs(position - np.arange(1, channels + 1)))
    first = b.floor(lower_frequency_limit / bin_width + 1.5)
    filters = b.cast(b.where(b.less(numbers, first), 0, filters), "float32")
    energies = b.log(b.maximum(b.matmul(b.sqrt(power), filters), _SMALLEST_ENERGY))
    turns = np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count))
    y = energies @ b.const(np.sqrt(2 / channels) * np.cos(turns * np.pi / channels), "float32")
    # The kernels give zeros if the upper limit is beyond the spectrum.
    return b.where(b.less(upper_frequency_limit / bin_width, bins), y, 0)
