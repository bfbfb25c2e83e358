"""The functions of TensorFlow Addons that are marked as standing for an op."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.lowerings.warps import dense_image_warp
from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower.gradients import unpooled
from moco_nb.ir import Value

tf.op("addons:DenseImageWarp")(dense_image_warp)


@tf.op("addons:MaxUnpooling2D")
def max_unpool(
    b: Builder, x: Value, places: Value, *, pool_size: Ints, strides: Ints, padding: str
) -> Value:
    """Each index counts the elements of one image of the result."""
    batch, *sizes, channels = b.dims(x)
    extents = strides if padding.upper() == "SAME" else pool_size
    sizes = [n * stride + (extent - stride) for n, stride, extent in zip(sizes, strides, extents)]
    return unpooled(b, x, places, [batch, *sizes, channels], counts_batch=False)
