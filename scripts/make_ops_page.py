"""Writes docs/ops.md from the registries."""

from pathlib import Path

from moco_nb.canonical import CANONICAL, Trait
from moco_nb.extensions import dialect

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
TITLES = {
    "tf": "TensorFlow",
    "aten": "PyTorch",
    "onnx": "ONNX",
    "tfl": "TFLite",
    "stablehlo": "StableHLO",
    "circle": "Circle, beyond TFLite's",
}
SHARED_FAMILIES = {
    "operands": "movement",
    "elimination": "linear",
    "lower": "layers",
    "resize": "images",
}
"""The families of the lowerings that dialects share, by the modules that they are in."""
OUR_OWN = {("aten", "write_back"), ("aten", "running_stats"), ("tf", "_AppendRows")}
"""We add these nodes. They are not the framework's ops."""
INTRODUCTION = """\
# Formats and ops

| Format | Read | Written |
|---|---|---|
| [TensorFlow](tensorflow.md): GraphDef, SavedModel, `.meta` with a checkpoint | yes | |
| [Keras](tensorflow.md) and live TensorFlow objects | with the `[tensorflow]` extra | |
| [PyTorch](pytorch.md): `.pt2` | yes | |
| [PyTorch](pytorch.md): modules and exported programs | with the `[torch]` extra | |
| [JAX](jax.md) and StableHLO | with the `[jax]` extra | |
| [ONNX](onnx.md) | yes | yes |
| [TFLite](tflite.md) | yes | yes |
| [Circle](circle.md) | yes | yes |

Every op below is lowered to Canonical, and from there reaches every target. A form that cannot be
converted exactly is refused; `mn.check(source, to=...)` says which and why.
So is a node with an attribute that its lowering does not read, unless that is known to be harmless.
`scripts/make_ops_page.py` writes this page from the registries."""
CANONICAL_INTRODUCTION = """\
Each op is declared once, and the builder and the verifier check every node against that. The same
text is in `help(mn.ops.Conv)`. An operand with `?` may be `None`, one with `*` may repeat, and the
attributes follow a `*`. The operands with no kind of their own share one dtype, of the kind in the
table; `ordered` is the numbers and bool, `bits` the integers and bool, and `real` the numbers that
are not complex. A composite is decomposed where a target has no kernel."""


def section(title: str, families: dict[str, list[str]]) -> str:
    rows = [[family, ", ".join(names)] for family, names in sorted(families.items())]
    return f"## {title} ({sum(map(len, families.values()))})\n\n{table('Family | Ops', rows)}"


def table(header: str, rows: list[list[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows]
    rule = "|---" * (header.count("|") + 1) + "|"
    return "\n".join([f"| {header} |", rule, *[f"| {line} |" for line in lines]])


def canonical_sections() -> list[str]:
    families = {}
    for _, op in sorted(CANONICAL.items()):
        traits = ", ".join(filter(None, [op.trait_names, op.decompose and "composite"]))
        declared = op.declaration
        row = [f"`{declared.text}`", declared.dtypes, traits, op.description]
        families.setdefault(op.family, []).append(row)
    sections = [f"## Canonical ({len(CANONICAL)})", CANONICAL_INTRODUCTION]
    for family, rows in sorted(families.items()):
        sections += [f"### {family.capitalize()}", table("Op | Dtypes | Traits | Meaning", rows)]
    traits = [[trait.name.lower().replace("_", " "), trait.value] for trait in Trait]
    return [*sections, "### Traits", table("Trait | Meaning", traits)]


def page() -> str:
    sections = [INTRODUCTION]
    for name, title in TITLES.items():
        ops, families = dialect(name), {}
        for op in ops.supported():
            module = ops[op].lowering.function.__module__
            if module.startswith("moco_nb.") and (name, op) not in OUR_OWN:
                family = module.rpartition(".")[2]
                family = SHARED_FAMILIES.get(family, family).replace("_", " ")
                families.setdefault(family, []).append(op)
        sections.append(section(title, families))
    return "\n\n".join([*sections, *canonical_sections()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
