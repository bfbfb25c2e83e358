"""Reads a `jax.export.Exported`, or a StableHLO module as bytecode or text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.dialects.stablehlo.reader import read_module
from moco_nb.errors import UsageError
from moco_nb.ir import Graph, TensorType, Value
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.provenance import Selection, Source


def read(source: Source, selection: Selection) -> Graph:
    if selection.signature not in (None, "*") or selection.tags:
        raise UsageError("A JAX program has no signatures or tags to choose from.")
    if (exported := source.live) is None:
        assert source.data is not None
        return read_module(bytes(source.data)).with_provenance(format="stablehlo")
    source.traces[None] = exported
    graph = read_module(bytes(exported.mlir_module_serialized), exported.platforms)
    kept, inputs = dict(zip(exported.module_kept_var_idx, graph.inputs)), []
    names = _names(exported.in_tree, "input")
    for position, (name, type_) in enumerate(zip(names, exported.in_avals)):
        inputs.append(value := kept.get(position) or Value())
        value.name, value.type = name, TensorType(type_.dtype, map(_size, type_.shape))
    outputs = _names(exported.out_tree, "output", taken=names)
    graph = graph.replace(inputs=inputs, output_names=outputs, name=exported.fun_name)
    return graph.with_provenance(format="jax")


def _size(size: Any) -> int | str | None:
    """A size that is a plain symbol keeps its name."""
    return size if isinstance(size, int) else str(size) if str(size).isidentifier() else None


def _names(tree: Any, stem: str, taken: Sequence[str] = ()) -> list[str]:
    """For each leaf, the keys of the dicts that it is in, or else the stem and its position."""
    from jax import tree_util

    leaves = tree_util.tree_leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    keys = (
        [str(getattr(key, "key", "") or getattr(key, "name", "")) for key in path]
        for path, _ in leaves
    )
    unique = UniqueNames(taken)
    return [unique.claim("_".join(filter(None, k)) or f"{stem}_{i}") for i, k in enumerate(keys)]
