"""Runs a source in TensorFlow. Only live objects are run in the user's own process."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.python.framework import convert_to_constants

from moco_nb.importers import keras
from moco_nb.importers.tensorflow.live import Traced, trace
from moco_nb.importers.tensorflow.tables import FILLS
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Source
from moco_nb.verify.running.process import Arrays, CannotRun, Job, Run

v1 = tf.compat.v1
_CALL_SCOPE = re.compile(r"(?<![^/])(Stateful)?PartitionedCall(_\d+)?/")


def _parse(kind: Any, path: str) -> Any:
    data = Path(path).read_bytes()
    try:
        return kind.FromString(data)
    except DecodeError:
        return text_format.Parse(data.decode("utf-8-sig"), kind())


def _tensors(graph: Any) -> dict[str, Any]:
    """A graph's tensors by the importer's names, which leave out the scopes of calls."""
    fetchable = filter(graph.is_fetchable, graph.get_operations())
    named = {tensor.name: tensor for op in fetchable for tensor in op.outputs}
    named = {_CALL_SCOPE.sub("", name): tensor for name, tensor in named.items()} | named
    return {bare(name): tensor for name, tensor in named.items()} | named


def _in_session(
    session: Any, wanted: tuple[str, ...], inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> Run:
    """Runs a session. `inputs` and `outputs` give the tensors behind a signature's names."""
    tensors = _tensors(session.graph)
    fed = tensors | {key: tensors[name] for key, name in inputs.items()}
    tensors |= {key: tensors[name] for key, name in outputs.items()}
    fetches = {name: tensors[name] for name in wanted if name in tensors}
    fetches = {name: t for name, t in fetches.items() if t.dtype not in (tf.variant, tf.resource)}

    def run(feeds: Arrays, continues: bool) -> Arrays:
        if unknown := feeds.keys() - fed.keys():
            raise CannotRun(f"it cannot feed {min(unknown)!r}")
        results = session.run(fetches, {fed[name]: array for name, array in feeds.items()})
        return {name: np.asarray(result) for name, result in results.items()}

    return run


def _session_of(graph_def: Any) -> Any:
    for node in graph_def.node:
        node.device = ""
        if node.op == "Placeholder":  # The user may have made a static size dynamic.
            for key in {"shape", "_output_shapes"} & set(node.attr):
                del node.attr[key]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    session = v1.Session(graph=graph)
    session.run([op for op in graph.get_operations() if FILLS.fullmatch(op.type)])
    return session


def _frozen(
    function: Any, wanted: tuple[str, ...], inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> Run:
    """Runs a function as one flat graph, in which inner tensors can be fed and read.

    It has no state, so any variable that it still updates is a generator's, whose draws are fed.
    """
    data = convert_to_constants._FunctionConverterDataInEager(function, False, True)
    graph_def, _ = convert_to_constants._replace_variables_by_constants(data)
    for node in graph_def.node:
        if node.op in ("AssignVariableOp", "RngReadAndSkip"):
            node.CopyFrom(_zeros(node.name))
    fed = {name: function.inputs[i].name for name, i in inputs.items()}
    shown = {name: function.outputs[i].name for name, i in outputs.items()}
    return _in_session(_session_of(graph_def), wanted, fed, shown)


def _zeros(name: str) -> Any:
    """A node that gives the state of a Philox generator."""
    with tf.Graph().as_default():
        return tf.zeros([3], tf.int64, name).op.node_def


def open_graphdef(job: Job) -> Run:
    return _in_session(_session_of(_parse(v1.GraphDef, job.path)), job.wanted, {}, {})


class _Variable:
    """Ops that set and read a variable in a session's graph."""

    def __init__(self, op: Any) -> None:
        handle, dtype, raw = op.outputs[0], op.get_attr("dtype"), tf.raw_ops
        self.given = v1.placeholder(dtype)
        if handle.dtype == tf.resource:
            self.assign = raw.AssignVariableOp(resource=handle, value=self.given)
            self.value = raw.ReadVariableOp(resource=handle, dtype=dtype)
        else:
            self.assign, self.value = raw.Assign(ref=handle, value=self.given), handle


def _restored(job: Job, meta_graph: Any, session: Any) -> Run:
    """Runs a signature of the default graph. Each state that is fed is assigned first.

    A call that does not continue the last starts from the values that the variables have now.
    """
    signature = meta_graph.signature_def[job.selection.signature or ""]  # "" makes an empty one.
    sides = signature.inputs, signature.outputs
    call = _in_session(session, job.wanted, *({k: x.name for k, x in s.items()} for s in sides))
    find, saved = session.graph.get_operation_by_name, {}
    variables = {name: _Variable(find(bare(node))) for name, node in job.variables.items()}
    following = {job.state[name]: v.value for name, v in variables.items() if name in job.state}
    for name, variable in variables.items():
        with suppress(tf.errors.FailedPreconditionError):  # It has no value until it is fed.
            saved[name] = np.array(session.run(variable.value))

    def run(feeds: Arrays, continues: bool) -> Arrays:
        assigned = feeds if continues else saved | feeds
        for name in assigned.keys() & variables.keys():
            session.run(variables[name].assign, {variables[name].given: assigned[name]})
        results = call({name: x for name, x in feeds.items() if name not in variables}, continues)
        return results | {name: np.array(x) for name, x in session.run(following).items()}

    return run


def open_meta_graph(job: Job) -> Run:
    meta_graph = _parse(v1.MetaGraphDef, job.path)
    with tf.Graph().as_default():
        saver, session = v1.train.import_meta_graph(meta_graph, clear_devices=True), v1.Session()
        if saver:
            saver.restore(session, str(Path(job.path).with_name(job.checkpoint)))
        return _restored(job, meta_graph, session)


def open_saved_model(job: Job) -> Run:
    with tf.Graph().as_default():
        session, folder = v1.Session(), str(Path(job.path).parent)
        meta_graph = v1.saved_model.load(
            session, job.selection.tags or (), folder, clear_devices=True
        )
        is_traced_call = job.selection.signature not in (None, *meta_graph.signature_def)
        is_frozen = job.is_cut and meta_graph.HasField("object_graph_def") and not job.variables
        if not (is_traced_call or is_frozen):
            return _restored(job, meta_graph, session)
    loaded = tf.saved_model.load(folder, list(job.selection.tags or ()))
    if is_traced_call:
        return open_traced(trace(loaded, job.selection), job)
    function = loaded.signatures[job.selection.signature]
    sides = function.structured_input_signature[1], function.structured_outputs
    return _frozen(function, job.wanted, *({k: i for i, k in enumerate(sorted(s))} for s in sides))


def open_keras(job: Job) -> Run:
    source = Source("keras", memoryview(Path(job.path).read_bytes()), Path(job.path))
    return open_traced(keras.trace(source, job.selection), job)


@contextmanager
def _as_traced(traced: Traced) -> Iterator[None]:
    """Gives the variables their converted values for a while, as they may be trained further."""
    with ExitStack() as afterwards:
        for name, variable in traced.variables.items():
            afterwards.callback(variable.assign, variable.read_value())
            variable.assign(traced.values[name])
        yield


def open_traced(traced: Traced, job: Job) -> Run:
    """Opens a Keras model or a tf.function. Its state is fed and returned, so no call continues."""
    if job.is_cut and not job.state:
        with _as_traced(traced):
            return _frozen(traced.function, job.wanted, traced.inputs, traced.outputs)
    during_each_run = _as_traced(traced)
    return during_each_run(lambda feeds, continues: traced.run(feeds))
