"""Compares the boxes that two converted detectors find in photographs with their source's.

python -m scripts.check_detectors FIELD_SUITE PHOTO...
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

import moco_nb as mn
from tests.support import RUN

SURE = 0.5
"""The SSD's boxes below this score are guesses, whose order one step of rounding changes."""
LEAST_OVERLAP = 0.9
FACE_SETTINGS = {"min_size": 40.0, "thresholds": [0.6, 0.7, 0.7], "factor": 0.709}


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return float(shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared))


def check_ssd(path: Path, photo: Image.Image) -> bool:
    feed, is_right = [np.asarray(photo.resize((300, 300)))[None]], True
    boxes, classes, scores, _ = (x[0] for x in RUN["tflite"](path.read_bytes(), feed))
    wanted = [(box, kind) for box, kind, score in zip(boxes, classes, scores) if score >= SURE]
    for to in ("tflite", "onnx"):
        found, kinds, *_ = (x[0] for x in RUN[to](bytes(mn.convert(path, to=to)), feed))
        best = [
            max(overlap(box, b) * (k == kind) for b, k in zip(found, kinds)) for box, kind in wanted
        ]
        print(f"  SSD to {to}: {len(best)} boxes, least overlap {min(best, default=1):.3f}")
        is_right &= min(best, default=1) >= LEAST_OVERLAP
    return is_right


def check_mtcnn(path: Path, photo: Image.Image) -> bool:
    pixels, is_right = np.ascontiguousarray(np.asarray(photo, np.float32)[..., ::-1]), True
    graph = mn.load(path, inputs={"input": [None, None, 3]}, constants=FACE_SETTINGS)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        feeds = {f"{name}:0": x for name, x in (FACE_SETTINGS | {"input": pixels}).items()}
        wanted = session.run([f"{name}:0" for name in graph.output_names], feeds)
    for to in ("tflite", "onnx"):
        found = RUN[to](bytes(mn.convert(graph, to=to)), [pixels])
        pairs = [(a, b) for a, b in zip(found, wanted) if a.shape == b.shape]
        errors = [np.abs(a - b).max(initial=0) for a, b in pairs]
        error = max(errors) if len(pairs) == len(wanted) else np.inf
        print(f"  MTCNN to {to}: {len(wanted[0])} faces, largest error {error:.1e} pixels")
        is_right &= error < 0.01
    return is_right


def main() -> int:
    suite, results = Path(sys.argv[1]), []
    for name in sys.argv[2:]:
        print(Path(name).name)
        photo = Image.open(name).convert("RGB")
        results.append(check_ssd(next(suite.glob("*/detect.tflite")), photo))
        results.append(check_mtcnn(next(suite.glob("*/mtcnn.pb")), photo))
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
