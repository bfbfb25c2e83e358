"""Converts the bundled model to digits.tflite in the current folder, and checks the file."""

from __future__ import annotations

import sys

from ai_edge_litert.interpreter import Interpreter

from moco_nb import examples
from moco_nb.errors import MocoError
from moco_nb.pipeline import convert


def main() -> int:
    """Gives the exit status: 0 if the file matches its source."""
    images, labels = examples.digits_samples()
    try:
        result = convert(examples.digits(), to="tflite")
        path = result.save("digits.tflite")
        report = result.verify(images)
    except MocoError as error:
        print(error, file=sys.stderr)
        return 1
    print(f"Wrote {path} ({result.nbytes:,} bytes).\n{report}")
    scores = Interpreter(str(path)).get_signature_runner()(images=images)["probabilities"]
    print(f"Accuracy on {len(labels)} held-out digits: {(scores.argmax(1) == labels).mean():.1%}")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
