"""Compositions of Canonical ops that several dialects lower to."""
