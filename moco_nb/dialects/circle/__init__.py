"""The Circle dialect: `dialect` holds its ops, and `lower` takes them to Canonical."""

from moco_nb.dialects.circle.dialect import circle as circle
