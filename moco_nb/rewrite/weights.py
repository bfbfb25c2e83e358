"""What the rules of one conversion know about its weights, across all signatures."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from moco_nb.ir import Constant, Graph, Value
from moco_nb.ir.sharing import SMALL, ConstantPool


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
        self._frozen: set[Constant] = set()
        self._replacements: list[tuple[Constant, Constant]] = []

    def may_replace(self, old: Value, new: Value) -> bool:
        """Whether a node may read `new`, which a rule has computed from the weight `old`."""
        if not old.const or not new.const or old.const.size <= SMALL:
            return True
        self._replacements.append((old.const, new.const))
        return not self._frozen or self.pool.weight_key(old.const) not in self._frozen

    def freeze_copied(self, graphs: Iterable[Graph]) -> bool:
        """Freezes each weight of which these graphs hold several versions. Says if any is new."""
        key, origins = self.pool.weight_key, defaultdict[Constant, set[Constant]](set)
        for old, new in self._replacements:
            origins[key(new)] |= {key(old)} - {key(new)}
        sizes = {const.size for pair in self._replacements for const in pair}
        operands = {v for graph in graphs for node in graph.walk() for v in node.inputs if v}
        needed = list({key(v.const) for v in operands if v.const and v.const.size in sizes})
        versions = Counter(needed)
        for weight in needed:
            needed += [origin for origin in origins[weight] if origin not in versions]
            versions.update(origins[weight])
        copied = {weight for weight, count in versions.items() if count > 1} - self._frozen
        self._frozen |= copied
        self._replacements.clear()
        return bool(copied)
