"""Branches and loops."""

from moco_nb.canonical import Builder
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value


@tf.op("Switch")
def switch(b: Builder, x: Value, predicate: Value) -> list[Value]:
    """The importer has made an If of the choice, which leaves nothing to do here."""
    return [x, x]


@tf.op("_Merged", "PlaceholderWithDefault")
def forward(b: Builder, x: Value) -> Value:
    return x
