"""Times a TFLite file in LiteRT's interpreter. Only the child process imports this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from statistics import median

import ai_edge_litert
import numpy as np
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

UNEXPLAINED = "XNNPACK left it, for a reason that is not known"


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
        # The two kinds of run take turns, so that a change in the machine's load affects both.
        for _run in range(runs):
            latencies.append(timed_run())
            with hooks.timing():
                timed_run()
        listed = untimed_operators(file, subgraph)
        steps = [step for step in hooks.steps if step.subgraph in listed]
        _add_times(listed, steps)
        for index, operators in listed.items():
            if any(operator.partition is None for operator in operators):
                operators[:] = _with_reasons(operators, stated_nodes(file, index))
        resizing = sum(median(step.seconds["prepare"]) for step in steps if step.is_partition)
        runtime = f"LiteRT {ai_edge_litert.__version__}"
        return Recording(runtime, median(latencies), runs, listed, True, resizing)

    return run


def _add_times(listed: dict[int, list[TimedOperator]], steps: Sequence[Step]) -> None:
    partitions = 0
    for step in steps:
        operators, calls = listed[step.subgraph], round(median(step.calls))
        partitions += step.is_partition
        for index, seconds, kernels in _shares(step, operators):
            operators[index] = operators[index]._replace(
                seconds=seconds,
                calls=calls,
                kernels=kernels,
                partition=partitions if step.is_partition else None,
                note=NO_KERNEL * (step.is_partition and not kernels) if calls else NEVER_RAN,
            )


def _shares(
    step: Step, operators: Sequence[TimedOperator]
) -> Iterator[tuple[int, float, tuple[str, ...]]]:
    """Each operator of a step, with its seconds and its kernels."""
    if not step.is_partition:
        yield step.operators[0], median(map(sum, zip(*step.seconds.values()))), ()
        return
    by_run = [np.broadcast_to(seconds, len(step.kernels)) for seconds in step.kernel_seconds]
    medians, order = np.median(by_run, axis=0), sorted(step.operators)
    kernels: list[list[int]] = [[] for _ in order]
    for kernel, owner in enumerate(owners([operators[i].op for i in order], step.kernels)):
        kernels[owner].append(kernel)
    for index, own in zip(order, kernels):
        yield index, float(medians[own].sum()), tuple([step.kernels[kernel] for kernel in own])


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
            reason = xnnpack.refusal(node, unpacked) or UNEXPLAINED
        explained.append(operator._replace(reason=reason))
    return explained
