"""Rewrites for LiteRT on a CPU, where the XNNPACK delegate runs all that it can take."""
