"""Convolution and its transpose, in every rank, grouping and padding."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from moco_nb.canonical import END, Builder, ops
from moco_nb.canonical.windows import Padding, Pads, Window, kernel_of
from moco_nb.ir import Constant, Graph, Node, Shape, Value
from moco_nb.ir.sharing import SMALL, ConstantPool
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.ranks import on_middle_axis, with_unit_height

rules = Rules()
NEEDS_PAD = "its padding is neither SAME nor VALID, so that takes an operator of its own"
_SMALLEST_SUBPIXEL_INPUT = 2**10
"""Below this many elements, TRANSPOSE_CONV takes microseconds and is the plainer form."""
_MOST_SUBPIXEL_ZEROS = 2**18
"""How many weights may be added to make a kernel of whole blocks."""


def named_padding(window: Window, sizes: Shape, padding: Padding) -> str | None:
    """SAME or VALID, if either places the same windows as `padding`."""
    if padding == "same":
        return "SAME"
    if not any(map(any, padding)):
        return "VALID"
    outputs = window.output_sizes(sizes, padding)
    if not any(before for before, _ in padding):
        unpadded = [(n - e) // s + 1 for n, e, s in zip(sizes, window.extents, window.strides)]
        if tuple(unpadded) == outputs:
            return "VALID"
    if (same := window.same_pads(sizes)) and window.output_sizes(sizes, same) == outputs:  # noqa: SIM102
        if all(ours[0] == theirs[0] for ours, theirs in zip(padding, same)):
            return "SAME"
    return None


def stride_options(strides: tuple[int, ...], dilations: tuple[int, ...] = ()) -> dict[str, Any]:
    """Strides and dilations under the names that TFLite's options give them."""
    axes = "dhw"[-len(strides) :]
    return {f"stride_{axis}": n for axis, n in zip(axes, strides)} | {
        f"dilation_{axis}_factor": n for axis, n in zip(axes, dilations)
    }


def window_of(m: Match) -> Window:
    """The window of the matched convolution."""
    return Window(kernel_of(m.inputs[1], True), m.attrs["strides"], m.attrs["dilations"])


@rules.rule(ops.Conv, ops.TransposedConv)
def convolution_1d(m: Match) -> Replacement:
    """There are no 1-D operators, so it gets a height of 1."""
    return with_unit_height(m) if m.output.rank == 3 else None


@rules.optional(ops.Conv)
def pad_input_as_large_as_kernel(m: Match) -> Replacement:
    """Pads in an operator of its own, where the input may be exactly one window large."""
    b, x, window, padding = m.b, m.inputs[0], window_of(m), m.attrs["padding"]
    zeros, axes = ((0, 0), (0, 0)), zip(x.shape[1:-1], window.kernel)
    if x.rank != 4 or padding == zeros or (2, 1) not in zip(window.kernel, window.strides):
        return None
    if any(isinstance(size, int) and size != taps for size, taps in axes):
        return None
    padded = b.pad(x, [(0, 0), *b.window_pads(x, window, padding, True), (0, 0)])
    return m.redo(padded, padding=zeros)


def _convolution_operator(m: Match) -> str | None:
    is_grouped = m.attrs["groups"] > 1
    if m.output.rank == 4:
        return "DEPTHWISE_CONV_2D" if is_grouped and m.inputs[1].shape[-1] == 1 else "CONV_2D"
    return "CONV_3D" if m.output.rank == 5 and not is_grouped else None


@rules.kernel({ops.Conv: _convolution_operator})
def convolution(m: TargetMatch) -> Replacement:
    """Padding that is neither SAME nor VALID takes an operator of its own."""
    b, (x, weights, bias), window = m.b, m.inputs, window_of(m)
    padding = named_padding(window, x.shape[1:-1], m.attrs["padding"])
    if padding is None:
        m.fail(NEEDS_PAD)
        x, padding = _pad_or_crop(b, x, m.attrs["padding"]), "VALID"
    options = {"padding": padding, **stride_options(window.strides, window.dilations)}
    bias = bias or b.fill([b.dim(weights, 0)], 0, x.dtype)
    if m.operator == "CONV_3D":
        weights = b.move_axis(weights, 0, -1)
    elif m.operator == "DEPTHWISE_CONV_2D":
        options["depth_multiplier"] = weights.static_dim(0) // m.attrs["groups"]
        weights = b.transpose(weights, (3, 1, 2, 0))
    return m.write(m.operator, x, weights, bias, **options)


