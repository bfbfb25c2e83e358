"""Random ops. A stateless one is an exact function of its seed, and is computed as that."""

from __future__ import annotations

import math
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings import distributions, generators
from moco_nb.canonical.lowerings.distributions import MANTISSA_BITS, seed_pair
from moco_nb.canonical.lowerings.operands import Types, flat
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import TensorType, Value, forwards

_SCRAMBLING_KEY = 0x3EC8F720, 0x02461E29
_PHILOX, _AUTOMATIC = 1, 3
_SMALLEST_FOR_LOGARITHM = 1e-7
tf.typed_only.add("_DropoutDraw")


@tf.op("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
@forwards(seed_pair)
def floats(b: Builder, shape: Value, *, op_name: str, dtype: str, **seeds: Any) -> Value:
    if op_name == "RandomUniform":
        return distributions.uniform(b, shape, dtype, seed_pair(**seeds))
    draw = distributions.truncated_normal if "Truncated" in op_name else Builder.random_normal
    return b.cast(draw(b, shape, seed_pair(**seeds)), dtype)


@tf.op("RandomUniformInt")
@forwards(seed_pair)
def integers(b: Builder, shape: Value, low: Value, high: Value, **seeds: Any) -> Value:
    return b.cast(distributions.integers(b, shape, low, high, seed_pair(**seeds)), low.dtype)


@tf.op("Multinomial")
@forwards(seed_pair)
def multinomial(b: Builder, logits: Value, count: Value, *, output_dtype: str, **seeds: Any) -> Any:
    drawn = distributions.from_logits(b, logits, b.size(count), seed_pair(**seeds))
    return b.cast(drawn, output_dtype)


@tf.op("RandomShuffle")
@forwards(seed_pair)
def shuffle(b: Builder, x: Value, **seeds: Any) -> Value:
    if not x.rank:
        return x
    return b.gather(x, distributions.permutation(b, b.dim(x, 0), seed_pair(**seeds)))


@tf.op("_DropoutDraw")
def dropout_draw(b: Builder, shape: Value, *, dtype: str, is_uniform: bool) -> Value:
    """The Clip states the range, so that the passes can remove a dropout that keeps everything."""
    reason = "it is the random draw of a dropout layer in training mode"
    way_out = (
        "Save the model for inference, or fix its training flag or keep probability with "
        "constants= (--const)."
    )
    drawn = b.refused(reason, TensorType(dtype, ()), way_out)
    if is_uniform:
        drawn = b.clip(drawn, 0, 1 - 2 ** -MANTISSA_BITS[dtype])
    return b.broadcast_to(drawn, shape)


def _key_and_counter(b: Builder, seed: Value) -> tuple[list[Value], list[Value]]:
    scrambling = [b.const(word, "int64") for word in _SCRAMBLING_KEY]
    mixed = generators.philox(b, generators.words_of(b, seed), scrambling)
    return mixed[:2], [b.const(0, "int64")] * 2 + mixed[2:]


@tf.op("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
def key_and_counter(b: Builder, seed: Value) -> list[Value]:
    both = (generators.joined_words(b, b.stack(words, 0)) for words in _key_and_counter(b, seed))
    return [*both, b.const(_PHILOX)]


tf.op("StatelessRandomGetAlg")(lambda b: b.const(_PHILOX))
_STATELESS = "StatelessRandomUniform", "StatelessRandomNormal", "StatelessRandomUniformInt"


@tf.op(*_STATELESS, *[f"{name}V2" for name in _STATELESS])
def stateless(b: Builder, shape: Value, *rest: Value, op_name: str, output_types: Types) -> Value:
    """The second version takes a key, a counter and an algorithm in place of the seed."""
    if (dtype := output_types[0].dtype) not in ("float32", "int32"):
        raise Unsupported(f"only its float32 and int32 numbers can be reproduced, not {dtype}")
    if not op_name.endswith("V2"):
        key, counter = _key_and_counter(b, rest[0])
    elif rest[2].item in (_PHILOX, _AUTOMATIC):
        key, counter = generators.words_of(b, rest[0]), generators.words_of(b, rest[1])
    else:
        raise Unsupported("its algorithm is not Philox")
    count = b.const(b.product(b.elements(shape)))
    counters = generators.advanced(counter, b.cast(b.range(0, (count + 3) // 4), "int64"))
    words = b.stack(generators.philox(b, counters, key), 1)
    if dtype == "int32":
        low, high = (b.cast(bound, "int64") for bound in rest[-2:])
        numbers = b.cast(low + words % (high - low), dtype)
    else:
        numbers = b.cast(words % 2**23, dtype) * 2.0**-23
    if "Normal" in op_name:  # This is the Box-Muller transform.
        first, second = b.unstack(b.reshape(numbers, [-1, 2]), 1, 2)
        radius = b.sqrt(b.log(b.maximum(first, _SMALLEST_FOR_LOGARITHM)) * -2)
        angle = second * (2 * math.pi)
        numbers = b.stack([b.sin(angle) * radius, b.cos(angle) * radius], 1)
    return b.reshape(b.slice_axis(flat(b, numbers), 0, 0, b.size(count)), shape)
