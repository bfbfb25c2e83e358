"""Lookup tables. The importer puts each fixed table in place of its handle."""

from __future__ import annotations

from moco_nb.canonical.lowerings.tables import contents, look_up
from moco_nb.dialects.tf.dialect import tf

tf.op("LookupTableFind", "LookupTableFindV2")(
    lambda b, table, x, default: look_up(b, *contents(table), x, default)
)
tf.op("LookupTableSize", "LookupTableSizeV2")(
    lambda b, table: b.const(len(set(contents(table)[0])), "int64")
)
