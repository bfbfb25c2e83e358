"""The package's version, which the files that it writes also state."""

__version__ = "0.1.0"
