"""Measures what quantisation costs all-MiniLM-L6-v2 in accuracy, and what it gains in speed.

    python benchmarks/transformers_int8.py [--to tflite onnx] [--modes int8 int16x8] [--open]

It needs `pip install huggingface_hub "tokenizers<1"`, and downloads the model. Calibration takes
sentences from Python's language reference. The cosines are against the source in onnxruntime, on
sentences from the docstrings of the standard library. Latency is the median on one thread.
"""

import argparse
import importlib
import random
import re
import statistics
import time
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import moco_nb as mn

REPOSITORY, TOKENS = "Xenova/all-MiniLM-L6-v2", 128
CALIBRATED, HELD_OUT = 32, 64
MODULES = "argparse decimal difflib doctest heapq pdb pickletools random smtplib statistics"


def sentences(text, count):
    each = dict.fromkeys(re.split(r"(?<=[.?!]) ", " ".join(text.split())))
    prose = [s for s in each if len(re.findall("[A-Za-z ]", s)) > 0.93 * len(s) and len(s) > 30]
    return random.Random(0).sample(prose, count)


def feeds(texts, is_padded):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    for encoded in map(tokenizer.encode, texts):
        ids = np.array(encoded.ids, "int64")[np.array(encoded.attention_mask) > 0][None, :TOKENS]
        pads = (0, 0), (0, TOKENS - ids.size if is_padded else 0)
        ids, mask = np.pad(ids, pads), np.pad(np.ones_like(ids), pads)
        yield {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def in_onnxruntime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options)
    return (lambda feed: session.run(None, feed)[0]), ""


def in_litert(model):
    lite = Interpreter(model_content=model, num_threads=1)
    lite.allocate_tensors()
    partitions = sum(op["op_name"] == "DELEGATE" for op in lite._get_ops_details())
    run = lite.get_signature_runner()
    return (lambda feed: next(iter(run(**feed).values()))), partitions


def cosine(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def cosines(run, held_out, wanted):
    """The mean and the least for mean-pooled embeddings, and the mean for the unmasked tokens."""
    pooled, tokens = [], []
    for feed, want in zip(held_out, wanted):
        mask = feed["attention_mask"] > 0
        got, want = run(feed)[mask], want[mask]
        pooled.append(cosine(got.mean(0), want.mean(0)))
        tokens.append(cosine(got, want).mean())
    return np.mean(pooled), np.min(pooled), np.mean(tokens)


def milliseconds(run, feed, repeats):
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        run(feed)
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times[1:]) * 1e3:.1f}" if repeats else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--to", nargs="+", default=["tflite", "onnx"], choices=["tflite", "onnx"])
    parser.add_argument("--modes", nargs="+", default=["float32", "dynamic", "int8"])
    parser.add_argument("--open", action="store_true", help="leave the sizes open, and do not pad")
    parser.add_argument("--repeats", type=int, default=30, help="timed runs; 0 times nothing")
    parser.add_argument("--skip-passes", nargs="+", default=[])
    args = parser.parse_args()

    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    docstrings = " ".join(importlib.import_module(name).__doc__ or "" for name in MODULES.split())
    samples = list(feeds(sentences(" ".join(topics.values()), CALIBRATED), not args.open))
    held_out = list(feeds(sentences(docstrings, HELD_OUT), not args.open))
    wanted = list(map(in_onnxruntime(source)[0], held_out))
    longest = max(held_out, key=lambda feed: feed["input_ids"].size)
    sizes = None if args.open else dict.fromkeys(longest, (1, TOKENS))

    row = "{:8}{:9}{:>8}{:>8}{:>8}{:>7}{:>12}{:>8}".format
    print(row("to", "mode", "pooled", "least", "tokens", "MB", "partitions", "ms"))
    for to in args.to:
        for mode in args.modes:
            calibrated = {"calibration": samples, "skip_passes": args.skip_passes}
            keywords = calibrated if "int" in mode else {}
            model = bytes(mn.convert(source, to, quantize=mode, inputs=sizes, **keywords))
            run, partitions = (in_litert if to == "tflite" else in_onnxruntime)(model)
            figures = (f"{figure:.4f}" for figure in cosines(run, held_out, wanted))
            size, latency = f"{len(model) / 1e6:.1f}", milliseconds(run, longest, args.repeats)
            print(row(to, mode, *figures, size, partitions, latency), flush=True)


if __name__ == "__main__":
    main()
