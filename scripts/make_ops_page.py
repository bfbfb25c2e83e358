"""Writes docs/ops.md from the registries."""

from pathlib import Path

from moco_nb.canonical import CANONICAL
from moco_nb.extensions import dialect

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
TITLES = {"tf": "TensorFlow", "onnx": "ONNX", "tfl": "TFLite", "circle": "Circle, beyond TFLite's"}
INTRODUCTION = """\
# Formats and ops

| Format | Read | Written |
|---|---|---|
| [TensorFlow](tensorflow.md): GraphDef, SavedModel, `.meta` with a checkpoint | yes | |
| [Keras](tensorflow.md) and live TensorFlow objects | with the `[tensorflow]` extra | |
| [ONNX](onnx.md) | yes | yes |
| [TFLite](tflite.md) | yes | yes |
| [Circle](circle.md) | yes | yes |

Every op below is lowered to Canonical, and from there reaches every target. A form that cannot be
converted exactly, such as a random draw, is refused; `mn.check(source, to=...)` says which and why.
`scripts/make_ops_page.py` writes this page from the registries."""


def section(title: str, families: dict[str, list[str]]) -> str:
    rows = [f"| {family} | {', '.join(names)} |" for family, names in sorted(families.items())]
    count = sum(map(len, families.values()))
    return "\n".join([f"## {title} ({count})", "", "| Family | Ops |", "|---|---|", *rows])


def page() -> str:
    sections = [INTRODUCTION]
    for name, title in TITLES.items():
        ops, families = dialect(name), {}
        for op in ops.supported():
            module = ops[op].lowering.function.__module__
            if module.startswith("moco_nb."):
                family = module.rpartition(".")[2].replace("_", " ")
                families.setdefault(family, []).append(op)
        sections.append(section(title, families))
    families = {}
    for name, op in sorted(CANONICAL.items()):
        families.setdefault(op.family, []).append(name)
    return "\n\n".join([*sections, section("Canonical", families)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
