"""Sees and times the steps of a LiteRT interpreter, whose Python interface has no profiler.

A delegate that takes no operator is shown the context of each subgraph, as any delegate is. The
context gives the execution plan, with the operators of each XNNPACK partition, and each step's
functions, which are wrapped in timers. It also holds the profiler to which XNNPACK reports its
kernels, and that is LiteRT's own, from the C interface of libLiteRt.

The structures are those of `tflite/core/c/common.h` and `litert_profiler_event.h`, up to the last
field that is needed here.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_int, c_void_p
from pathlib import Path
from statistics import median
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from moco_nb.verify.running.process import CannotRun

_Kernel = CFUNCTYPE(c_int, c_void_p, c_void_p)
_GetStep = CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)
_ALLOWS_DYNAMIC_TENSORS = 1
_DELEGATE_CODE = 51
_KERNEL_EVENT = 8
_MOST_KERNELS_PER_OPERATOR = 32
_CALIBRATION_CALLS = 200
_NANOSECOND, _MICROSECOND = 1e-9, 1e-6
_EVENT = np.dtype(
    {
        "names": ["name", "kind", "microseconds", "position"],
        "formats": [np.uintp, np.int32, np.uint64, np.uint64],
        "offsets": [0, 8, 24, 80],
        "itemsize": 104,
    }
)


def _pointers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names.split()]


class _Context(Structure):
    _fields_ = (
        ("tensor_count", ctypes.c_size_t),
        *_pointers("get_plan tensors subgraph resize report add_tensors get_step replace_nodes"),
        ("threads", c_int),
        *_pointers("get_external_context set_external_context"),
        ("allows_float16", ctypes.c_bool),
        ("profiler", c_void_p),
    )


class _Delegate(Structure):
    _fields_ = (
        *_pointers("data prepare copy_from copy_to free_buffer"),
        ("flags", ctypes.c_int64),
        ("builder", c_void_p),
    )


class _Node(Structure):
    _fields_ = _pointers("inputs outputs intermediates temporaries user_data parameters")


class _Registration(Structure):
    _fields_ = (*_pointers("init free prepare invoke describe"), ("code", ctypes.c_int32))


class _Partition(Structure):
    _fields_ = _pointers("delegate operators")


def _integers(address: Any) -> list[int]:
    """Reads a TfLiteIntArray, which is a length followed by the numbers."""
    numbers = ctypes.cast(address, POINTER(c_int))
    return list(numbers[1 : numbers[0] + 1])


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


class _KernelProfiler:
    """LiteRT's profiler, which hears from XNNPACK after each call of a partition."""

    def __init__(self, capacity: int) -> None:
        import ai_edge_litert

        self.handle = c_void_p()
        try:
            (path,) = Path(ai_edge_litert.__file__).parent.glob("libLiteRt.*")
            self._library = ctypes.CDLL(str(path))
            self._library.LiteRtCreateProfiler(capacity, byref(self.handle))
        except (ValueError, OSError, AttributeError):
            raise CannotRun("this build has no profiler in a library libLiteRt") from None
        # The spare half keeps a release with larger events from writing past the end.
        self._events = np.zeros(2 * capacity, _EVENT)
        self._start = c_void_p(self._events.ctypes.data)

    def restart(self) -> None:
        self._library.LiteRtStartProfiler(self.handle)

    def events(self) -> Any:
        """Those of the kernels since the restart, or None if they cannot be understood."""
        count = c_int()
        self._library.LiteRtGetNumProfilerEvents(self.handle, byref(count))
        if count.value:
            self._library.LiteRtGetProfilerEvents(self.handle, count, self._start)
        events = self._events[: count.value]
        is_sound = (events["kind"] == _KERNEL_EVENT) & (events["position"] == range(len(events)))
        return events if is_sound.all() else None


class Step:
    """A step of a subgraph's plan: one of LiteRT's own kernels, or a partition of the delegate.

    Each list has an entry for each timed run.
    """

    def __init__(self, subgraph: int, operators: list[int], registration: _Registration) -> None:
        self.subgraph, self.operators, self.registration = subgraph, operators, registration
        self.is_partition = registration.code == _DELEGATE_CODE
        self.calls: list[int] = []
        self.seconds: dict[str, list[float]] = {"prepare": [], "invoke": []}
        """A step is prepared during a run if the size of an operand is known only then."""
        self.kernels: list[str] = []
        """For a partition, the names of XNNPACK's kernels in the order that they run."""
        self.kernel_seconds: list[Any] = []
        """An array for each run, in which XNNPACK has rounded each call down to a microsecond."""

    def medians(self) -> Any:
        """The seconds of each kernel of a partition in a typical run, or of any other step."""
        if not self.is_partition:
            return np.array([median(map(sum, zip(*self.seconds.values())))])
        by_run = [np.broadcast_to(seconds, len(self.kernels)) for seconds in self.kernel_seconds]
        return np.median(by_run, axis=0)


class _Wrapper(NamedTuple):
    """A function that takes the place of one of a step's own."""

    registration: _Registration
    field: str
    usual: int
    function: Any


@contextmanager
def _installed(wrappers: Sequence[_Wrapper]) -> Iterator[None]:
    for each in wrappers:
        setattr(each.registration, each.field, _address(each.function))
    try:
        yield
    finally:
        for each in wrappers:
            setattr(each.registration, each.field, each.usual)


