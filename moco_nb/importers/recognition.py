"""Tells a file's format from its content, and names the usual files that cannot be read."""

from __future__ import annotations

import re
from pathlib import Path

from moco_nb import collector
from moco_nb.errors import InvalidModel
from moco_nb.formats.tensorflow import TABLE_MAGIC
from moco_nb.formats.wire import delimited_fields
from moco_nb.ir.provenance import Source

_ONNX_GRAPH_FIELD = 7
_PT2 = "moco_nb.formats.pt2"
_START = rb"(?:\xef\xbb\xbf)?(?:\s|(?:#|//|;)[^\n]*+)*+"
"""What may come before a text's first word: a byte order mark, space and comments."""
_ONNX_TEXTS = {
    "onnxtxt": rb"<\s*(ir_version|opset_import|producer_name|domain|doc_string)\s*:",
    "textproto": rb"(ir_version|producer_name|opset_import|graph)\s*[:{]",
    "json": rb'\{\s*"(ir_version|irVersion|opset_import|opsetImport|graph)"',
}
_TENSORFLOW_TEXT = (
    rb"(node|library|versions?|meta_info_def|graph_def|saved_model_\w+|meta_graphs)\s*[{:<]"
)
_TO_ONNX = "export the model to ONNX first"
_BINARY_KINDS = {
    rb"\x1f\x8b": "is a gzip archive; unpack it first",
    rb"BZh\d|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!": "is a compressed archive; unpack it first",
    rb".{257}ustar": "is a tar archive; unpack it first",
    rb"\x80[\x02-\x05]": f"is a Python pickle; {_TO_ONNX}",
    rb'.{4}\0{4}\{\s*["}]': (
        "is a safetensors file, which holds weights but no graph; load them into their PyTorch "
        "module, and pass that with example="
    ),
    rb"GGUF": "is a GGUF file, which holds weights but no graph; convert the original model",
    rb"\x93NUMPY": "is a numpy array, not a model",
    rb"\x89PNG|\xff\xd8\xff": "is a picture, not a model",
    rb".{4}ORTM": "is in onnxruntime's own format; convert the ONNX file that it was made from",
    rb".{4}ET\d\d": "is an ExecuTorch program; convert the .pt2 file that it was made from",
    rb"LITERTLM": "is a LiteRT-LM bundle; take the TFLite file out of it first",
}
_TEXT_KINDS = {
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"(?i:<!doctype html|<html)": "is a web page, not a model; download the raw file",
    rb"\[(net|network)\]": f"is a Darknet configuration; {_TO_ONNX}",
    rb"\[(onecc|one-[\w-]+|Environment|backend)\]": (
        "is a onecc configuration; run it with `moco-nb convert -C FILE`"
    ),
    rb"\[[\w .-]+\]\s*\n": "is a configuration file, not a model",
    rb'\{.*"weightsManifest"|\{\s*"(format|modelTopology)"': (
        "is a TensorFlow.js model; convert the Keras model or SavedModel that it was made from"
    ),
    rb"[{\[]": "is JSON, but not an ONNX model; give the file that holds the graph and the weights",
    rb"<\?xml.*<net\b": "is an OpenVINO model; convert the model that it was made from",
    rb"7767517": "is an ncnn model; convert the model that it was made from",
    rb'name\s*:\s*".*\blayers?\s*\{': f"is a Caffe network; {_TO_ONNX}",
    rb"": "is text, but not a GraphDef, an ONNX model or a StableHLO module",
}
_PROTOBUF_STARTS = b"\x08\x0a\x12\x18\x1a\x22\x28\x2a\x32\x3a\x42\x72"
"""The tags of the fields with which a GraphDef, a SavedModel or an ONNX model can begin."""


def recognise(data: memoryview, path: Path | None = None) -> Source:
    """The source with its importer. The content decides the format, never the name."""
    head = bytes(data[:1024])
    if head[4:8] in (b"TFL3", b"CIR0"):
        return Source("tflite", data, path)
    if head.startswith(b"PK\x03\x04"):
        return Source(
            "pytorch" if collector.imported(_PT2).is_from_pytorch(data) else "keras", data, path
        )
    if head.startswith((b"\x89HDF", b"ML\xefR")):
        return Source("jax" if head.startswith(b"ML") else "keras", data, path)
    source = Source("onnx" if _is_onnx(data) else "tensorflow", data, path)
    if not re.search(rb"[\0-\x08\x0e-\x1f]", head):
        return _text_source(source, data)
    if bytes(data[-8:]) == TABLE_MAGIC:
        way_out = "load the .meta file or the SavedModel"
        raise InvalidModel(f"{source.label} is a checkpoint's index; {way_out}.")
    if head[0] not in _PROTOBUF_STARTS or head[257:262] == b"ustar" or head[4:9] == b"\0\0\0\0{":
        kinds = (text for start, text in _BINARY_KINDS.items() if re.match(start, head, re.DOTALL))
        unknown = "is not in a format that can be read, or its start is damaged"
        raise InvalidModel(f"{source.label} {next(kinds, unknown)}.")
    return source


def _text_source(source: Source, data: memoryview) -> Source:
    start = re.match(_START, data)
    assert start
    if not (text := bytes(data[start.end() :][:4096])):
        raise InvalidModel(f"{source.label} is empty.")
    if re.match(_TENSORFLOW_TEXT, text):
        return Source("tensorflow", data, source.path)
    if re.match(rb"module\b|func\.func ", text):
        return Source("jax", data, source.path)
    for form, pattern in _ONNX_TEXTS.items():
        if re.match(pattern, text):
            return Source("onnx", _onnx_from_text(source, form), source.path)
    kinds = (kind for pattern, kind in _TEXT_KINDS.items() if re.match(pattern, text, re.DOTALL))
    raise InvalidModel(f"{source.label} {next(kinds)}.")


def _onnx_from_text(source: Source, form: str) -> memoryview:
    from google.protobuf import json_format, text_format
    from onnx import ModelProto, parser

    assert source.data is not None
    try:
        text = str(source.data, "utf-8-sig")
        parse = json_format.Parse if form == "json" else text_format.Parse
        model = parser.parse_model(text) if form == "onnxtxt" else parse(text, ModelProto())
    except (parser.ParseError, json_format.Error, text_format.Error, ValueError) as error:
        reason = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        raise InvalidModel(f"{source.label} is ONNX text that does not parse: {reason}") from None
    return memoryview(model.SerializeToString())


def _is_onnx(data: memoryview) -> bool:
    """A ModelProto has a number in field 1, as a SavedModel does, but its graph is in field 7."""
    try:
        for number, *_ in delimited_fields(data):
            if number in (1, _ONNX_GRAPH_FIELD):
                return number == _ONNX_GRAPH_FIELD
    except InvalidModel:
        # The file is cut short, so go by field 1, which in a SavedModel is always 1.
        return data[0] == 0x08 and bytes(data[1:2]) > b"\x01"
    return False
