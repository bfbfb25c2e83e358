"""Finds where a difference starts: the first node, and the pass and the rule that changed it."""
