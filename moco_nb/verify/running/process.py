"""Keeps each runtime in a process of its own, so that an abort there costs only that run.

The process stays for a short while, as TensorFlow takes seconds to start.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from moco_nb.ir import Array
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.provenance import Selection
from moco_nb.options import TARGETS

_IDLE_SECONDS, _SECONDS_TO_OPEN = 120, 300
_processes: dict[tuple[int, str], RuntimeProcess] = {}

Arrays: TypeAlias = dict[str, Array]
Run: TypeAlias = Callable[[Arrays, bool], Arrays]
"""From the inputs to as many of the wanted tensors as the runtime can show, all by name.

The flag says that the call continues the one before, so state inside the runtime is not reset.
"""
NOTE = "\0note"
"""The key under which a run may give a sentence for the report, as an array of one string."""


class Job(NamedTuple):
    """A model for a runtime to open, and the tensors that are wanted of it."""

    format: str
    path: str
    wanted: tuple[str, ...]
    selection: Selection
    """The signature and the tags, and for Keras the shapes to trace with."""
    io_names: tuple[Sequence[str], Sequence[str]] = (), ()
    """A flatbuffer's inputs and outputs in order, as its tensors may have no distinct names."""
    is_cut: bool = False
    """Whether inner tensors are fed or wanted."""
    state: Mapping[str, str] = EMPTY
    """For each state, the name of its next value."""
    variables: Mapping[str, Any] = EMPTY
    """For each state that lives inside the runtime, its node or the index of its tensor."""
    draws: tuple[str, ...] = ()
    """The results of random nodes, which are fed."""
    checkpoint: str = ""
    """The prefix of the checkpoint beside the model."""
    runner: str = ""
    """The module that opens it, if not the usual one: of this package, or with its full name."""
    arena: int = 0
    """The bytes of arena that TFLite Micro gets, or 0 for plenty."""
    runs: int | None = None
    """For a profiler, how many runs to time, or None to let it choose."""
    threads: int = 1
    """For a profiler, how many threads the runtime may use."""


class RunFailed(Exception):
    """A runtime raised an error, died or ran out of time."""


class CannotRun(RunFailed):
    """No input would do better: the model does not load, or cannot be fed as it was cut."""


class Unavailable(CannotRun):
    """A device's runtime cannot be used on this machine, through no fault of the model."""


def complaint(error: BaseException) -> str:
    """The error on one line. A long one loses its middle, where runtimes put their own stack."""
    text = " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
    return (text if len(text) <= 300 else f"{text[:100]} … {text[-200:]}") or type(error).__name__


def guarded(failure: type[RunFailed], action: Callable[..., Any], *arguments: Any) -> Any:
    """Calls into a runtime, and turns whatever that raises into `failure`."""
    try:
        return action(*arguments)
    except CannotRun:
        raise
    except Exception as error:  # Runtimes, and a live model's own code, raise every kind.
        raise failure(complaint(error)) from None


class RuntimeProcess:
    """A child process that holds one job open at a time. It starts when it is first needed.

    The child ends itself when a request takes too long, or when none comes.
    """

    def __init__(self) -> None:
        self._lock, self._last_answer = threading.Lock(), 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._job: Job | None = None

    def run(self, job: Job, feeds: Arrays, continues: bool, timeout: float) -> Any:
        """Opens the job unless it is open already, runs it once, and gives its module's answer."""
        with self._lock:
            is_about_to_end = time.monotonic() - self._last_answer > 0.9 * _IDLE_SECONDS
            if self._process is None or is_about_to_end or self._process.poll() is not None:
                self._start()
            if self._job is not job:
                if continues:
                    raise RunFailed("its process lost the state of the calls before")
                self._job = None
                self._ask(job, max(timeout, _SECONDS_TO_OPEN), CannotRun)
                self._job = job
            return self._ask((feeds, continues), timeout, RunFailed)

    def _start(self) -> None:
        self.stop()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        # The working directory may have changed since this package was found through it.
        path = os.pathsep.join([*filter(os.path.isabs, sys.path), str(Path(__file__).parents[3])])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "PYTHONPATH": path},
        )
        threading.Thread(target=self._process.wait, daemon=True).start()  # It leaves no zombie.

    def _ask(self, request: object, timeout: float, failure: type[RunFailed]) -> Any:
        process, logged = self._process, os.fstat(self._log.fileno()).st_size
        assert process and process.stdin and process.stdout
        deadline = time.monotonic() + timeout
        try:
            pickle.dump((request, timeout), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            answer, self._last_answer = pickle.load(process.stdout), time.monotonic()
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            ending = f"died ({signal.strsignal(-status)})" if status < 0 else f"exited ({status})"
            self._log.seek(logged)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            self.stop()
            if time.monotonic() >= deadline:
                raise CannotRun(f"it ran past timeout={timeout:g} seconds") from None
            raise failure(f"its process {ending}: {last_words[:200]}".removesuffix(": ")) from None
        except BaseException:
            self.stop()  # Its late answer would be taken for the next one.
            raise
        if isinstance(answer, RunFailed):
            raise answer
        return answer

    def finish(self) -> None:
        """Lets the process end by itself, so that its runtime flushes the files that it writes."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            self._process.wait()
        self.stop()

    def stop(self) -> None:
        """Kills the process, if there is one."""
        process, self._process, self._job = self._process, None, None
        if process:
            with self._log, suppress(BrokenPipeError), process:
                process.kill()


def process_for(package: str) -> RuntimeProcess:
    """The process for a runtime's package. A forked process gets children of its own."""
    return _processes.setdefault((os.getpid(), package), RuntimeProcess())


@atexit.register
def _stop_all() -> None:
    for (owner, _), child in _processes.items():
        if owner == os.getpid():
            child.stop()


def serve() -> None:
    """The child's side: opens each job, and runs each set of feeds on the last one opened."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What runtimes print must not get among the answers.
    run: Any = None
    while sys.stdin.buffer.peek(1):  # type: ignore[attr-defined,union-attr,unused-ignore]
        request, timeout = pickle.load(sys.stdin.buffer)
        _exit_in(timeout)
        try:
            if isinstance(request, Job):
                run = answer = None
                run = guarded(CannotRun, _open, request)
            else:
                answer = guarded(RunFailed, run, *request)
        except RunFailed as error:
            answer = error
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        answer = None  # It may be large.
        _exit_in(_IDLE_SECONDS)


def _exit_in(seconds: float) -> None:
    """Replaces the deadline of a watchdog that works even while a runtime holds Python's lock."""
    faulthandler.dump_traceback_later(min(max(seconds, 1e-6), 1e6), exit=True)


def _open(job: Job) -> Run:
    """Calls the function `open_<format>`. Its module is imported only here, in the child."""
    framework = "pytorch" if job.format == "pt2" else "tensorflow"
    usual = "runtimes" if job.format in TARGETS else framework
    name = job.runner if "." in job.runner else f".{job.runner or usual}"
    module = import_module(name, __package__)
    return cast(Run, getattr(module, f"open_{job.format}")(job))
