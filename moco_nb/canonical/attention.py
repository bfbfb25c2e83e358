"""Scaled dot-product attention (Vaswani et al. 2017), with grouped-query heads."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from moco_nb.canonical.linear import Linear
from moco_nb.canonical.registry import common_dtype, declare, require, require_shape, shape_at_rank
from moco_nb.ir import Shape, Value, dims

if TYPE_CHECKING:
    from moco_nb.canonical import Builder

Mask: TypeAlias = Annotated[Value, "any"]
Causal: TypeAlias = Literal["no", "top_left", "bottom_right"]


def _attention_shape(query: Value, key: Value, value: Value, mask: Value | None, **_: Any) -> Shape:
    q, k, v = (shape_at_rank(x, 4) for x in (query, key, value))
    batch, groups, length = map(dims.unify, k[:3], v[:3])
    batch = dims.unify(q[0], batch)
    dims.unify(q[3], k[3])
    if isinstance(groups, int) and isinstance(q[1], int):
        require(groups and q[1] % groups == 0, "{} heads cannot share {} keys", q[1], groups)
    if mask and mask.type.dtype != "bool":
        common_dtype(query, mask)
    require_shape(mask, (batch, q[1], q[2], length), "mask", broadcasts=True)
    return batch, q[1], q[2], v[3]


def grouped_product(b: Builder, x: Value, y: Value, transpose_y: bool) -> Value:
    """Multiplies [..., heads, rows, n] by matrices of which adjacent heads may share one.

    The heads of a group become rows of one matrix, so that no key or value is copied.
    """
    if dims.look_alike(x.shape[-3], y.shape[-3]):
        return b.matmul(x, y, transpose_y=transpose_y)
    (*batch, heads, queries, size), groups = b.dims(x), b.dim(y, -3)
    rows = b.reshape(x, [*batch, groups, b.floor_div(heads, groups) * queries, size])
    product = b.matmul(rows, y, transpose_y=transpose_y)
    return b.reshape(product, [*b.dims(product)[:-3], heads, queries, b.dim(product, -1)])


@declare(family="linear", dtypes="float", shape=_attention_shape)
def Attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Mask | None,
    *,
    scale: float,
    soft_cap: float,
    causal: Causal,
) -> Value:
    """softmax(cap(query @ key.T * scale) + mask) @ value, each [batch, heads, length, size].

    With fewer key and value heads, adjacent query heads share one. A `soft_cap` c other than 0
    makes cap(s) c * tanh(s / c). The mask broadcasts to [batch, heads, queries, keys]; if bool, it
    is true for the keys seen. `causal` hides the keys above the diagonal through that corner. Every
    query must see a key.
    """
    queries, keys = b.dim(query, 2), b.dim(key, 2)
    if query.dtype == "float16":  # The products could overflow before they were scaled.
        query, scale = query * scale, 1
    scores = grouped_product(b, query, key, True)
    scores = b.tanh(scores * (scale / soft_cap)) * soft_cap if soft_cap else scores * scale
    zero = b.const(0, scores.dtype)
    if mask:
        scores += b.where(mask, zero, -math.inf) if mask.dtype == "bool" else mask
    if causal != "no":
        first = 0 if causal == "top_left" else keys - queries
        is_later = b.greater(b.range(0, keys), b.unsqueeze(b.range(0, queries) + first, [1]))
        scores += b.where(is_later, -math.inf, zero)
    return grouped_product(b, b.softmax(scores), value, False)


class Attending(Linear):
    """The builder's method for attention."""

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None = None,
        *,
        scale: float | None = None,
        causal: Causal = "no",
        soft_cap: float = 0,
    ) -> Value:
        """Scaled dot-product attention, as `ops.Attention`. The default scale is size ** -0.5."""
        scale = 1 / math.sqrt(query.static_dim(-1)) if scale is None else scale
        attrs = {"scale": float(scale), "causal": causal, "soft_cap": float(soft_cap)}
        return self.apply(Attention, query, key, value, mask, **attrs)
