"""Runs a source, a result or a graph, and carries arrays between two of them."""
