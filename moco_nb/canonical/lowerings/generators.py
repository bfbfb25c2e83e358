"""Counter-based random bits, which are an exact function of a key (Salmon et al. 2011).

Each 32-bit word is held in an int64, for which every target has the arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import Builder
from moco_nb.ir import Value

WORD = 2**32
_HALF_WORD = 2**16
_PHILOX_FACTORS, _PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_THREEFRY_PARITY, _THREEFRY_TURNS = 0x1BD11BDA, ((13, 15, 26, 6), (17, 29, 16, 24))


def words_of(b: Builder, x: Value) -> list[Value]:
    """The low and the high word of each element of a vector of integers, as 64 bits."""
    if x.dtype == "uint64":
        x = b.bitcast(x, "int64")
    pairs = ((n % WORD, n // WORD % WORD) for n in b.unstack(b.cast(x, "int64"), 0))
    return [word for pair in pairs for word in pair]


def joined_words(b: Builder, words: Value) -> Value:
    """The uint64 numbers that a vector of words makes, each with its low word first."""
    low, high = b.unstack(b.reshape(words, [-1, 2]), 1, 2)
    return b.bitcast(((high + WORD // 2) % WORD - WORD // 2) * WORD + low, "uint64")


def advanced(counter: Sequence[Value], steps: Value) -> list[Value]:
    """Adds to a number of several words, the lowest first."""
    words = []
    for word in counter:
        total = word + steps
        words.append(total % WORD)
        steps = total // WORD
    return words


def _wide_product(x: Value, factor: int) -> tuple[Value, Value]:
    """The low and the high word. The whole product would not fit an int64."""
    low, high = x * (factor % _HALF_WORD), x * (factor // _HALF_WORD)
    return (high % _HALF_WORD * _HALF_WORD + low) % WORD, (high + low // _HALF_WORD) // _HALF_WORD


def philox(b: Builder, counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Philox-4x32-10: four words for a counter of four and a key of two."""
    words = list(counter)
    for _ in range(10):
        (low_0, high_0), (low_1, high_1) = map(_wide_product, words[::2], _PHILOX_FACTORS)
        words = [
            b.bitwise_xor(b.bitwise_xor(high_1, words[1]), key[0]),
            low_1,
            b.bitwise_xor(b.bitwise_xor(high_0, words[3]), key[1]),
            low_0,
        ]
        key = [(word + step) % WORD for word, step in zip(key, _PHILOX_KEY_STEPS)]
    return words


def threefry(b: Builder, counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Threefry-2x32-20: two words for a counter of two and a key of two."""
    keys = [*key, b.bitwise_xor(b.bitwise_xor(*key), _THREEFRY_PARITY)]
    x, y = ((word + part) % WORD for word, part in zip(counter, key))
    for i in range(1, 6):
        for bits in _THREEFRY_TURNS[(i - 1) % 2]:
            x = (x + y) % WORD
            y = b.bitwise_xor(x, y * 2**bits % WORD + y // 2 ** (32 - bits))
        x, y = (x + keys[i % 3]) % WORD, (y + keys[(i + 1) % 3] + i) % WORD
    return [x, y]
