"""The StableHLO dialect: `dialect` holds its ops, and `lower` takes them to Canonical."""

from moco_nb.dialects.stablehlo.dialect import stablehlo as stablehlo
