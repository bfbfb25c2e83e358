"""Recognises a loop that is exactly an LSTM or GRU, by what it computes and not by its names.

So it does not matter which Keras, or which TF1 cell, wrote the loop, nor how the gates are packed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import permutations, product
from typing import Any, TypeAlias

from moco_nb.canonical import END, Builder, ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Graph, Node, Op, Value
from moco_nb.ir.inference import elements_of

Affine: TypeAlias = dict[Value | None, Any]
"""A sum: for each operand its weights [units, features], or None if it is added as it is. Under
the key None is the bias."""
Polynomial: TypeAlias = dict[frozenset[Value], float]
"""A sum of products of distinct factors, each with its coefficient."""

_MOST_STEPS = 2000
_LARGEST_CELL = 300


class _NoMatch(Exception):
    """Raised as soon as the loop turns out not to be an LSTM or a GRU."""


def _expect(condition: Any) -> None:
    if not condition:
        raise _NoMatch


class _Region:
    """Reads a region's values as formulas."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._b, self._steps = graph, Builder(), 0

    def source(self, value: Value) -> Value:
        """Follows a value back through the ops that leave it unchanged."""
        while node := self.graph.producers.get(value):
            is_same = node.op is ops.Reshape and node.inputs[0].type == value.type
            if node.op is not ops.Identity and not is_same:
                break
            value = node.inputs[0]
        return value

    def producer(self, value: Value, *wanted: Op) -> Node | None:
        """The node that makes a value, if it is one of these ops. It also bounds the search."""
        self._steps += 1
        _expect(self._steps < _MOST_STEPS)
        node = self.graph.producers.get(self.source(value))
        return node if node and node.op in wanted else None

    def operands(self, value: Value, op: Op) -> list[Value]:
        """The operands of the node that makes a value, which must be of this op."""
        if not (node := self.producer(value, op)):
            raise _NoMatch
        return [self.source(operand) for operand in node.inputs]

    def polynomial(self, value: Value) -> Polynomial:
        """Multiplies out the additions, subtractions and products that make a value."""
        if value.const:
            return {frozenset(): float(value.item)}
        if not (node := self.producer(value, ops.Add, ops.Sub, ops.Mul)):
            return {frozenset([self.source(value)]): 1}
        _expect(all(not x.const or x.const.size == 1 for x in node.inputs))
        left, right = map(self.polynomial, node.inputs)
        if node.op is ops.Mul:
            pairs = list(product(left, right))
            _expect(len(pairs) < 8 and all(x.isdisjoint(y) for x, y in pairs))
            terms = [(x | y, left[x] * right[y]) for x, y in pairs]
        else:
            sign = -1 if node.op is ops.Sub else 1
            terms = [*left.items(), *((factors, sign * n) for factors, n in right.items())]
        total: Polynomial = {}
        for factors, coefficient in terms:
            total[factors] = total.get(factors, 0) + coefficient
        return total

    def gate(self, value: Value, activation: Op) -> Affine:
        """The sum to which this activation was applied to give `value`."""
        columns = self._columns(value, lambda whole: self.gate(whole, activation))
        return columns or self.affine(self.operands(value, activation)[0])

    def affine(self, value: Value) -> Affine:
        """Reads a value as a sum of matrix products and a bias."""
        b, value = self._b, self.source(value)
        if node := self.producer(value, ops.Add):
            total: Affine = {}
            for x in node.inputs:
                if x.const:
                    _expect(x.rank < 2 or x.shape[:-1] == (1,))
                    terms: Affine = {None: b.broadcast_to(b.reshape(x, [-1]), b.dims(value)[1:])}
                else:
                    _expect(x.shape[1:] == value.shape[1:])
                    terms = self.affine(x)
                for key, weights in terms.items():
                    _expect(key not in total or (weights and total[key]))
                    total[key] = b.add(total[key], weights) if key in total else weights
            return total
        if node := self.producer(value, ops.MatMul):
            x, matrix = node.inputs
            _expect(matrix.const and x.rank == matrix.rank == 2 and not node.attrs["transpose_x"])
            weights = matrix if node.attrs["transpose_y"] else b.transpose(matrix, (1, 0))
            joined = self.producer(x, ops.Concat)
            parts = list(map(self.source, joined.inputs if joined else [x]))
            _expect(len(set(parts)) == len(parts) and (not joined or joined.attrs["axis"] == 1))
            return dict(zip(parts, b.split(weights, 1, [part.static_dim(1) for part in parts])))
        return self._columns(value, self.affine) or {value: None}

    def _columns(self, value: Value, read: Callable[[Value], Affine]) -> Affine | None:
        """If `value` is some columns of another, gives those rows of the other's weights."""
        if not (node := self.producer(value, ops.Split, ops.Slice)):
            return None
        if node.op is ops.Split:
            _expect(node.attrs["axis"] == 1)
            start = sum(node.attrs["sizes"][: node.outputs.index(self.source(value))])
        else:
            (first_row, start), (end_row, _) = node.inputs[1].ints, node.inputs[2].ints
            _expect(node.attrs["steps"] == (1, 1) and first_row == 0 <= start)
            _expect(end_row >= END or value.shape[0] == node.inputs[0].shape[0])
        whole, end = read(node.inputs[0]), start + value.static_dim(1)
        _expect(all(whole.values()))
        return {key: self._b.slice_axis(rows, 0, start, end) for key, rows in whole.items()}


