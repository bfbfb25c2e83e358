"""The TFLite dialect: `dialect` holds its ops, and `lower` takes them to Canonical."""

from moco_nb.dialects.tfl.dialect import tfl as tfl