class Hooks:
    """Must be made before the interpreter allocates its tensors, and live as long as it does."""

    def __init__(self, interpreter: Any, operator_count: int) -> None:
        self._profiler = _KernelProfiler(_MOST_KERNELS_PER_OPERATOR * (operator_count + 1))
        self._found: list[tuple[_Context, Any, Any]] = []
        self._see_context = _Kernel(self._add_context)
        prepare = _address(self._see_context)
        self._delegate = _Delegate(prepare=prepare, flags=_ALLOWS_DYNAMIC_TENSORS)
        interpreter.ModifyGraphWithDelegate(ctypes.addressof(self._delegate))
        if len(self._found) != interpreter.NumSubgraphs():
            raise CannotRun("it hides some of the file's subgraphs from delegates")
        self.steps: list[Step] = []
        self._timers, self._readers = list[_Wrapper](), list[_Wrapper]()
        self._is_understood = True
        self._inside = self._inner_cost = self._outer_cost = 0.0

    def _add_context(self, address: int, _: int) -> int:
        """A context offers these two functions only during this call, though they always work.

        XNNPACK times its kernels only if there is a profiler when it makes its partitions.
        """
        context = _Context.from_address(address)
        context.profiler = self._profiler.handle
        self._found.append((context, _Kernel(context.get_plan), _GetStep(context.get_step)))
        return 0

    def read_plans(self) -> None:
        """Finds the steps, once XNNPACK has taken its part, and turns the profiler off."""
        for subgraph, (context, get_plan, get_step) in enumerate(self._found):
            plan, node, functions = c_void_p(), POINTER(_Node)(), POINTER(_Registration)()
            get_plan(byref(context), byref(plan))
            for index in _integers(plan):
                get_step(byref(context), index, byref(node), byref(functions))
                step = Step(subgraph, [index], functions.contents)
                if step.is_partition:
                    partition = _Partition.from_address(node.contents.parameters)
                    step.operators = _integers(partition.operators)
                self.steps.append(step)
        self._set_profiler(None)
        self._calibrate()
        for step in self.steps:
            for field in step.seconds:
                if usual := getattr(step.registration, field):
                    timer = self._timer(step, field, usual)
                    self._timers.append(_Wrapper(step.registration, field, usual, timer))
            if step.is_partition:
                usual = step.registration.invoke
                reader = self._reader(step, usual)
                self._readers.append(_Wrapper(step.registration, "invoke", usual, reader))

    def _calibrate(self) -> None:
        """Measures what a timer adds inside and around its span, on a function that is empty."""
        step, empty = Step(0, [], _Registration()), _address(ctypes.pythonapi.Py_IsInitialized)
        timer, inner, outer = self._timer(step, "prepare", empty), [], []
        for _ in range(_CALIBRATION_CALLS):
            step.seconds["prepare"], self._inside, start = [0.0], 0.0, perf_counter_ns()
            timer(None, None)
            outer.append(perf_counter_ns() - start - self._inside)
            inner.append(step.seconds["prepare"][0] / _NANOSECOND)
        self._inner_cost = median(inner)
        self._outer_cost = max(median(outer) - self._inner_cost, 0)

    def _timer(self, step: Step, field: str, function: Any) -> Any:
        """A C function that calls another, and adds to the step its time without inner steps."""
        kernel, is_call = _Kernel(function), field == "invoke"

        def timed(context: int, node: int) -> int:
            entered, before, self._inside = perf_counter_ns(), self._inside, 0.0
            start = perf_counter_ns()
            status: int = kernel(context, node)
            own = perf_counter_ns() - start - self._inside - self._inner_cost
            step.seconds[field][-1] += max(own, 0) * _NANOSECOND
            if is_call:
                step.calls[-1] += 1
            self._inside = before + perf_counter_ns() - entered + self._outer_cost
            return status

        return _Kernel(timed)

    def _reader(self, step: Step, function: int) -> Any:
        """A C function that runs a partition, and adds to it the times of XNNPACK's kernels."""
        partition = _Kernel(function)

        def read(context: int, node: int) -> int:
            self._profiler.restart()
            status: int = partition(context, node)
            if (events := self._profiler.events()) is None:
                self._is_understood = False  # An exception would be lost on its way through C.
                return status
            names = (ctypes.string_at(int(name)).decode() for name in events["name"])
            step.kernels = step.kernels or list(names)
            step.kernel_seconds[-1] += events["microseconds"] * _MICROSECOND
            return status

        return _Kernel(read)

    def time_steps(self, run: Callable[[], object]) -> None:
        """Makes one run with a timer around each step."""
        for step in self.steps:
            step.calls.append(0)
            for entries in step.seconds.values():
                entries.append(0)
        with _installed(self._timers):
            run()

    def time_kernels(self, run: Callable[[], object]) -> None:
        """Makes one run in which XNNPACK reports its kernels.

        The other steps are not timed in it. Some of LiteRT's kernels take much longer straight
        after a partition, and reading the events in between would hide that.
        """
        for step in self.steps:
            step.kernel_seconds.append(0)
        self._set_profiler(self._profiler.handle)
        with _installed(self._readers):
            run()
        self._set_profiler(None)
        if not self._is_understood:
            raise CannotRun("this release's profiler writes its events in a form that is not known")

    def _set_profiler(self, handle: c_void_p | None) -> None:
        for context, *_ in self._found:
            context.profiler = handle
