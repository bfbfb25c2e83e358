"""Runs a source and its conversion, compares them, and finds the node and the pass at fault."""

from moco_nb.verify.checking import compare, verify_result
from moco_nb.verify.report import Fault, Report

__all__ = ["Fault", "Report", "compare", "verify_result"]
