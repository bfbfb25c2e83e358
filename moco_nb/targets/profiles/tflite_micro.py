"""TFLite Micro with its reference kernels, as of October 2026.

It plans all memory before the first call and has no other kernels to fall back on, so whatever it
cannot run is refused.
"""

from __future__ import annotations

from moco_nb.targets import emulation
from moco_nb.targets.devices import integers, lookups, ranks
from moco_nb.targets.devices.islands import integer_forms
from moco_nb.targets.devices.micro import forms, narrow_dtypes, recurrence, signed_bytes
from moco_nb.targets.devices.micro.kernels import CUSTOM_OPERATORS, INTEGER, KERNELS
from moco_nb.targets.devices.micro.operators import fit_to_micro, trim_dense_layers, widen_blocks
from moco_nb.targets.devices.micro.screen import RUNTIME, refuse_open_inputs, screen
from moco_nb.targets.memory.passes import fit_arena, plan_memory
from moco_nb.targets.profile import Profile, Rewrites, workarounds
from moco_nb.targets.profiles.litert import PROFILE as LITERT
from moco_nb.targets.tflite.format import TFLITE

_SHARED_WITH_LITERT = "infinity_for_test", "softmax_of_masked_row", "nan_for_test"
"""Its float kernels are those that LiteRT runs outside XNNPACK."""
OPERATOR_FITTING = recurrence.lstm_batch_first, fit_to_micro
"""The final passes that its kernels need, as opposed to those that plan its memory."""

PROFILE = Profile(
    RUNTIME,
    "tflite_micro",
    TFLITE._replace(has_signatures=False),  # Only a file's first subgraph can be called.
    channels_last=True,
    kernels=KERNELS,
    custom_kernels=CUSTOM_OPERATORS,
    integer=integer_forms.with_curves(INTEGER),
    fast_forms={
        "lift_to_two_dimensions": "It has no 1-D kernels, and reshapes between layers cancel.",
        "scale_before_relu": "It has no batch normalisation kernel.",
        "integer_recurrence": "Its WHILE carries integers, and it has int16 kernels for a cell.",
        "look_up_curves": "A table is exact, and takes no multiplications.",
        "fused_lstm": "The one kernel needs half the arena of a loop.",
    },
    workarounds={name: LITERT.workarounds[name] for name in _SHARED_WITH_LITERT}
    | workarounds(
        "tflite-micro 0.dev20261023",
        extreme_of_infinities="REDUCE_MAX and REDUCE_MIN never give the infinity they start from.",
    ),
    rewrites=Rewrites(
        early=[widen_blocks, narrow_dtypes.int32_inputs],
        tuning=[lookups.gather_one_hot, integers.narrow_integers],
        late=[
            refuse_open_inputs,
            narrow_dtypes.float32_throughout,
            ranks.lower_ranks,
            *integer_forms.LATE,
        ],
        quantized=[
            narrow_dtypes.refuse_float64,
            signed_bytes.change_signs,
            *integer_forms.QUANTIZED,
        ],
        rules=[
            integer_forms.RULES,
            recurrence.rules,
            signed_bytes.rules,
            forms.rules,
            ranks.rules,
            *emulation.RULES,
        ],
        final=[*OPERATOR_FITTING, trim_dense_layers, plan_memory, fit_arena],
    ),
    keeps_memory=recurrence.has_kernel_with_memory,
    screen=screen,
    device_runner="micro",
)
