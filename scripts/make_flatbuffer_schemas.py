"""Distils the official generated TFLite and Circle modules into moco_nb/formats/*_schema.json.

Those modules take longer to import than a small model takes to convert.
"""

import ast
import json
import re
from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "moco_nb" / "formats"
SOURCES = {
    "tflite": ("TFL3", "ai_edge_litert", "schema_py_generated.py"),
    "circle": ("CIR0", "circle_schema", "v0_10/circle/*.py"),
}

# Generated Python says neither which enum a field holds nor which options an operator takes.
ENUM_OF_FIELD = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    "reduce_function": "ReduceWindowFunction",
    "comparison_direction": "StablehloComparisonDirection",
    "compare_type": "StablehloComparisonType",
    "algorithm": "RngAlgorithm",
    "builtin_code": "BuiltinOperator",
    "builtin_options_type": "BuiltinOptions",
    "builtin_options_2_type": "BuiltinOptions2",
    "details_type": "QuantizationDetails",
    "array_segments_type": "SparseIndexVector",
    "array_indices_type": "SparseIndexVector",
    "custom_options_format": "CustomOptionsFormat",
    "data_format": "DataFormat",
    "compression_type": "CompressionType",
    "DimensionMetadata.format": "DimensionType",
    "LSHProjectionOptions.type": "LSHProjectionType",
    "MirrorPadOptions.mode": "MirrorPadMode",
    "RoPEOptions.mode": "RoPEMode",
} | dict.fromkeys(
    [
        "Tensor.type",
        "VariantSubType.type",
        "quantized_bias_type",
        "in_data_type",
        "out_data_type",
        "output_type",
        "out_type",
        "idx_out_type",
        "key_dtype",
        "value_dtype",
    ],
    "TensorType",
)
IRREGULAR_OPTIONS = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "RandomOptions": "RANDOM_STANDARD_NORMAL RANDOM_UNIFORM MULTINOMIAL",
    "L2NormOptions": "L2_NORMALIZATION",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
}


def snake_case(name):
    return re.sub(r"(?<=.)(?=[A-Z])|(?<=Options)(?=2)", "_", name).lower()


def field_of(table, accessor, enums):
    """[name, slot, kind, default, enum] from the method that reads the field."""
    name, code = snake_case(accessor.name), ast.unparse(accessor)
    slot = (int(re.search(r"_tab\.Offset\((\d+)\)", code)[1]) - 4) // 2
    if scalar := re.search(r"_tab\.Get\(flatbuffers\.number_types\.(\w+)Flags", code):
        kind = scalar[1].lower()
    elif "_tab.String(" in code:
        kind = "string"
    elif "_tab.Union(" in code:
        kind = "union"
    else:
        kind = re.search(r"obj = (?:\w+\.)*(\w+)\(\)", code)[1]
    if "_tab.Vector(" in code:
        return [name, slot, f"[{kind}]", None, None]
    enum = ENUM_OF_FIELD.get(f"{table}.{name}") or ENUM_OF_FIELD.get(name)
    default = ast.literal_eval(accessor.body[-1].value)
    return [name, slot, kind, default, enum if enum in enums and scalar else None]


def describe(name):
    identifier, package, pattern = SOURCES[name]
    paths = sorted(Path(find_spec(package).origin).parent.glob(pattern))
    parts = [part for path in paths for part in ast.parse(path.read_bytes()).body]
    classes = {part.name: part.body for part in parts if isinstance(part, ast.ClassDef)}
    enums = {
        title: {line.targets[0].id: ast.literal_eval(line.value) for line in body}
        for title, body in sorted(classes.items())
        if all(isinstance(line, ast.Assign) for line in body)
    }
    tables = {}
    for title, body in sorted(classes.items()):
        methods = {line.name: line for line in body if isinstance(line, ast.FunctionDef)}
        if "Init" in methods:
            fields = {}
            for method in methods.values():
                if "_tab.Offset(" in (code := ast.unparse(method)):
                    fields.setdefault(re.search(r"_tab\.Offset\((\d+)\)", code)[1], method)
            tables[title] = [field_of(title, method, enums) for method in fields.values()]
    by_spelling = {title.lower(): title for title in tables}
    options = {
        op: by_spelling.get(op.replace("_", "").lower() + "options")
        for op in enums["BuiltinOperator"]
    } | {op: table for table, ops in IRREGULAR_OPTIONS.items() for op in ops.split()}
    options = {op: table for op, table in options.items() if table}
    return {"identifier": identifier, "enums": enums, "tables": tables, "options": options}


def text(description):
    """JSON with a line for each enum, table and operator, so that an update reads as a diff."""
    sections = [f'"identifier": {json.dumps(description["identifier"])}']
    for key in ("enums", "tables", "options"):
        rows = [f'"{name}": {json.dumps(row)}' for name, row in description[key].items()]
        sections.append(f'"{key}": {{\n' + ",\n".join(rows) + "\n}")
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    for name in SOURCES:
        (FOLDER / f"{name}_schema.json").write_text(text(describe(name)))
