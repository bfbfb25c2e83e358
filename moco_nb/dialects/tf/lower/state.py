"""Variables. The importer puts a variable's current value in place of its handle or reference,
and takes the output of an op that updates it as the next value.
"""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.indexing import Combine
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

VARIABLES = ("VarHandleOp", "VariableV2", "Variable")
_COMBINES: dict[str, Combine] = {
    "Update": "replace",
    "Add": "add",
    "Sub": "add",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
}
_SCATTERS = {
    f"{kind}Scatter{nd}{how}": how
    for kind in ("", "Resource")
    for nd in ("", "Nd")
    for how in _COMBINES
    if (nd, how) != ("Nd", "Mul")
}


@tf.op(*VARIABLES)
def variable(b: Builder) -> Value:
    raise Unsupported(
        "the file holds no value for this variable; load the SavedModel, or the .meta file "
        "beside its checkpoint, or give the value with constants="
    )


@tf.op("ReadVariableOp")
def read(b: Builder, x: Value) -> Value:
    return x


@tf.op("VariableShape")
def shape(b: Builder, x: Value, *, out_type: str) -> Value:
    return b.shape(x, out_type)


@tf.op("ResourceGather")
def gather(b: Builder, x: Value, indices: Value, *, batch_dims: int) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    return b.gather(x, indices, batch_dims, batch_dims)


@tf.op("ResourceGatherNd")
def gather_nd(b: Builder, x: Value, indices: Value) -> Value:
    return b.gather_nd(x, indices)


@tf.op("Assign", "AssignVariableOp")
def assign(b: Builder, x: Value, new: Value) -> Value:
    return new


@tf.op("AssignAdd", "AssignAddVariableOp")
def assign_add(b: Builder, x: Value, change: Value) -> Value:
    return x + change


@tf.op("AssignSub", "AssignSubVariableOp")
def assign_sub(b: Builder, x: Value, change: Value) -> Value:
    return x - change


@tf.op(*_SCATTERS)
def scatter(b: Builder, x: Value, indices: Value, updates: Value, *, op_name: str) -> Value:
    if "Nd" not in op_name:
        updates = b.broadcast_to(updates, [*b.dims(indices), *b.dims(x)[1:]])
        indices = b.unsqueeze(indices, [-1])
    how = _SCATTERS[op_name]
    return b.scatter_nd(x, indices, -updates if how == "Sub" else updates, _COMBINES[how])


@tf.op("StridedSliceAssign", "ResourceStridedSliceAssign")
def assign_slice(b: Builder, *inputs: Value, **attrs: Any) -> Value:
    return b.emit(tf["TensorStridedSliceUpdate"], inputs, attrs)[0]
