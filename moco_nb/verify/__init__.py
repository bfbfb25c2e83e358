"""Runs a source and its conversion, compares them, and finds the node and the pass at fault.

`api` pairs the signatures of two models. For each pair, `check` calls on these:

- `inputs` reads the user's samples, or makes seeded ones;
- `running` runs each model in its own runtime;
- `judging` gives the verdict on each output;
- `locating` finds the node and the pass at fault;
- `report` holds what was found.
"""

from moco_nb.verify.api import compare, verify_result
from moco_nb.verify.report import Fault, Report

__all__ = ["Fault", "Report", "compare", "verify_result"]
