"""What each StableHLO op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.stablehlo.lower import (  # noqa: F401
    control,
    elementwise,
    indexing,
    linear,
    movement,
    reductions,
)  # fmt: skip
