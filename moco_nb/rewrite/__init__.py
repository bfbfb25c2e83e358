"""Rewrite rules, the driver that applies them, and the record of what they did."""

from moco_nb.rewrite.driver import Decision, Log, Match, Replacement, Rewrite, Rule
from moco_nb.rewrite.history import History, PassRecord
from moco_nb.rewrite.passes import GraphPass, Pass, RulePass

__all__ = [
    "Decision",
    "GraphPass",
    "History",
    "Log",
    "Match",
    "Pass",
    "PassRecord",
    "Replacement",
    "Rewrite",
    "Rule",
    "RulePass",
]