@rules.rule(ops.Conv)
def each_group(m: Match) -> Replacement:
    """Without a kernel for groups, each group is a convolution of its own."""
    b, (x, weights, bias), groups = m.b, m.inputs, m.attrs["groups"]
    if groups == 1:
        return None
    biases = b.split(bias, 0, groups) if bias else [None] * groups
    parts = zip(b.split(x, -1, groups), b.split(weights, 0, groups), biases)
    return b.concat([m.redo(*part, groups=1) for part in parts], -1)


@rules.rule(ops.Conv)
def as_matrix_product(m: Match) -> Replacement:
    """Without any kernel, as for integers, the windows are laid out as rows (im2col)."""
    b, (x, weights, bias), window = m.b, m.inputs, window_of(m)
    x = b.pad(x, [(0, 0), *b.window_pads(x, window, m.attrs["padding"], True), (0, 0)])
    taps = []
    for start in product(*[range(0, e, d) for e, d in zip(window.extents, window.dilations)]):
        ends = [n + 1 - extent or END for n, extent in zip(start, window.extents)]
        taps.append(b.slice(x, [0, *start, 0], [END, *ends, END], [1, *window.strides, 1]))
    return b.dense(b.concat(taps, -1), b.reshape(weights, [b.dim(weights, 0), -1]), bias)


def _pad_or_crop(b: Builder, x: Value, amounts: Pads) -> Value:
    """Pads the spatial axes. A negative amount crops."""
    pads = np.array([(0, 0), *amounts, (0, 0)], np.int32)
    if (pads > 0).any():
        x = b.pad(x, b.const(np.maximum(pads, 0)))
    if (pads < 0).any():
        crops = np.maximum(-pads, 0).tolist()
        x = b.slice(x, [before for before, _ in crops], [-after or END for _, after in crops])
    return x


def _spread(b: Builder, x: Value, steps: tuple[int, ...]) -> Value:
    """Puts `step - 1` zeros after each element on the spatial axes."""
    for axis, step in enumerate(steps, 1):

        def interleave(rows: Value, step: int = step) -> Value:
            before, size, after = b.dims(rows)
            padded = b.pad(b.unsqueeze(rows, [2]), [(0, 0), (0, 0), (0, step - 1), (0, 0)])
            return b.reshape(padded, [before, size * step, after])

        x = on_middle_axis(b, x, axis, interleave) if step > 1 else x
    return x


def _subpixel_block(node: Node) -> int | None:
    """The stride of a transposed convolution that suits the sub-pixel form. None for any other."""
    if node.op is not ops.TransposedConv or node.attrs["groups"] > 1:
        return None
    (x, weights, _), (block, *others) = node.inputs, node.attrs["strides"]
    if others != [block] or block == 1 or x.dtype != "float32" or not weights.const:
        return None
    is_tiny = x.type.size is not None and x.type.size < _SMALLEST_SUBPIXEL_INPUT
    is_regular = max(node.attrs["dilations"]) == 1 and min(weights.shape[1:-1]) >= block
    return block if is_regular and not is_tiny else None


def _blocks_by_weight(
    pool: ConstantPool, graphs: Sequence[Graph]
) -> dict[Constant, set[int | None]]:
    """For each large constant, what `_subpixel_block` says of the nodes that read it."""
    blocks = defaultdict[Constant, set[int | None]](set)
    for node in (node for graph in graphs for node in graph.walk()):
        for const in (x.const for x in node.inputs if x and x.const and x.const.size > SMALL):
            blocks[pool.weight_key(const)].add(_subpixel_block(node))
    return blocks


