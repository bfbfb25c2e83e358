"""Post-training quantisation, on the Canonical graphs of all signatures together.

The result is in QDQ form: float ops between Dequantize and Quantize, which each target fuses into
its integer kernels. `weights_alone` and `weights_with_samples` list the steps of the float16 and
dynamic-range schemes, and `full_integer` those of the schemes that quantise activations too.
"""

from __future__ import annotations

from collections.abc import Mapping

from moco_nb.options import Options
from moco_nb.quantize.prepare import check_request, prepare_for_integers, widen_weights
from moco_nb.quantize.request import checked_request
from moco_nb.quantize.weight_only import check_savings
from moco_nb.quantize.weights_alone import quantize_without_samples
from moco_nb.rewrite import History
from moco_nb.rewrite.history import run_together
from moco_nb.targets.patterns import check_patterns


def quantize(histories: Mapping[str, History], options: Options) -> None:
    """Takes all signatures through the stage "quantized", each on its own samples."""
    options, each = checked_request(options), list(histories.values())
    if not options.scheme.weights:
        nodes = [node for history in each for node in history.graph.walk()]
        check_patterns("keep_float", options.keep_float, nodes)
        return
    run_together(each, "quantized", [check_request(options), widen_weights(options)])
    if options.scheme.activations:
        from moco_nb.quantize.full_integer import quantize_activations  # It is slow to import.

        run_together(each, "quantized", [prepare_for_integers(options)])
        quantize_activations(histories, options)
        return
    if options.calibration is None:
        quantize_without_samples(histories, options)
    else:
        from moco_nb.quantize.weights_with_samples import quantize_with_samples

        quantize_with_samples(histories, options)
    if options.min_snr is None:  # Otherwise its own note says why the weights are float.
        run_together(each, "quantized", [check_savings])
