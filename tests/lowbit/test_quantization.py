"""`mn.Quantization`, and the packing of narrow elements."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.formats.packing import packed, unpacked
from moco_nb.ir import Constant
from tests.lowbit import models
from tests.support import sample


@pytest.mark.parametrize(
    "arguments",
    [
        ("a",),
        ([1, 2],),
        ([1, 2], [0, 0, 0], 0),
        ([1, 2], 0, -1),
        (1, 0.5),
        ([[1, 2]], 0, 1),
        ([[1, 2]], 0, None, 32),
        ([[1, 2]], 0, 2, 32),
        ([[1, 2]], 0, 1, 0),
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(mn.UsageError):
        mn.Quantization(*arguments)


def test_scales_must_fit_their_tensor():
    b, blocks = mn.Builder(), mn.Quantization(np.ones([2, 2]), 0, 1, 4)
    with pytest.raises(mn.InvalidModel, match="do not fit"):
        b.dequantize(b.const(np.ones([2, 9], "int8")), blocks)
    with pytest.raises(mn.Unsupported, match="only a constant"):
        b.dequantize(b.input("x", "int8", [2, 8]), blocks)


def reals(integers, quantization):
    b = mn.Builder()
    return interpreter.run(b.graph({"y": b.dequantize(b.const(integers), quantization)}), [])[0]


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("block", [None, 2, 4, 5])
def test_moving_the_scales_moves_the_reals(axis, block):
    integers = sample([4, 6, 8], "int8")
    shape = [-(-n // block) if block and i == axis else n for i, n in enumerate(integers.shape)]
    shape = shape if block else shape[axis : axis + 1]
    own = mn.Quantization(sample(shape), sample(shape, "int8"), axis, block)
    want = reals(integers, own)
    moved = reals(integers.transpose(2, 0, 1), own.transposed((2, 0, 1)))
    np.testing.assert_array_equal(moved, want.transpose(2, 0, 1))
    shapes = [192], [24, 8], [4, 48], [12, 2, 8], [48, 4], [64, 3], [4, 1, 6, 8, 1], [2, 2, 6, 8]
    kept = [(each, q) for each in shapes if (q := own.reshaped(integers.shape, tuple(each)))]
    assert 0 < len(kept) < len(shapes)
    for each, quantization in kept:
        np.testing.assert_array_equal(
            reals(integers.reshape(each), quantization), want.reshape(each)
        )


@pytest.mark.parametrize("count", [0, 1, 7, 64])
@pytest.mark.parametrize(("dtype", "bits"), [("int2", 2), ("uint4", 4), ("float6_e2m3fn", 6)])
def test_packing(dtype, bits, count):
    codes = sample([1, count], "uint8", 0, 2**bits - 1)
    data, elements = models.pack(codes, bits)[0], codes[0].view(models.typed(0, dtype).dtype)
    np.testing.assert_array_equal(packed(Constant.of(elements)).numpy(), data)
    lazy = unpacked(Constant.of(data), dtype, (1, count))
    np.testing.assert_array_equal(lazy.numpy().view(np.uint8), codes)
    assert not count or np.shares_memory(packed(lazy).numpy(), data)


def test_sizes_count_bits():
    assert mn.TensorType("int4", [3, 5]).nbytes == 8
