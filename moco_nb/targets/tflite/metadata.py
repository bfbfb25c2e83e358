"""Leaves out the metadata of a TFLite or Circle source that is not true of the converted model."""

from __future__ import annotations

from moco_nb.ir import Graph
from moco_nb.rewrite import GraphPass, Log

_ABOUT_THE_WRITER = ("min_runtime_version", "CONVERSION_METADATA", "keep_stablehlo_constant")
"""Entries that say how the source file was made. No runtime acts on them."""
_BY_NUMBER = (
    "OfflineMemoryAllocation",
    "model_control_dependencies",
    "debug_metadata",
    "ONE_op_table",
    "ONE_source_table",
    "ONE_execution_plan_table",
    "ONE_map_tensors_indexes",
)
"""Entries that refer to tensors or operators by number. Every runtime can do without them."""
_ABOUT_THE_ENDS = "TFLITE_METADATA"
"""It describes each input and output by position, down to how an image is to be normalised."""


def _drop_stale_metadata(graph: Graph, log: Log) -> Graph:
    entries = graph.metadata.get("tflite_metadata", {})
    stale = dict.fromkeys(_BY_NUMBER, "it refers to the source's tensors or operators by number")
    if _ABOUT_THE_ENDS in entries and _is_interface_changed(graph):
        stale[_ABOUT_THE_ENDS] = "the inputs and outputs that it describes have changed"
    log.notes += [
        f"The metadata {name!r} is left out, since {stale[name]}."
        for name in entries
        if name in stale
    ]
    kept = {
        name: data
        for name, data in entries.items()
        if name not in stale and name not in _ABOUT_THE_WRITER
    }
    if len(kept) == len(entries):
        return graph
    return graph.replace(metadata={**graph.metadata, "tflite_metadata": kept})


def interface(graph: Graph) -> list[list[tuple[object, ...]]]:
    """The name, dtype and quantisation of each input and each output, in order."""
    sides = zip(graph.input_names, graph.inputs), zip(graph.output_names, graph.outputs)
    return [[(name, v.type.dtype, v.type.quantization) for name, v in side] for side in sides]


def _is_interface_changed(graph: Graph) -> bool:
    is_transposed, now = any(graph.metadata.get("io_perms", {}).values()), interface(graph)
    return is_transposed or now != graph.metadata.get("tflite_interface", now)


drop_stale_metadata = GraphPass(
    "drop_stale_metadata", "Leaves out metadata that no longer fits.", _drop_stale_metadata
)
