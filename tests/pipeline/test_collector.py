import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import collector


class Cycle:
    def __init__(self):
        self.itself = self


def uncollected(count=5000):
    """How many of that many discarded cycles are still in memory."""
    return sum(ref() is not None for ref in [weakref.ref(Cycle()) for _ in range(count)])


def layers(count=1):
    b = mn.Builder()
    x = b.input("x", "float32", [1, 4])
    for _ in range(count):
        x = b.tanh(b.matmul(x, b.const(np.eye(4, dtype="float32"))))
    return b.graph({"y": x})


def in_a_generator(probe):
    def samples():
        probe()
        yield np.ones((1, 4), "float32")

    mn.convert(layers(), quantize="int8", calibration=samples())


def in_a_rule(probe):
    mn.rule("Tanh", name="probe")(lambda m: probe())
    try:
        mn.convert(layers())
    finally:
        mn.remove_rule("probe")


def in_a_lowering(probe):
    b = mn.Builder()
    op = mn.dialect("tf")["Probe"]
    graph = b.graph({"y": b.emit(op, [b.input("x", "float32", [2])])[0]})
    mn.lowering("tf", "Probe")(lambda b, x: probe() or b.tanh(x))
    try:
        mn.convert(graph)
    finally:
        op.lowering = None


def in_a_traced_function(probe):
    tf = pytest.importorskip("tensorflow")
    signature = [tf.TensorSpec([2])]
    mn.convert(tf.function(lambda x: probe() or x + 1, signature, autograph=False))


@pytest.mark.parametrize("run", [in_a_generator, in_a_rule, in_a_lowering, in_a_traced_function])
def test_the_users_garbage_is_collected(run):
    counts = []
    run(lambda: counts.append(uncollected()))
    assert counts
    assert max(counts) < 2500


def test_another_threads_garbage_is_collected():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with collector.seldom():
            assert pool.submit(uncollected, 100_000).result() < 50_000


def test_a_conversion_is_seldom_scanned():
    graph, phases = layers(300), []
    mn.convert(graph)
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    try:
        mn.convert(graph)
    finally:
        gc.callbacks.pop()
    assert phases.count("start") <= 5


def test_overlapping_conversions_restore_the_programs_settings():
    before, entered, may_leave = gc.get_threshold(), threading.Event(), threading.Event()

    def outlast():
        with collector.seldom():
            entered.set()
            may_leave.wait()

    gc.set_threshold(900, 9, 8)
    try:
        with collector.seldom():
            (thread := threading.Thread(target=outlast)).start()
            entered.wait()
        may_leave.set()
        thread.join()
        assert gc.get_threshold()[:2] == (900, 9)
    finally:
        gc.set_threshold(*before)


def test_the_programs_frozen_objects_stay_frozen(monkeypatch):
    monkeypatch.setattr(collector, "_MANY_OBJECTS", 0)
    gc.freeze()
    try:
        mn.convert(layers())
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
