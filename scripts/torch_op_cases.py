"""Runs PyTorch's own op database through moco_nb and a real runtime.

    torch_op_cases.py record FOLDER [--samples 10] [--skip 0] [--core]
    torch_op_cases.py check FOLDER [--to tflite] [--only TEXT]

Recording needs torch and expecttest. The rules of the count:
- An op is an entry of `op_db`, with its variant, that supports float32 on a CPU.
- Its samples are up to `--samples` of its seeded float32 samples, spread evenly. Every tensor of a
  sample is an input of the model, so constant folding cannot pass it.
- A sample counts if PyTorch runs it, exports it, saves it, and gives a tensor. An op counts if any
  sample does. That includes random ops and `empty`, which can never match.
- An op matches if every sample that counts converts, runs, and has PyTorch's dtypes, shapes, NaNs
  and infinities, its integers exactly, and its floats within 2e-4 of the largest, plus 1e-6.
- An op is wrong if any sample converts and then differs, or fails in the runtime.
- A file that draws random numbers cannot have PyTorch's values. If it runs and has its dtypes and
  shapes, the op is counted as random, which is no match. tests/reach checks the distributions.

The exit status is 1 if any op is wrong or crashes, or if under 90% match.
"""

import argparse
import io
import multiprocessing
import os
import pickle
import sys
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import moco_nb as mn
from moco_nb.canonical.draws import live_draws

OUTCOMES = "wrong", "crashed", "refused", "random", "match"
"""An op has the first of these that any of its samples has."""


def as_array(tensor):
    import ml_dtypes
    import torch

    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(ml_dtypes.bfloat16)
    return (tensor.cfloat() if tensor.dtype == torch.chalf else tensor).to_dense().numpy().copy()


def recorded_sample(op, sample, is_core):
    """The archive, the inputs and the outputs of one sample."""
    import torch
    from torch.utils import _pytree as pytree

    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    class Call(torch.nn.Module):
        def forward(self, *x):
            given = dict(zip(places, x))
            filled = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            results = pytree.tree_leaves(op(*args, **kwargs))
            return tuple(y for y in results if isinstance(y, torch.Tensor))

    def inputs():
        return tuple(
            leaves[i].detach().clone(memory_format=torch.contiguous_format) for i in places
        )

    want = [as_array(y) for y in Call()(*inputs())]
    if not want:
        raise ValueError("it gives no tensor")
    program = torch.export.export(Call(), inputs())
    torch.export.save(program.run_decompositions() if is_core else program, archive := io.BytesIO())
    return archive.getvalue(), [as_array(x) for x in inputs()], want


def record(folder, most, skip, is_core):
    import torch
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    for op in op_db:
        if not op.supports_dtype(torch.float32, "cpu"):
            continue
        torch.manual_seed(skip)
        samples, cases = list(op.sample_inputs("cpu", torch.float32)), []
        places = {(len(samples) * i // most + skip) % max(len(samples), 1) for i in range(most)}
        for place in sorted(places) if samples else ():
            try:
                cases.append(recorded_sample(op, samples[place], is_core))
            except Exception as error:  # PyTorch raises every kind.
                print(f"{op.full_name} {place}: not exported, {str(error)[:80]!r}")
        if cases:
            (folder / f"{op.full_name}.pickle").write_bytes(pickle.dumps(cases))


def run_tflite(model, inputs):
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(model_content=model, num_threads=1)
    runtime.allocate_tensors()
    for port, x in zip(runtime.get_input_details(), inputs, strict=True):
        if x.size:
            runtime.set_tensor(port["index"], x)
    runtime.invoke()
    return [
        np.empty(port["shape"], port["dtype"])
        if 0 in port["shape"]
        else runtime.get_tensor(port["index"])
        for port in runtime.get_output_details()
    ]


def run_onnx(model, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(model)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def as_real(x):
    """An ONNX file has the two parts of a complex input or output along one more axis."""
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def difference(got, want):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    scale = np.abs(want[np.isfinite(want)].astype(complex)).max(initial=0)
    limit = 0 if want.dtype.kind in "biu" else 2e-4 * scale + 1e-6
    is_close = np.isclose(got, want, 0, limit, equal_nan=True) if limit else got == want
    if is_close.all():
        return None
    return f"{got[~is_close].flat[0]} for {want[~is_close].flat[0]}, on values up to {scale:.3g}"


def outcome_of(case, to):
    archive, inputs, want = case
    if to == "onnx":
        inputs, want = list(map(as_real, inputs)), list(map(as_real, want))
    try:
        model = bytes(result := mn.convert(archive, to))
    except (mn.Unsupported, mn.LimitExceeded) as error:
        return "refused", " ".join(str(error).splitlines()[:2]).partition(":  ")[2] or str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    try:
        got = (run_onnx if to == "onnx" else run_tflite)(model, inputs)
        if is_random := live_draws(result.history.stages["simplified"]):
            got, want = ([np.zeros_like(x) for x in side] for side in (got, want))
        faults = [difference(*pair) for pair in zip(got[: len(want)], want, strict=True)]
    except Exception as error:
        return "wrong", f"it does not run: {error}"
    if any(faults):
        return "wrong", next(filter(None, faults))
    return "random" if is_random else "match", ""


def check_op(path, to, answers):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    found = [(*outcome_of(case, to), i) for i, case in enumerate(pickle.loads(path.read_bytes()))]
    answers.send(min(found, key=lambda each: OUTCOMES.index(each[0])))


def isolated(path, to):
    """An abort in the runtime costs one op."""
    context = multiprocessing.get_context("forkserver")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=check_op, args=(path, to, writer))
    process.start()
    writer.close()
    try:
        return reader.recv() if reader.poll(120) else ("wrong", "it timed out", "?")
    except EOFError:
        return "wrong", "its process died", "?"
    finally:
        process.kill()


def check(folder, to, only):
    paths = [
        p for p in sorted(folder.glob("*.pickle")) if any(t in p.stem for t in only.split(","))
    ]
    runtime = "onnxruntime" if to == "onnx" else "ai_edge_litert.interpreter"
    multiprocessing.set_forkserver_preload(
        ["moco_nb.pipeline", "moco_nb.importers.pytorch", runtime]
    )
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda path: isolated(path, to), paths))
    for (outcome, detail, sample), path in sorted(zip(results, paths), key=lambda row: row[0][0]):
        if outcome != "match":
            print(f"{outcome:8} {path.stem} [{sample}]: {' '.join(detail.split())[:200]}")
    counts = Counter(outcome for outcome, *_ in results)
    print(f"{len(paths)} ops to {to}: {counts['match'] / len(paths):.1%} match, {dict(counts)}")
    return int(bool(counts["wrong"] or counts["crashed"] or counts["match"] < 0.9 * len(paths)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["record", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--skip", type=int, default=0, help="takes other samples, and another seed")
    parser.add_argument("--core", action="store_true", help="decomposes to Core ATen first")
    parser.add_argument("--to", choices=["tflite", "onnx"], default="tflite")
    parser.add_argument("--only", default="", help="ops whose names hold one of these texts")
    args = parser.parse_args()
    if args.step == "record":
        record(args.folder, args.samples, args.skip, args.core)
    else:
        sys.exit(check(args.folder, args.to, args.only))
