"""A small trained classifier of 8 x 8 handwritten digits, with samples to try it on.

The samples are from "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository, 1998, CC BY 4.0), as scikit-learn ships it, scaled to run from 0 to 1.
The training, calibration and held-out samples do not overlap.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from moco_nb.ir import Array

_FOLDER = Path(__file__).parent


def digits() -> Path:
    """A frozen GraphDef, from "images" [batch, 8, 8, 1] to "probabilities" [batch, 10]."""
    return _FOLDER / "digits.pb"


def digits_onnx() -> Path:
    """The same network in ONNX, where "images" is [batch, 1, 8, 8]."""
    return _FOLDER / "digits.onnx"


def digits_samples() -> tuple[Array, Array]:
    """500 held-out images, [500, 8, 8, 1], and the digit that each shows."""
    return _stored("images"), _stored("labels")


def digits_calibration() -> Array:
    """100 other images, [100, 8, 8, 1], to pass as `calibration=`."""
    return _stored("calibration")


def _stored(name: str) -> Array:
    with np.load(_FOLDER / "digits.npz") as arrays:
        return np.asarray(arrays[name])
