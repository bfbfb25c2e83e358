"""load and convert: the stages in their order."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from moco_nb import collector
from moco_nb.blockers import Blocker, find_blockers, refusal
from moco_nb.errors import UsageError, suggestion
from moco_nb.importers import Source, import_graph, open_source, typed_part
from moco_nb.ir import Graph, TensorType
from moco_nb.ir.state import state_notes
from moco_nb.options import QUANTIZE_MODES, TARGETS, Options, Selection, input_types, names, one_of
from moco_nb.passes import optimise
from moco_nb.passes.narrowing import has_float64, narrow_float64, note_float64_sizes
from moco_nb.result import Result
from moco_nb.rewrite import History
from moco_nb.targets import exporter

File = str | os.PathLike[str] | None
Names = str | Iterable[str] | None


def load(
    source: Any,
    *,
    inputs: Mapping[str, Any] | Names = None,
    outputs: Names = None,
    constants: Mapping[str, Any] | None = None,
    state: str | None = None,
    hints: Mapping[str, TensorType] | None = None,
    signature: str | None = None,
    tags: Names = None,
    trusted: bool = False,
    info: File = None,
    customop: File = None,
) -> Graph:
    """Reads a model, keeping its own ops, and infers every shape and dtype.

    Args:
        source: A path, bytes, a Graph, or a live GraphDef, ModelProto, Keras model or tf.function.
        inputs: The inputs in order, as names or `{name: shape}`. An inner tensor cuts the graph.
        outputs: The outputs in order. By default the signature's, else what nothing consumes.
        constants: Values that replace inputs.
        state: "frozen" starts every call from the first values, so state is no input or output.
        hints: Types for tensors that inference cannot find, such as a custom op's outputs.
        signature: Which SavedModel or TFLite signature.
        tags: Which graph of a SavedModel.
        trusted: Lets a Keras file run the code in its Lambda layers.
        info: The path of a ONE `test.info`, which lists the inputs and outputs.
        customop: The path of a ONE `customop.conf`, which gives custom ops their types.
    """
    for keyword, given in (("constants", constants), ("hints", hints)):
        if not isinstance(given, Mapping | None):
            raise UsageError(f"{keyword}= takes a dict from tensor names, not {given!r}.")
    selection = Selection(
        None if inputs is None else input_types(inputs),
        None if outputs is None else names("outputs", outputs),
        constants or {},
        hints or {},
        signature,
        names("tags", tags) or None,
        trusted,
    )
    is_frozen = one_of("state", state, ("frozen",))
    if info or customop:
        graph = _load_with_one_files(source, selection, info, customop)
    else:
        graph = _load(source, selection)
    first_state = graph.metadata.get("first_state")
    return _load(graph, Selection(constants=first_state)) if is_frozen and first_state else graph


def _load_with_one_files(source: Any, selection: Selection, info: File, customop: File) -> Graph:
    from moco_nb.importers.one import read_custom_ops, read_info

    if customop:
        selection = selection._replace(hints={**read_custom_ops(customop), **selection.hints})
    if not info:
        return _load(source, selection)
    if selection.inputs is not None or selection.outputs is not None:
        raise UsageError("The info file lists the inputs and outputs; give them in one way only.")
    ends = read_info(info)
    graph = _load(source, selection._replace(inputs=ends.inputs, outputs=tuple(ends.outputs)))
    ends.check_outputs(graph)
    return graph


@collector.seldom()
def _load(source: Any, selection: Selection) -> Graph:
    if isinstance(source, Result):
        source = bytes(source)
    if isinstance(source, Graph):
        graph = typed_part(source, selection)
        opened: Source | None = source.metadata.get("source")
        selection = _combined(source.metadata.get("selection", selection), selection)
    else:
        opened = open_source(source)
        may_trace_users_code = opened.live is not None or opened.importer == "keras"
        with collector.as_usual() if may_trace_users_code else nullcontext():
            graph = import_graph(opened, selection)
    name = graph.name or (opened.path.stem if opened and opened.path else "model")
    metadata = {**graph.metadata, "source": opened, "selection": selection}
    return graph.replace(name=name, metadata=metadata)


def _combined(first: Selection, then: Selection) -> Selection:
    return first._replace(
        inputs=first.inputs if then.inputs is None else then.inputs,
        outputs=then.outputs or first.outputs,
        constants={**first.constants, **then.constants},
        hints={**first.hints, **then.hints},
    )


@collector.seldom()
def convert(source: Any, to: str = "tflite", **keywords: Any) -> Result:
    """Converts a model exactly, or raises a MocoError that says what is in the way.

    Args:
        source: Anything that `load` takes. Its keywords are taken here too.
        to: "tflite", "circle" or "onnx".
        quantize: "float16", "dynamic", "int8" or "int16x8". Each implies "float32", which
            computes float64 in float32 and changes nothing else.
        calibration: Samples: `{input name: array}` dicts, arrays, or the path of an .npz file.
        keep_float: Patterns of source nodes to leave unquantised.
        min_snr: A goal in dB, reached by raising the fewest layers to higher precision.
        io_dtype: "int8" quantises the inputs and outputs too.
        io_layout: "nhwc" or "nchw", for image inputs and outputs.
        opset: The ONNX opset to write.
        custom_ops: Ops to write as TFLite custom operators.
        skip_passes: Passes to switch off, by name.
    """
    history, options, blockers = run_stages(source, to, **keywords)
    if blockers:
        raise refusal(blockers, options.to)
    return Result(history, options)


@collector.seldom()
def run_stages(source: Any, to: str, **keywords: Any) -> tuple[History, Options, list[Blocker]]:
    options = _options(to, keywords)
    known = [*(load.__kwdefaults__ or ()), *Options._fields]
    if unknown := keywords.keys() - known:
        raise UsageError(f"{min(unknown)}= is not a keyword.{suggestion(min(unknown), known)}")
    return _compile(load(source, **keywords), options)


def _options(to: str, keywords: dict[str, Any]) -> Options:
    """Takes the keywords of `convert` alone out of `keywords`."""
    given = Options(to, **{key: keywords.pop(key) for key in Options._fields if key in keywords})
    if given.opset is not None and to != "onnx":
        raise UsageError(f"opset= is for to='onnx', not to={to!r}.")
    return given._replace(
        to=one_of("to", to or "", TARGETS),
        quantize=one_of("quantize", given.quantize, QUANTIZE_MODES),
        io_layout=one_of("io_layout", given.io_layout, ("nhwc", "nchw")),
        keep_float=names("keep_float", given.keep_float),
        custom_ops=names("custom_ops", given.custom_ops),
        skip_passes=names("skip_passes", given.skip_passes),
    )


def _compile(imported: Graph, asked: Options) -> tuple[History, Options, list[Blocker]]:
    # Only the narrowing below is to know of "float32", so that it changes no other model.
    options = asked._replace(quantize=None) if asked.quantize == "float32" else asked
    target = exporter(options.to)
    history = History(imported, options.skip_passes)
    history.notes += imported.metadata.get("notes", ())
    history.run("canonical", target.before_lowering(options))
    optimise(history, target.CHANNELS_LAST, options.io_layout, options.quantize)
    if has_float64(history.graph):
        history.run("laid out", [note_float64_sizes, *([narrow_float64] if asked.quantize else [])])
    if options.asks_for_quantization:
        from moco_nb.quantize import quantization_passes

        # Only calibration has to run the ops; otherwise the target's own may stay.
        runnable = ("canonical", *(target.DIALECTS if options.calibration is None else ()))
        if blockers := find_blockers(history.graph, imported, runnable):
            return history, asked, blockers
        with collector.as_usual():  # The samples may come from the user's generator.
            history.run("quantized", quantization_passes(options))
    history.run(options.to, target.passes(options))
    history.check_skipped_names()
    history.notes += state_notes(history.graph)
    blockers = find_blockers(history.graph, imported, target.DIALECTS)
    if target.KEEPS_SIGNATURES and (others := imported.metadata.get("other_signatures")):
        if options.quantize in ("int8", "int16x8"):
            raise UsageError(
                "The model has several signatures, and one set of samples cannot calibrate them "
                "all. Choose one with signature= (--signature)."
            )
        compiled = [_compile(typed_part(other, Selection()), asked) for other in others]
        blockers += [blocker for *_, found in compiled for blocker in found]
        signatures = {"other_signatures": tuple(other.graph for other, *_ in compiled)}
        history.graph = history.graph.replace(metadata={**history.graph.metadata, **signatures})
    return history, asked, blockers
