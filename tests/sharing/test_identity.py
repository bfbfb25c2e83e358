import itertools

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.ir import Constant, sharing
from moco_nb.ir.sharing import ConstantPool
from moco_nb.rewrite.weights import weight_uses
from tests.support import sample

W = sample([96, 80])


def same(one, other, key=ConstantPool.key):
    pool = ConstantPool()
    keys = [key(pool, c if isinstance(c, Constant) else Constant.of(c)) for c in (one, other)]
    return keys[0] == keys[1]


def changed(array, index, number):
    array = array.copy()
    array.flat[index] = number
    return array


def never_run(*arguments):
    raise AssertionError("a lazy constant was evaluated")


def lazy(*arguments, shape=W.shape):
    return Constant.lazy("float32", shape, never_run, *arguments)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool", "complex128"])
def test_equal_data_is_one_constant_in_any_memory_order(dtype):
    array = W.astype(dtype)
    assert same(array, array.copy())
    assert same(array, np.asfortranarray(array))


@pytest.mark.parametrize("size", [7, 300, 5000])
def test_one_bit_anywhere_tells_constants_apart(size):
    zeros = np.zeros(size, np.float32)
    for index in range(0, size, 13):
        assert not same(zeros, changed(zeros, index, -0.0))
    assert same(changed(zeros, 1, np.nan), changed(zeros, 1, np.nan))
    assert not same(zeros, zeros.view(np.int32))


def test_shapes_count_for_keys_but_not_for_data():
    assert not same(W, W.reshape(80, 96))
    assert same(W, W.reshape(80, 96), ConstantPool.data_key)
    assert not same(W, W.T, ConstantPool.data_key)


def test_strings_are_compared_by_content():
    assert same(np.array([b"ab", b"c"], object), np.array([b"a" + bytes([98]), b"c"], object))
    assert not same(np.array([b"ab", b"c"], object), np.array([b"a", b"bc"], object))


def test_broadcasts_are_not_expanded():
    row, shape = W[0], (2**28, 80)
    assert same(np.broadcast_to(row, shape), np.broadcast_to(row.copy(), shape))
    square = np.broadcast_to(row, (80, 80))
    assert not same(square, square.T)


def test_a_matrix_and_its_stored_transpose_are_one_weight():
    assert same(W, W.T.copy(), ConstantPool.weight_key)
    assert not same(W, changed(W.T, 5, 9), ConstantPool.weight_key)
    pool = ConstantPool()
    assert pool.permutation(Constant.of(W), Constant.of(W.T.copy()[None])) == (1, 0)
    assert pool.permutation(Constant.of(W), Constant.of(W + 1)) is None


def test_lazy_constants_are_compared_without_running_them():
    assert same(lazy(W, 2.0), lazy(W.copy(), 2.0))
    assert not same(lazy(W, 2.0), lazy(W + 1, 2.0))
    assert not same(lazy(W, 0.0), lazy(W, -0.0))
    assert not same(lazy(W, 1), lazy(W, 1.0))
    assert not same(lazy(W), lazy(W.reshape(80, 96)))
    assert not same(lazy(W), lazy(W, shape=(8, 8)), ConstantPool.data_key)


def test_lazy_transposes_compose_and_cancel():
    array = sample([2, 1, 3, 4])
    const = Constant.lazy("float32", array.shape, np.negative, array)
    for first, then in itertools.product(itertools.permutations(range(4)), repeat=2):
        twice = const.transposed(first).transposed(then)
        np.testing.assert_array_equal(twice.numpy(), -array.transpose(first).transpose(then))
        assert same(twice, const.transposed([first[axis] for axis in then]))
        assert same(twice, const, ConstantPool.weight_key)
    assert const.transposed((3, 0, 1, 2)).transposed((1, 2, 3, 0)) is const


def test_folding_the_same_thing_twice_gives_one_constant():
    b = mn.Builder()
    one, other, third = (b.transpose(b.mul(b.const(W.copy()), k), (1, 0)).const for k in (2, 2, 3))
    assert one.steps
    assert same(one, other)
    assert not same(one, third)


@pytest.fixture
def comparisons(monkeypatch):
    calls, compare = [], np.array_equal
    monkeypatch.setattr(sharing.np, "array_equal", lambda *a: calls.append(1) or compare(*a))
    return calls


def test_distinct_weights_and_views_of_one_memory_are_never_read_whole(comparisons):
    pool, weights = ConstantPool(), [sample([40, 40], seed=seed) for seed in range(100)]
    assert len({pool.weight_key(Constant.of(w)) for w in weights * 2}) == 100
    assert not comparisons


def test_sparse_weights_take_linear_time(comparisons):
    pool, zeros = ConstantPool(), np.zeros(4000, np.float32)
    weights = [changed(zeros, 1 + i % 200, 1) for i in range(400)]
    assert len({pool.key(Constant.of(w)) for w in weights}) == 200
    assert len(comparisons) <= 2 * len(weights)


def test_uses_are_counted_in_regions_signatures_and_transposes():
    def graph(function):
        b = mn.Builder()
        return b.graph(function(b, b.input("x", "float32", [96, 80]), b.const(W.copy())))

    def in_branch(b, x, w):
        return b.cond(b.input("c", "bool", []), lambda b: [b.add(x, w)], lambda b: [x])[0]

    once = graph(lambda b, x, w: b.dense(x, w))
    weight = once.nodes[0].inputs[1]

    def uses(*graphs):
        pool = ConstantPool()
        return weight_uses(pool, graphs)[pool.weight_key(weight.const)]

    assert uses(once) == 1
    assert uses(once, graph(lambda b, x, w: b.add(x, W + 1))) == 1
    assert uses(once, graph(in_branch)) == 2
    assert uses(once, graph(lambda b, x, w: b.matmul(x, b.const(W.T)))) == 2
    assert uses(graph(lambda b, x, w: b.matmul(x, b.transpose(b.identity(w), (1, 0))))) == 1


def test_a_difference_in_any_tile_tells_a_matrix_from_a_transposed_view():
    matrix = sample([700, 300])
    view = np.asfortranarray(matrix)
    assert same(matrix, view)
    for index in (1, matrix.size // 2 + 1, matrix.size - 1):
        assert not same(changed(matrix, index, 9), view)
