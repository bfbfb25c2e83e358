"""What the rules of one conversion know about its weights, across all signatures."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Constant, Graph, Node, Value
from moco_nb.ir.sharing import SMALL, ConstantPool

_LAYERS = {*ops_with(Trait.WEIGHTED), ops.MatMul}
_HIDE_USES = ops.If, ops.While, ops.Dequantize, ops.FakeQuant
"""One operand of these ops may reach several layers."""


class Weights:
    """Keeps rules from making a copy of a shared weight for each of its users.

    Folding a scale into a shared weight is free if every user folds the same one, as when two
    signatures have the same batch norm. No rule can foresee that. So rules fold, and report it to
    `may_replace`. If `freeze_copied` then finds copies, the passes start again without those folds.
    """

    def __init__(self, stored_as: str | None = None) -> None:
        self.stored_as = stored_as
        """The narrower float in which a later stage will store the weights, if there is one."""
        self.pool = ConstantPool()
        self.may_be_shared = True
        """False once it is known that no layer shares its weights."""
        self._frozen: set[Constant] = set()
        self._replacements: list[tuple[Constant, Constant]] = []

    def rule_out_sharing(self, graphs: Sequence[Graph]) -> None:
        """Clears `may_be_shared` if each layer's weights are unique in size or first element.

        That is so for most models, and far cheaper to find out than which weights are the same.
        """
        if all(graph.ops.isdisjoint(_HIDE_USES) for graph in graphs):
            large = [pair for pair in constant_operands(graphs) if pair[1].size > SMALL]
            uses = Counter(_glance(const) for _, const in large)
            weights = (w for node, w in large if node.op in _LAYERS and w is node.inputs[1].const)
            self.may_be_shared = any(uses[_glance(w)] > 1 for w in weights)

    def may_replace(self, old: Value, new: Value) -> bool:
        """Whether a node may read `new`, which a rule has computed from the weight `old`."""
        if not (self.may_be_shared and old.const and new.const) or old.const.size <= SMALL:
            return True
        self._replacements.append((old.const, new.const))
        return not self._frozen or self.pool.weight_key(old.const) not in self._frozen

    def freeze_copied(self, graphs: Sequence[Graph]) -> bool:
        """Freezes each weight of which these graphs hold several versions. Says if any is new."""
        if not self._replacements:
            return False
        key, origins = self.pool.weight_key, defaultdict[Constant, set[Constant]](set)
        for old, new in ((key(old), key(new)) for old, new in self._replacements):
            origins[new] |= {old} - {new}
        sizes = {const.size for pair in self._replacements for const in pair}
        needed = list({key(const) for _, const in constant_operands(graphs) if const.size in sizes})
        # A weight has a version for being read as it is, and one for each needed replacement.
        versions = Counter(needed)
        for weight in needed:
            needed += [origin for origin in origins[weight] if origin not in versions]
            versions.update(origins[weight])
        copied = {weight for weight, count in versions.items() if count > 1} - self._frozen
        self._frozen |= copied
        self._replacements.clear()
        return bool(copied)


def _glance(const: Constant) -> tuple[int, bytes]:
    """What a constant has in common with its copies and their transposes."""
    return const.size, b"" if const.steps else const.numpy().flat[:1].tobytes()


def constant_operands(graphs: Iterable[Graph]) -> list[tuple[Node, Constant]]:
    """Each read of a constant, in regions too, with the node that reads it."""
    nodes = (node for graph in graphs for node in graph.walk())
    return [(node, v.const) for node in nodes for v in node.inputs if v and v.const]


def weight_uses(pool: ConstantPool, graphs: Sequence[Graph]) -> Counter[Constant]:
    """The users of each `weight_key`, with those of its transposes and of its dequantised form."""
    uses: Counter[Constant] = Counter()
    for graph in graphs:
        uses.update(pool.weight_key(value.const) for value in graph.outputs if value.const)
        for node in graph.nodes:
            uses.update(weight_uses(pool, node.regions))
            is_expansion = node.op in (ops.Dequantize, ops.FakeQuant)
            count = graph.use_counts[node.output] if is_expansion else 1
            # A view that is yet to be folded is no user: the nodes that read it are.
            if not (node.op.is_view and node.output.const):
                uses.update({pool.weight_key(v.const): count for v in node.inputs if v and v.const})
    return uses
