"""Bytes only: each file format, with no knowledge of what its ops mean."""
