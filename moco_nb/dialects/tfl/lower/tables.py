"""Hash tables, and embeddings that are looked up by key or in bags."""

from __future__ import annotations

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.indexing import scatter_add
from moco_nb.canonical.lowerings.tables import contents, look_up
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Value

# The importer has put each fixed table in place of its handle.
tfl.op("HASHTABLE_FIND")(lambda b, table, x, default: look_up(b, *contents(table), x, default))
tfl.op("HASHTABLE_SIZE")(lambda b, table: b.const([len(set(contents(table)[0]))], "int64"))


@tfl.op("HASHTABLE_LOOKUP")
def rows_by_key(b: Builder, x: Value, keys: Value, rows: Value) -> list[Value]:
    """Gives each key's row, or zeros, and whether it has one."""
    known = b.fill_like(keys, 1).array
    hits = look_up(b, keys.array, known, x, b.const(0))
    return [look_up(b, keys.array, rows.array, x, b.const(0, rows.dtype)), b.cast(hits, "uint8")]


@tfl.op("EMBEDDING_LOOKUP_SPARSE")
def bags(
    b: Builder,
    ids: Value,
    places: Value,
    shape: Value,
    weights: Value,
    table: Value,
    *,
    combiner: str = "SUM",
) -> Value:
    """The entries of a sparse tensor are summed along its last axis."""
    require(table.rank > 1, "its table has no rows")
    sizes, bag = b.elements(shape)[:-1], b.slice_axis(places, 1, 0, -1)
    rows = b.gather(table, ids) * b.along(weights, 0, table.rank)
    sums = scatter_add(b, bag, rows, b.vector([*sizes, *b.dims(table)[1:]]))
    if combiner == "SUM":
        return sums
    total = scatter_add(
        b, bag, weights if combiner == "MEAN" else b.square(weights), b.vector(sizes)
    )
    total = b.unsqueeze(total if combiner == "MEAN" else b.sqrt(total), range(1 - table.rank, 0))
    return sums / b.where(b.equal(total, 0), 1, total)
