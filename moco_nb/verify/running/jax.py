"""Runs a `jax.export.Exported` in JAX, in the user's own process."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from moco_nb.verify.running.process import Arrays, CannotRun, Job, Run


def open_exported(exported: Any, job: Job) -> Run:
    inputs, outputs = job.io_names

    def run(feeds: Arrays, continues: bool) -> Arrays:
        if feeds.keys() != set(inputs):
            raise CannotRun("it cannot feed an inner tensor")
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in exported.in_avals)):
            args, keywords = exported.in_tree.unflatten([feeds[name] for name in inputs])
            results = jax.tree_util.tree_leaves(exported.call(*args, **keywords))
        return dict(zip(outputs, map(np.asarray, results)))

    return run
