"""An imagined accelerator that reads TFLite files. This file is all that describes it."""

from moco_nb.targets.profiles.litert import PROFILE as LITERT

PROFILE = LITERT.restricted(
    "SmallNPU",
    without_operators={"HARD_SWISH", "TRANSPOSE_CONV", "GATHER_ND", "LOG_SOFTMAX", "CUMSUM"},
    without_dtypes={"int64", "int16"},
    max_rank=4,
)
