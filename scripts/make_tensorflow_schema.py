"""Regenerates the messages and op signatures that let moco_nb read models without TensorFlow.

python -m scripts.make_tensorflow_schema
"""

from pathlib import Path

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.framework import op_def_registry

from scripts.descriptors import trimmed

FOLDER = Path(__file__).parents[1] / "moco_nb" / "formats" / "tensorflow"
UNUSED_FIELDS = [
    "tensorflow.MetaGraphDef.MetaInfoDef.any_info",
    "tensorflow.MetaGraphDef.MetaInfoDef.stripped_op_list",
    "tensorflow.MetaGraphDef.asset_file_def",
    "tensorflow.CollectionDef.AnyList.value",
    "tensorflow.SavedObject.serialized_user_proto",
    "tensorflow.TrackableObjectGraph.TrackableObject.has_checkpoint_values",
    "tensorflow.TensorInfo.CompositeTensor.type_spec",
]
INTERNAL_OPS = [
    "_FusedConv2D",
    "_FusedMatMul",
    "_FusedBatchNormEx",
    "_FusedDepthwiseConv2dNative",
    "_SwitchN",
    "XlaCallModule",
]
"""Grappler and JAX leave these in graphs; tf.raw_ops does not list them."""


def op_signatures() -> bytes:
    names = sorted({*dir(tf.raw_ops), *INTERNAL_OPS})
    ops = OpList(op=filter(None, map(op_def_registry.get, names)))
    for op in ops.op:
        for field in ("summary", "description", "deprecation"):
            op.ClearField(field)
        for part in (*op.input_arg, *op.output_arg, *op.attr):
            part.ClearField("description")
        for attr in op.attr:
            if attr.type != "string":
                attr.ClearField("allowed_values")
    return ops.SerializeToString(deterministic=True)


def files() -> dict[Path, bytes]:
    roots = [
        kind.DESCRIPTOR
        for kind in (SavedModel, OpList, BundleHeaderProto, BundleEntryProto, TrackableObjectGraph)
    ]
    return {
        FOLDER / "messages.binpb": trimmed(roots, UNUSED_FIELDS),
        FOLDER / "ops.binpb": op_signatures(),
    }


if __name__ == "__main__":
    for path, content in files().items():
        path.write_bytes(content)
