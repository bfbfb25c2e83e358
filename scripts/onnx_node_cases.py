"""Converts the onnx package's own node cases and runs each result in the target's runtime.

    python -m scripts.onnx_node_cases [--to tflite] [--only TEXT] [--cache FILE]

A case is converted as it is. If that is refused because an operand must be known, it is tried
again with its shape-like inputs as constants=, and counted apart as "match with constants".
One that is refused for its float64 is converted with quantize="float32".
A result that differs from the case's own values is wrong, unless it equals one of these, each of
which is also counted apart: what onnxruntime gives for the source, or, for a target without
float64, what ONNX's reference gives once the inputs are rounded to float32.
A file that draws random numbers is counted as random if its shapes are right, which is no match.
The exit status is 1 if any case is wrong, invalid or crashed.
"""

import argparse
import contextlib
import multiprocessing
import os
import pickle
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import moco_nb as mn
from moco_nb.canonical.draws import live_draws
from tests.narrowing import convert_allowing_float32
from tests.support import RUN

COMMON_TYPES = {TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}
FAILURES = ("wrong", "invalid", "crashed")
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2}
TOLERANCE = 2e-4
"""Of an output's largest finite magnitude. Integers, NaNs and infinities must be equal."""
SECONDS = 120


def load_cases(cache):
    if cache and cache.exists():
        return pickle.loads(cache.read_bytes())
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    if cache:
        cache.write_bytes(pickle.dumps(cases))
    return cases


def as_array(data):
    if isinstance(data, TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic | int | float) else data


def difference(got, want):
    if got.shape != want.shape:
        return f"shape {got.shape}, expected {want.shape}"
    if "float" not in want.dtype.name:
        return None if np.array_equal(got, want) else f"{(got != want).sum()} elements differ"
    tolerance = TOLERANCES.get(want.dtype.name, TOLERANCE)
    got, want = got.astype(np.float64), want.astype(np.float64)
    limit = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0) + 1e-7
    is_close = np.isclose(got, want, rtol=0, atol=limit, equal_nan=True)
    return None if is_close.all() else f"{got[~is_close][0]}, expected {want[~is_close][0]}"


def first_difference(got, want):
    faults = (difference(np.asarray(g), np.asarray(w)) for g, w in zip(got, want, strict=True))
    return next(filter(None, faults), None)


def is_shape_like(array):
    return isinstance(array, np.ndarray) and array.ndim < 2 and array.dtype.kind in "ib"


def check(case, to):
    """Yields the outcome so far; the last one stands if the process dies."""
    inputs, expected = ([as_array(x) for x in arrays] for arrays in case.data_sets[0])
    feeds = dict(zip((value.name for value in case.model.graph.input), inputs))
    shape_like = {name: x for name, x in list(feeds.items())[1:] if is_shape_like(x)}
    yield "crashed", "died while converting"
    for constants in [{}, shape_like] if shape_like else [{}]:
        try:
            model = bytes(
                result := convert_allowing_float32(case.model, to=to, constants=constants)
            )
            break
        except mn.MocoError as error:
            refusal = str(error)
        except Exception as error:
            yield "crashed", repr(error)
            return
    else:
        yield "refused", refusal
        return
    if to == "onnx" and any(getattr(x, "dtype", "") == "bfloat16" for x in [*inputs, *expected]):
        yield "not run", "onnxruntime cannot exchange bfloat16 with numpy"
        return
    yield "invalid", "the runtime died"
    try:
        got = RUN[to](model, [x for name, x in feeds.items() if name not in constants])
    except Exception as error:
        yield "invalid", str(error)
        return
    if not (fault := first_difference(got, expected)):
        yield "match with constants" if constants else "match", ""
        return
    is_random = live_draws(result.history.stages["simplified"])
    has_shapes = list(map(np.shape, got)) == list(map(np.shape, expected))
    yield "random" if is_random and has_shapes else "wrong", fault
    for outcome, other in other_answers(case.model, feeds, to):
        if not first_difference(got, other):
            yield outcome, fault


def other_answers(model, feeds, to):
    if to != "onnx" and any(x.dtype == np.float64 for x in feeds.values()):
        rounded = {
            name: x.astype(np.float32).astype(x.dtype) if x.dtype == np.float64 else x
            for name, x in feeds.items()
        }
        yield "as on float32 inputs", ReferenceEvaluator(model).run(None, rounded)
    with contextlib.suppress(Exception):  # onnxruntime lacks many of the kernels
        yield "as onnxruntime", RUN["onnx"](model.SerializeToString(), list(feeds.values()))


def outcomes(cases, to):
    """Runs the cases in a child process, and starts another if one of them kills it."""

    def work(pending, pipe):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for case in pending:
            for outcome in check(case, to):
                pipe.send((case.name, outcome))

    context, results = multiprocessing.get_context("fork"), {}
    while pending := [case for case in cases if case.name not in results]:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=work, args=(pending, writer))
        process.start()
        writer.close()
        results[pending[0].name] = "crashed", "its data could not be read"
        with contextlib.suppress(EOFError):
            while reader.poll(SECONDS):
                name, results[name] = reader.recv()
        process.kill()
        process.join()
    return results


def has_common_types(case):
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(value.type.tensor_type.elem_type in COMMON_TYPES for value in values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", choices=list(RUN), default="tflite")
    parser.add_argument("--only", default="", help="a pattern that the names must contain")
    parser.add_argument("--cache", type=Path, help="a file that keeps the cases between runs")
    arguments = parser.parse_args()
    cases = [case for case in load_cases(arguments.cache) if re.search(arguments.only, case.name)]
    results = outcomes(cases, arguments.to)
    for name, (outcome, detail) in sorted(results.items(), key=lambda item: item[1]):
        if outcome != "match":
            print(f"{outcome:8} {name}: {' '.join(detail.split())[:200]}")
    groups = {"all": cases, "float32, int32, int64, bool": list(filter(has_common_types, cases))}
    print(f"onnx {onnx.__version__} to {arguments.to}")
    for label, group in groups.items():
        counts = Counter(results[case.name][0] for case in group)
        shares = (f"{n} {outcome} ({n / len(group):.1%})" for outcome, n in counts.most_common())
        print(f"{label}: {len(group)} cases, {', '.join(shares)}")
    return int(not cases or any(outcome in FAILURES for outcome, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
