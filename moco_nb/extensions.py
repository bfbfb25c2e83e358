"""Lowerings and rewrite rules that users add, from a cell or a script."""