@rules.optional(ops.TransposedConv)
def subpixel_convolution(m: Match) -> Replacement:
    """Writes a convolution and a depth-to-space (Shi et al. 2016, sub-pixel convolution).

    Each place in a block of the output is a plain convolution with its share of the kernel.
    """
    b, (x, weights, bias) = m.b, m.inputs
    if not (block := _subpixel_block(m.node)):
        return None
    if m.is_shared(weights):
        blocks = m.in_file(_blocks_by_weight)
        if blocks[m.weights.pool.weight_key(weights.const)] - {block}:
            return m.fail("its weights have other users, so they would be stored twice")
    outputs, *kernel, inputs = weights.static_shape
    spare = [(0, -size % block) for size in kernel]
    taps = [-(-size // block) for size in kernel]
    whole_blocks, crops = np.divmod(np.add(m.attrs["padding"], spare), block)
    pads = np.array(taps)[:, None] - 1 - whole_blocks
    zeros = outputs * inputs * (math.prod(taps) * block**2 - math.prod(kernel))
    if pads.min() < 0 or zeros > _MOST_SUBPIXEL_ZEROS:
        return None
    shares = b.pad(weights, [(0, 0), *spare, (0, 0)])
    shares = b.reshape(shares, [outputs, taps[0], block, taps[1], block, inputs])
    shares = b.transpose(b.reverse(shares, [1, 3]), (2, 4, 0, 1, 3, 5))
    shares = b.reshape(shares, [-1, *taps, inputs])
    y = b.conv(x, shares, bias and b.tile(bias, [block * block]), padding=pads.tolist())
    return _pad_or_crop(b, b.depth_to_space(y, block), (-crops).tolist())


def _transposed_operator(m: Match) -> str | None:
    is_plain = m.attrs["groups"] == 1 == max(m.attrs["dilations"])
    return {4: "TRANSPOSE_CONV", 5: "CONV_3D_TRANSPOSE"}.get(m.output.rank) if is_plain else None


@rules.kernel({ops.TransposedConv: _transposed_operator})
def transposed_convolution(m: TargetMatch) -> Replacement:
    """With padding that is neither SAME nor VALID, the whole output is computed, then cropped."""
    b, (x, weights, bias), pads, window = m.b, m.inputs, m.attrs["padding"], window_of(m)
    if padding := _transposed_padding(window, pads):
        sizes = [
            b.dim(x, axis) * stride + (extent - stride - sum(pair))
            for axis, (extent, stride, pair) in enumerate(
                zip(window.kernel, window.strides, pads), 1
            )
        ]
        shape = b.vector([b.dim(x, 0), *sizes, b.dim(weights, 0)])
        weights = weights if x.rank == 4 else b.move_axis(weights, 0, 3)
        inputs = [shape, weights, x, *[bias] * bool(bias)]
        return m.write(m.operator, *inputs, padding=padding, **stride_options(window.strides))
    grows = min(map(min, pads)) < 0
    whole = m.redo(x, weights, None if grows else bias, padding=((0, 0),) * len(pads))
    y = _pad_or_crop(b, whole, (-np.array(pads)).tolist())
    return y + bias if bias and grows else y


def _transposed_padding(window: Window, pads: Pads) -> str | None:
    """The name of a padding with which the forward convolution maps the output to the input."""
    axes = list(zip(window.kernel, window.strides, pads))
    if all(before == 0 and -stride < after <= 0 for _, stride, (before, after) in axes):
        return "VALID"
    is_same = all(
        0 <= sum(pair) + stride - size < stride and sum(pair) >= 0 and pair[0] == sum(pair) // 2
        for size, stride, pair in axes
    )
    return "SAME" if is_same else None


@rules.rule(ops.TransposedConv)
def as_convolution(m: Match) -> Replacement:
    """Without a kernel, the flipped weights slide over the input, spread out by the strides."""
    b, (x, weights, bias), window = m.b, m.inputs, window_of(m)
    pads = [
        (extent - 1 - before, extent - stride - after)
        for extent, stride, (before, after) in zip(
            window.extents, window.strides, m.attrs["padding"]
        )
    ]
    return b.conv(
        _pad_or_crop(b, _spread(b, x, window.strides), np.minimum(pads, 0).tolist()),
        b.reverse(weights, range(1, x.rank - 1)),
        bias,
        dilations=window.dilations,
        padding=np.maximum(pads, 0).tolist(),
        groups=m.attrs["groups"],
    )
