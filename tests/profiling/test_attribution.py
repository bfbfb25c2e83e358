"""How what a runtime reports becomes the time of each operator."""

import pytest

from moco_nb.profiling.partitions import owners
from moco_nb.profiling.spans import Span, own_times
from moco_nb.verify.running.process import CannotRun

CONV, DENSE = "Convolution (NHWC, F32) IGEMM", "Fully Connected (NC, F32) GEMM"
ADD, CLAMP, CONVERT = "Add (ND)", "Clamp (NC)", "Convert (NC)"


@pytest.mark.parametrize(
    ("ops", "kernels", "expected"),
    [
        ("PAD CONV_2D RELU CONV_2D", [CONV, DENSE], [1, 3]),
        ("ADD FULLY_CONNECTED", [ADD, CONVERT, DENSE], [0, 1, 1]),
        ("ADD PAD CONV_2D", [ADD, CLAMP, CONV], [0, 0, 2]),
        ("DEQUANTIZE CONV_2D", [CONV], [1]),
        ("SQUARE MEAN", ["Mean Squared (ND) Reduce2"], [1]),
        ("ADD SQUARE SUM DEQUANTIZE CONV_2D", [ADD, "Normalize (NC)", CONV], [0, 2, 4]),
        ("ADD ADD FULLY_CONNECTED", [DENSE, ADD, ADD], [2, 2, 2]),
        ("CUSTOM", ["Unpooling (NHWC)"], [0]),
        ("RESHAPE", [], []),
    ],
)
def test_each_kernel_goes_to_its_operator(ops, kernels, expected):
    assert owners(ops.split(), kernels) == expected


def run(start, body):
    inner = [Span(start + 1, body, "body"), Span(start + 2 + body, body, "body")]
    return [*inner, Span(start, 2 * body + 10, "loop"), Span(start, 2 * body + 12, None)]


def test_a_loop_loses_the_time_of_its_body_and_the_warm_up_does_not_count():
    times, runs = own_times([*run(0, 400), *run(1000, 20), *run(2000, 30), *run(3000, 90)], 3)
    assert runs == 3
    assert times == {"body": (pytest.approx(60e-6), 2), "loop": (pytest.approx(10e-6), 1)}


def test_a_trace_that_ends_before_its_first_run_is_refused():
    with pytest.raises(CannotRun, match="more steps"):
        own_times(run(0, 20)[:-1], 1)
