"""Keeps each runtime in a process of its own, so that an abort there costs only that run.

The process stays for a short while, as TensorFlow takes seconds to start.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from moco_nb.options import TARGETS
from moco_nb.verify.running.jobs import Arrays, CannotRun, Job, Run, RunFailed, guarded

_IDLE_SECONDS = 120
_SECONDS_TO_OPEN = 300
_processes: dict[tuple[int, str], RuntimeProcess] = {}


class RuntimeProcess:
    """A child process that holds one job open at a time. It starts when it is first needed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._job: Job | None = None
        self._timer: threading.Timer | None = None

    def run(self, job: Job, feeds: Arrays, continues: bool, timeout: float) -> Arrays:
        """Opens the job unless it is open already, and runs it once."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                if self._job is not job:
                    if continues:
                        raise RunFailed("its process lost the state of the calls before")
                    self._job = None
                    self._ask(job, max(timeout, _SECONDS_TO_OPEN), CannotRun)
                    self._job = job
                return cast(Arrays, self._ask((feeds, continues), timeout, RunFailed))
            finally:
                self._timer = _later(_IDLE_SECONDS, self._retire)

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

    def _ask(self, request: object, timeout: float, failure: type[RunFailed]) -> Any:
        process, logged = self._process, os.fstat(self._log.fileno()).st_size
        assert process and process.stdin and process.stdout
        deadline, alarm = time.monotonic() + timeout, _later(timeout, process.kill)
        try:
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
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
        finally:
            alarm.cancel()
        if isinstance(answer, RunFailed):
            raise answer
        return answer

    def _retire(self) -> None:
        with self._lock:
            self.stop()

    def stop(self) -> None:
        """Kills the process, if there is one."""
        process, self._process, self._job = self._process, None, None
        if process:
            with self._log, suppress(BrokenPipeError), process:
                process.kill()


def _later(seconds: float, action: Any) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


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
        request = pickle.load(sys.stdin.buffer)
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


def _open(job: Job) -> Run:
    """Calls the function `open_<format>`. Its module is imported only here, in the child."""
    module = import_module(".runtimes" if job.format in TARGETS else ".tensorflow", __package__)
    return cast(Run, getattr(module, f"open_{job.format}")(job))
