"""Converts as a user would who accepts float32 in place of float64."""

import moco_nb as mn


def convert_allowing_float32(model, **keywords):
    """Takes the way out that a refusal of float64 offers."""
    try:
        return mn.convert(model, **keywords)
    except mn.Unsupported as refusal:
        if 'quantize="float32"' not in str(refusal):
            raise
        return mn.convert(model, **keywords, quantize="float32")
