"""Post-training quantisation, on the Canonical graphs of all signatures together.

The result is in QDQ form: float ops between Dequantize and Quantize, which each target fuses into
its integer kernels. `weight_only` has the float16 and dynamic-range schemes, and `full_integer`
lists the steps of the schemes that quantise activations too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real

from moco_nb.errors import UsageError
from moco_nb.options import Options, one_of
from moco_nb.quantize.prepare import check_request, prepare_for_integers, widen_weights
from moco_nb.quantize.weight_only import check_savings, quantize_weights
from moco_nb.rewrite import History
from moco_nb.rewrite.history import run_together
from moco_nb.schemes import SCHEMES


def quantize(histories: Mapping[str, History], options: Options) -> None:
    """Takes all signatures through the stage "quantized", each on its own samples."""
    options, each = _checked(options), list(histories.values())
    if not options.scheme.weights:
        return
    run_together(each, "quantized", [check_request(options), widen_weights(options)])
    if options.scheme.activations:
        from moco_nb.quantize.full_integer import quantize_activations  # It is slow to import.

        run_together(each, "quantized", [prepare_for_integers(options)])
        quantize_activations(histories, options)
    else:
        graphs = [history.graph for history in each]
        run_together(each, "quantized", [quantize_weights(graphs, options), check_savings])


def _checked(options: Options) -> Options:
    scheme, min_snr = options.scheme, options.min_snr
    io_dtype = one_of("io_dtype", options.io_dtype, ("float32", "int8", "uint8", "int16"))
    io_dtype = None if io_dtype == "float32" else io_dtype
    if options.keep_float and not scheme.weights:
        raise UsageError("keep_float= has no effect without quantize=.")
    given = {"calibration": options.calibration, "min_snr": min_snr, "io_dtype": io_dtype}
    for keyword, value in given.items():
        if value is not None and not scheme.activations:
            calibrated = " or ".join(repr(s.name) for s in SCHEMES.values() if s.activations)
            raise UsageError(f"{keyword}= needs quantize={calibrated}.")
    if io_dtype and io_dtype not in scheme.io_dtypes:
        raise UsageError(f"quantize={scheme.name!r} takes io_dtype={scheme.io_dtypes[0]!r}.")
    if min_snr is not None and not (isinstance(min_snr, Real) and math.isfinite(min_snr)):
        raise UsageError(f"min_snr= takes a number of decibels, such as 30, not {min_snr!r}.")
    if needed := [name for name in options.skip_passes if name in ("calibrate", "round_weights")]:
        raise UsageError(f"The pass {needed[0]!r} cannot be skipped. Leave quantize= out instead.")
    return options._replace(io_dtype=io_dtype)
