import numpy as np
import pytest

import moco_nb as mn
from moco_nb import limits
from tests.support import assert_converts

MB = 2**18  # float32 elements


def ramp(count, dtype="float32"):
    return (np.arange(count) % 100).astype(dtype)


GROWING = {
    "doubling": lambda b, c: b.concat([c, c], 0),
    "two routes": lambda b, c: b.concat([b.neg(c), b.abs(c)], 0),
    "views": lambda b, c: b.concat([b.identity(c), b.reverse(c, [0])], 0),
    "broadcasts": lambda b, c: b.concat([c, b.fill([MB], 1.0, "float32")], 0),
    "splats": lambda b, c: b.concat([c, b.const(np.broadcast_to(np.float32(1), [MB]))], 0),
    "padding": lambda b, c: b.pad(c, [(MB, 0)]),
    "pieces": lambda b, c: b.concat([c, b.slice_axis(c, 0, 0, MB)], 0),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_chain_of_folds_stops_at_the_limit(name):
    b = mn.Builder()
    c = b.const(ramp(4))
    for _ in range(23):
        c = GROWING[name](b, c)
    largest = max(node.output.const.nbytes for node in b.nodes if node.output.const)
    assert limits.FOLD_GROWTH_BYTES / 2 < largest < limits.FOLD_GROWTH_BYTES + 1024


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_what_is_not_folded_is_computed(to):
    b = mn.Builder()
    c = b.const(ramp(4))
    for _ in range(20):
        c = b.concat([c, c], 0)
    graph = b.graph({"y": b.gather(c, b.input("i", "int32", [2]))})
    result = assert_converts(graph, to, [np.array([1, 2**22 - 1], "int32")])
    assert result.nbytes < limits.FOLD_GROWTH_BYTES + 4096


def test_strings_and_results_of_unknown_size_are_limited_too():
    b = mn.Builder()
    words = b.const(np.array([b"a"], object))
    for _ in range(21):
        words = b.concat([words, words], 0)
    assert not words.const
    assert not b.apply(mn.ops.NonZero, b.fill([8] * 6, True, "bool")).const


def test_stored_weights_fold_at_any_size():
    b = mn.Builder()
    halves = [b.cast(b.const(ramp(MB, "float16")), "float32") for _ in range(12)]
    joined = b.concat([b.concat(halves[:6], 0), b.concat(halves[6:], 0)], 0)
    assert b.mul(joined, 2.0).const
    assert b.concat(b.split(joined, 0, 4)[::-1], 0).const
    zeros = b.const(np.broadcast_to(np.float32(0), [8, MB]))
    assert b.transpose(zeros, (1, 0)).const
