"""Times a TFLite file in LiteRT's interpreter. Only the child process imports this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from statistics import median

import ai_edge_litert
from ai_edge_litert.interpreter import Interpreter

from moco_nb.ir import Node, Value
from moco_nb.profiling.flatbuffers import open_file, stated_nodes, untimed_operators
from moco_nb.profiling.litert_hooks import Hooks, Step
from moco_nb.profiling.partitions import owners
from moco_nb.profiling.records import (
    NEVER_RAN,
    NO_KERNEL,
    Recording,
    TimedOperator,
    seconds_of,
    warm_up,
)
from moco_nb.targets.profiles import xnnpack
from moco_nb.verify.running.process import Arrays, Job
from moco_nb.verify.running.runtimes import feed_tflite, tflite_ports

_UNEXPLAINED = "XNNPACK left it, for a reason that is not known"
_MEAN_ROUNDING = 0.5e-6
"""The seconds that a time loses on average when it is rounded down to a microsecond."""


def open_tflite(job: Job) -> Callable[[Arrays, bool], Recording]:
    file = open_file(job.path)
    subgraph, inputs, _ = tflite_ports(Interpreter(job.path), job)

    def run(feeds: Arrays, _: bool) -> Recording:
        model = Interpreter(job.path, num_threads=job.threads)._interpreter
        hooks = Hooks(model, max(map(len, file.operators)))

        def timed_run() -> float:
            feed_tflite(model, subgraph, inputs, feeds, is_new=False)
            return seconds_of(lambda: model.Invoke(subgraph))

        feed_tflite(model, subgraph, inputs, feeds, is_new=True)
        runs, latencies = warm_up(timed_run, job.runs), []
        hooks.read_plans()
        # The kinds of run take turns, so that a change in the machine's load affects them all.
        for _run in range(runs):
            latencies.append(timed_run())
            hooks.time_steps(timed_run)
            hooks.time_kernels(timed_run)
        listed = untimed_operators(file, subgraph)
        steps = [step for step in hooks.steps if step.subgraph in listed]
        resizing = sum(median(step.seconds["prepare"]) for step in steps if step.is_partition)
        _add_times(listed, steps, median(latencies) - resizing)
        for index, operators in listed.items():
            if any(operator.partition is None for operator in operators):
                operators[:] = _with_reasons(operators, stated_nodes(file, index))
        runtime = f"LiteRT {ai_edge_litert.__version__}"
        return Recording(runtime, median(latencies), runs, listed, True, resizing)

    return run


def _add_times(
    listed: dict[int, list[TimedOperator]], steps: Sequence[Step], latency: float
) -> None:
    """Each call of a kernel gets back what rounding took, as far as the latency leaves room."""
    partitions, medians = 0, [step.medians() for step in steps]
    kernel_calls = sum(len(step.kernels) * median(step.calls) for step in steps)
    room = max(latency - sum(seconds.sum() for seconds in medians), 0)
    rounding = min(room / (kernel_calls or 1), _MEAN_ROUNDING)
    for step, seconds in zip(steps, medians):
        operators, calls = listed[step.subgraph], round(median(step.calls))
        partitions += step.is_partition
        for index, own in _kernels_by_operator(step, operators).items():
            kernels = tuple([step.kernels[kernel] for kernel in own if step.is_partition])
            operators[index] = operators[index]._replace(
                seconds=float(seconds[own].sum()) + rounding * calls * len(kernels),
                calls=calls,
                kernels=kernels,
                partition=partitions if step.is_partition else None,
                note=NO_KERNEL * (not own) if calls else NEVER_RAN,
            )


def _kernels_by_operator(step: Step, operators: Sequence[TimedOperator]) -> dict[int, list[int]]:
    """For the index of each operator of a step, the positions of its times in `step.medians()`."""
    if not step.is_partition:
        return {step.operators[0]: [0]}
    order = sorted(step.operators)
    kernels: dict[int, list[int]] = {index: [] for index in order}
    for kernel, owner in enumerate(owners([operators[i].op for i in order], step.kernels)):
        kernels[order[owner]].append(kernel)
    return kernels


def _with_reasons(operators: Sequence[TimedOperator], nodes: Sequence[Node]) -> list[TimedOperator]:
    unpacked, explained = set[Value](), []
    for operator, node in zip(operators, nodes, strict=True):
        if is_unpacking := xnnpack.unpacks_constant(node, unpacked):
            unpacked.update(node.outputs)
        if operator.partition is not None:
            reason = ""
        elif is_unpacking or operator.op == "VAR_HANDLE":
            reason = xnnpack.FOLLOWERS[operator.op]
        else:
            reason = xnnpack.refusal(node, unpacked) or _UNEXPLAINED
        explained.append(operator._replace(reason=reason))
    return explained
