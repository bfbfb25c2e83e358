"""Compares the shape and dtype inferred for every tensor with what TensorFlow gives when it runs.

    python scripts/check_types.py SUITE_DIR

SUITE_DIR/MANIFEST.json lists models, each with a path, a format, outputs, and inputs that have a
shape, a dtype and perhaps a fixed value. Tensors inside loops and branches cannot be fetched.
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

import moco_nb as mn


def session() -> Any:
    """One that runs the default graph as it is written."""
    config = tf.compat.v1.ConfigProto()
    config.inter_op_parallelism_threads, config.intra_op_parallelism_threads = -1, 1
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return tf.compat.v1.Session(config=config)


def verdict(inferred: mn.TensorType, actual: Any) -> str:
    """Whether a type is "equal" to an array's, agrees but is partly "open", or is "different"."""
    dtype = tf.as_dtype(actual.dtype)
    dtype_name = dtype.name.removeprefix("q")
    if inferred.dtype not in (None, dtype_name):
        return "different"
    if inferred.shape is None:
        return "open"
    if len(inferred.shape) != actual.ndim or any(
        isinstance(dim, int) and dim != size for dim, size in zip(inferred.shape, actual.shape)
    ):
        return "different"
    return "equal" if inferred.dtype and inferred.shape == actual.shape else "open"


def verdicts(graph: mn.Graph, runner: Any, feeds: Mapping[str, Any]) -> dict[str, str]:
    """A verdict on each numeric tensor that both graphs have."""
    tensors = {t.name: t for op in runner.graph.get_operations() for t in op.outputs}
    types = {
        row.name if ":" in row.name else f"{row.name}:0": mn.TensorType(row.dtype, row.shape)
        for row in graph.table().itertuples()
        if not row.region
    }
    fetches = {
        name: tensors[name]
        for name, type_ in types.items()
        if name in tensors
        and type_.dtype not in ("string", "resource", "variant")
        and tensors[name].dtype not in (tf.string, tf.resource, tf.variant)
        and runner.graph.is_fetchable(tensors[name].op)
    }
    return {name: verdict(types[name], got) for name, got in runner.run(fetches, feeds).items()}


def check(path: Path, case: Mapping[str, Any]) -> dict[str, str]:
    proto = tf.compat.v1.GraphDef()
    if case["format"] == "pbtxt":
        text_format.Parse(path.read_text(), proto)
    else:
        proto.ParseFromString(path.read_bytes())
    for node in proto.node:
        node.device = ""
    specs = case["inputs"]
    feeds = {
        name: np.resize(np.array(spec.get("value", 1), spec["dtype"]), spec["shape"])
        for name, spec in specs.items()
    }
    fixed = {name: feed for name, feed in feeds.items() if "value" in specs[name]}
    shapes = {name: feed.shape for name, feed in feeds.items() if name not in fixed}
    graph = mn.load(path, inputs=shapes, outputs=case["outputs"], constants=fixed)
    with tf.Graph().as_default(), session() as runner:
        tf.import_graph_def(proto, name="")
        return verdicts(graph, runner, feeds)


def main(suite: Path) -> int:
    total: Counter[str] = Counter()
    for case in json.loads((suite / "MANIFEST.json").read_text()):
        if case["format"] in ("graphdef", "pbtxt"):
            found = check(suite / case["path"], case)
            total.update(found.values())
            total["models"] += 1
            for name, outcome in found.items():
                if outcome != "equal":
                    print(outcome, case["path"], name)
    print(dict(total))
    return int(total["different"] > 0 or not total["equal"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
