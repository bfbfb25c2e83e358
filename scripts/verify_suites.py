"""Converts each case of the public model suites, and asks verify() what it thinks of the result.

The conversions are known to be right, so a verdict of "differs" or "failed" is either a false
alarm or a fault that the suite's own single input misses. The exit status is 1 if there is any.
"""

import argparse
import json
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import moco_nb as mn
from tests.narrowing import convert_allowing_float32


def fixed_value(spec: dict[str, Any]) -> np.ndarray:
    value = np.array(spec["value"], spec["dtype"])
    return value.reshape(spec["shape"]) if value.size > 1 else np.full(spec["shape"], value.flat[0])


def converted(path: Path, case: dict[str, Any], to: str) -> mn.Result:
    """Converts with the options in the case's manifest, and narrows float64 where that is asked."""
    specs = case["inputs"]
    options = {"to": to} | ({"quantize": case["quantize"]} if case.get("quantize") else {})
    if constants := {name: fixed_value(spec) for name, spec in specs.items() if "value" in spec}:
        options["constants"] = constants
    if case["format"] in ("graphdef", "pbtxt"):
        options["inputs"] = {name: specs[name]["shape"] for name in specs if name not in constants}
        options["outputs"] = case["outputs"]
    return convert_allowing_float32(path, **options)


def judged(path: Path, case: dict[str, Any], to: str) -> tuple[str, str]:
    """The verdict on one case, or why there is none, with the details."""
    try:
        result = converted(path, case, to)
    except mn.MocoError as refusal:
        return "not converted", str(refusal)
    try:
        report = result.verify(timeout=30)  # One source loops forever on some random inputs.
    except mn.UsageError as error:
        return "needs samples", str(error)
    details = [
        f"{row.output}: {row.detail or row.error}"
        for row in report.outputs
        if row.verdict != "match"
    ]
    cause = [report.fault.explanation] if report.fault else []
    return report.verdict, "; ".join([*details[:2], *cause])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds suites/, each with a MANIFEST.json")
    parser.add_argument("--to", default="tflite")
    parser.add_argument("--only", nargs="+", default=[""], help="cases with such text in the path")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    total: Counter[str] = Counter()
    for manifest in sorted(arguments.folder.glob("suites/*/MANIFEST.json")):
        suite, counts = manifest.parent, Counter[str]()
        for case in json.loads(manifest.read_text()) if (suite / "expected").is_dir() else []:
            name = f"{suite.name}/{case['path']}"
            if any(text in name for text in arguments.only):
                verdict, details = judged(suite / case["path"], case, arguments.to)
                counts[verdict] += 1
                if verdict != "match":
                    print(f"{verdict:13} {name}: {details[:240]}", flush=True)
        if counts:
            print(f"{suite.name}: {dict(counts.most_common())}", flush=True)
        total += counts
    print(f"All: {dict(total.most_common())}")
    return int(not total or bool(total["differs"] or total["failed"]))


if __name__ == "__main__":
    sys.exit(main())
