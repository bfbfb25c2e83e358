"""Lowerings that several dialects share, and the composites, judged by the real runtimes."""

import numpy as np
import pytest

import moco_nb as mn
from tests.onnx_import import models
from tests.onnx_import.models import Fed, fed, real, row, x

models.restart_seeds()


def heads(count, length, size=4):
    return x(2, count, length, size, opens=(0, 2))


SEEN = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [0, 0, 0, 1, 1]], bool)
QKV, PAST = (heads(4, 3), heads(2, 5), heads(2, 5, 6)), (heads(2, 2), heads(2, 2, 6))
PACKED = x(2, 3, 16, opens=(0, 1)), x(2, 5, 8, opens=(0, 1)), x(2, 5, 12, opens=(0, 1))
ATTENTION = [
    row("Attention", *QKV, v=23),
    row("Attention", *QKV, v=23, is_causal=1, scale=0.3),
    row("Attention", *QKV, Fed(SEEN), v=23),
    row("Attention", *QKV, Fed(SEEN), v=24, is_causal=1),
    row("Attention", *QKV, real(2, 1, 3, 5), v=23, softcap=1.5),
    row("Attention", *QKV, None, *PAST, v=23, is_causal=1, outputs=3),
    row("Attention", *QKV, real(3, 7), *PAST, v=24, is_causal=1, outputs=3),
    row("Attention", *PACKED, v=23, q_num_heads=4, kv_num_heads=2, is_causal=1),
]
RMS_NORM = [
    row("RMSNormalization", x(2, 3, 4, opens=(0,)), real(3, 4), v=23, axis=1),
    row("SimplifiedLayerNormalization", x(2, 3, 4, opens=(0, 1)), real(4), v=17, epsilon=0.1),
]


@pytest.mark.parametrize("case", ATTENTION + RMS_NORM, ids=models.label)
def test_a_source_op_becomes_the_composite(case):
    models.assert_row(case)
    (node,) = mn.load(case.model().SerializeToString()).nodes
    wanted = mn.ops.Attention if case.op == "Attention" else mn.ops.RMSNorm
    assert wanted in [part.op for part in node.lowered]


@pytest.mark.parametrize("keepdims", [0, 1])
def test_an_integer_mean_over_run_time_axes_is_truncated_once(keepdims):
    data = np.int32([[[1, 0], [2, 1]], [[-1, 0], [-2, -1]]])  # Each row's own mean would round.
    case = row("ReduceMean", fed(data), Fed(np.int64([-1, 1])), keepdims=keepdims)
    models.assert_matches(case.model(), case.feeds, [data, np.int64([0, 1])])


def test_a_step_chosen_at_run_time_clamps_as_onnxruntime_does():
    case = row("Slice", x(6), *[Fed(np.int64([n])) for n in (0, 6)], [0], Fed(np.int64([1])))
    bounds = [(-9, -9, -1), (9, -9, -2), (4, 2**63 - 1, -1), (-9, 2**63 - 1, 4), (2, 1, 1)]
    feeds = [[case.feeds[0], *np.int64(one).reshape(3, 1)] for one in bounds]
    models.assert_matches(case.model(), *feeds)
