"""Variables, and the types that TensorFlow passes in place of their contents.

The importer puts a variable's current value in place of its handle or reference, and takes the
output of an op that updates it as the next value. So most ops on variables are lowered with the
plain ops that do the same, in `movement` and `indexing`.
"""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.indexing import gather
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.control import LOOPS, forwarded
from moco_nb.errors import Unsupported
from moco_nb.formats.tensorflow.signatures import signature_of
from moco_nb.ir import Graph, TensorType, Value

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")


tf.op("Assign", "AssignVariableOp")(lambda b, x, new: new)
tf.op("AssignAdd", "AssignAddVariableOp")(lambda b, x, change: x + change)
tf.op("AssignSub", "AssignSubVariableOp")(lambda b, x, change: x - change)
tf.op("ApplyGradientDescent", "ResourceApplyGradientDescent")(lambda b, x, rate, g: x - rate * g)


@tf.op(*VARIABLES, harmless=["container", "shared_name", "debug_name", "shape"])
def variable(b: Builder) -> Value:
    raise Unsupported(
        "the file holds no value for this variable; load the SavedModel, or the .meta file "
        "beside its checkpoint, or give the value with constants="
    )


@tf.op("ResourceGather")
def resource_gather(b: Builder, x: Value, indices: Value, *, batch_dims: int) -> Value:
    axis = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    return gather(b, x, indices, axis=axis, batch_dims=axis)


def is_handle(dtype: str | None, argument: str) -> bool:
    """Whether an op's output stands for a variable, a list or a TensorArray.

    Such a value is inferred as the tensor that it holds, so its declared type must be left out.
    """
    return dtype in ("resource", "variant") or argument in ("flow", "flow_out")


def handle_types(graph: Graph) -> dict[Value, TensorType]:
    """TensorFlow's own type for each value that is inferred as its content, for tables to show."""
    own: dict[Value, TensorType] = {}
    for node in graph.walk():
        signature = signature_of(node.op.name)
        outputs = signature.outputs if signature else ()
        declared = [(dtype, y.name) for y in outputs for dtype in y.dtypes(node.attrs)]
        for value, (dtype, name) in zip(node.outputs, declared):
            if is_handle(dtype, name):
                own[value] = TensorType.of(dtype, (2,) if name == "handle" else ())
        passed = forwarded(node)
        if node.op.name in LOOPS:
            for values in (node.outputs, *(region.inputs for region in node.regions)):
                passed += zip(values, node.inputs)
        own |= {value: own[source] for value, source in passed if source in own}
    return own


tf.framework_types = handle_types