class _Loop:
    """A While that steps through one sequence, from its first element to its last."""

    def __init__(self, b: Builder, node: Node) -> None:
        self.b, self.node = b, node
        test, body = node.regions
        _expect(len(body.nodes) < _LARGEST_CELL and len(test.nodes) < _LARGEST_CELL)
        self.body, self.outer = _Region(body), dict(zip(body.inputs, node.inputs))
        self.next = {old: self.body.source(new) for old, new in zip(body.inputs, body.outputs)}
        self.counters = [state for state in self.next if self._counts(state)]
        reads = [n for n in body.nodes if n.op is ops.Gather and n.attrs["axis"] == 0]
        _expect(len(reads) == 1)
        self.x_t = reads[0].output
        sequence, time = self.body.operands(self.x_t, ops.Gather)
        _expect(time in self.counters and sequence in self.outer and sequence not in self.next)
        self.x = self.outer[sequence]
        _expect(self.x.rank == 3)
        self.states = [state for state in self.next if state.rank == 2]
        _expect(all(self.outer[state].shape[0] == self.x.shape[1] for state in self.states))
        _expect(any(self._limits(_Region(test), test.outputs[0])))

    def _counts(self, state: Value) -> bool:
        """Whether a piece of state counts the turns from zero."""
        start = self.outer[state]
        if state.dtype not in ("int32", "int64") or state.shape or not start.const or start.item:
            return False
        return self.body.polynomial(self.next[state]) == {frozenset([state]): 1, frozenset(): 1}

    def _limits(self, test: _Region, condition: Value) -> list[bool]:
        """For each `counter < limit` in the condition, whether it ends with the sequence.

        None of them may stop the loop any earlier.
        """
        if both := test.producer(condition, ops.And):
            return [is_end for part in both.inputs for is_end in self._limits(test, part)]
        counter, limit = test.operands(condition, ops.Less)
        inputs = dict(zip(test.graph.inputs, self.body.graph.inputs))
        _expect(inputs.get(counter) in self.counters and inputs.get(limit) not in self.next)
        count, length = elements_of(limit).item(), self.x.shape[0]
        _expect(count == length or (limit.const and isinstance(length, int) and count > length))
        return [count == length]

    def _packed(self, gates: list[Affine], operand: Value | None) -> Value:
        """The gates' weights for one operand, or their biases, one below the other."""
        units = self.states[0].static_dim(1)
        zeros = self.b.fill([units], 0, self.x.dtype)
        parts = [gate.get(operand, None if operand else zeros) for gate in gates]
        _expect(all(part and part.shape[0] == units for part in parts))
        return self.b.concat(parts, 0)  # type: ignore[arg-type]

    def _reads_only(self, gates: list[Affine], *operands: Value) -> None:
        _expect(all(gate.keys() <= {None, *operands} for gate in gates))

    def _factors(self, factors: frozenset[Value], first: Op) -> list[Value]:
        """Orders two factors so that the one made by the op `first` comes first."""
        _expect(len(factors) == 2)
        return sorted(factors, key=lambda factor: not self.body.producer(factor, first))

    def lstm(self, h: Value, c: Value) -> list[Value]:
        """Emits an LSTM, if the body computes one with these two states."""
        body, cell = self.body, self.body.polynomial(self.next[c])
        _expect(list(cell.values()) == [1, 1])
        kept, added = sorted(cell, key=lambda factors: c not in factors)
        _expect(c in kept and len(kept) == 2)
        (forget,), (new, write) = kept - {c}, self._factors(added, ops.Tanh)
        shown, read = self._factors(frozenset(body.operands(self.next[h], ops.Mul)), ops.Tanh)
        _expect(body.operands(shown, ops.Tanh) == [self.next[c]])
        activations = ops.Sigmoid, ops.Sigmoid, ops.Tanh, ops.Sigmoid
        gates = list(map(body.gate, (write, forget, new, read), activations))
        self._reads_only(gates, self.x_t, h)
        weights = [self._packed(gates, operand) for operand in (self.x_t, h, None)]
        sequence, *last = self.b.lstm(self.x, self.outer[h], self.outer[c], *weights)
        return self._results(sequence, dict(zip((h, c), last)))

    def gru(self, h: Value) -> list[Value]:
        """Emits a GRU, if the body computes one with this state."""
        body, mix = self.body, self.body.polynomial(self.next[h])
        uses = Counter(factor for factors in mix for factor in factors)
        _expect(len(uses) == 3 and h in uses)
        new, keep = self._factors(frozenset(uses) - {h}, ops.Tanh)
        _expect(mix == {frozenset([keep, h]): 1, frozenset([new]): 1, frozenset([keep, new]): -1})
        candidate = body.gate(new, ops.Tanh)
        others = [key for key in candidate if key and key is not self.x_t]
        _expect(len(others) == 1)
        weights = candidate.pop(others[0])
        factors = frozenset(body.operands(others[0], ops.Mul))
        if reset_after := weights is None:
            reset, recalled = self._factors(factors, ops.Sigmoid)
            recall = body.affine(recalled)
        else:
            _expect(h in factors and len(factors) == 2)
            (reset,), recall = factors - {h}, {h: weights}
        gates = [body.gate(keep, ops.Sigmoid), body.gate(reset, ops.Sigmoid)]
        self._reads_only(gates, self.x_t, h)
        self._reads_only([recall], h)
        w, w_bias = (self._packed([*gates, candidate], operand) for operand in (self.x_t, None))
        r, r_bias = self._packed([*gates, recall], h), self._packed([{}, {}, recall], None)
        operands = self.x, self.outer[h], w, r, w_bias, r_bias
        sequence, last = self.b.gru(*operands, reset_after=reset_after)
        return self._results(sequence, {h: last})

    def _results(self, sequence: Value, last: dict[Value, Value]) -> list[Value]:
        """The loop's outputs. Beside the cell's state there may be counters and a list of h."""
        h, results = next(iter(last)), []
        for state in self.next:
            if state in self.counters:
                results.append(self.b.cast(self.b.const(self.b.dim(self.x, 0)), state.dtype))
            else:
                results.append(last.get(state) or self._written(state, h, sequence, last[h]))
        return results

    def _written(self, items: Value, h: Value, sequence: Value, last: Value) -> Value:
        """The last value of a list to which every turn writes h, in its own or the only place."""
        body = self.body
        target, block, begin = body.operands(self.next[items], ops.UpdateSlice)
        _expect(target is items and body.operands(block, ops.Unsqueeze) == [self.next[h]])
        _expect(self.outer[items].shape[1:] == sequence.shape[1:] == block.shape[1:])
        if begin.const:
            _expect(items.shape[0] == 1 and not any(begin.ints) and self.x.shape[0] != 0)
            return self.b.unsqueeze(last, [0])
        time, *zeros = body.operands(begin, ops.Concat)
        _expect(body.operands(time, ops.Unsqueeze)[0] in self.counters)
        _expect(items.shape[0] == sequence.shape[0] and not any(zero.item for zero in zeros))
        return sequence


def as_recurrent_layer(b: Builder, node: Node) -> list[Value] | None:
    """The outputs of a Canonical While, computed by an LSTM or GRU instead, if it is one."""
    try:
        loop = _Loop(b, node)
        if len(loop.states) == 1:
            return loop.gru(*loop.states)
        _expect(len(loop.states) == 2)
        for h, c in permutations(loop.states):
            if loop.body.producer(loop.next[h], ops.Mul):
                return loop.lstm(h, c)
    except (_NoMatch, Unsupported):
        pass
    return None
