"""Takes Canonical graphs to a runtime's operators and writes them, as its profile directs."""

from __future__ import annotations

from importlib import import_module

from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets.integer_notes import note_float_operators
from moco_nb.targets.missing_kernels import report_missing_kernels
from moco_nb.targets.profile import Profile

PROFILE_MODULES = {
    "tflite": "moco_nb.targets.profiles.litert",
    "circle": "moco_nb.targets.profiles.onert",
    "onnx": "moco_nb.targets.profiles.onnxruntime",
}
"""For each value of `to=`, the module that defines the profile. Only the one in use is imported."""


def profile_for(options: Options) -> Profile:
    """The profile of the runtime that a conversion with these options is for."""
    profile: Profile = import_module(PROFILE_MODULES[options.to]).PROFILE
    return profile


def final_passes(profile: Profile, options: Options) -> list[Pass]:
    """The format's passes, and then those that report on the graph that will be written."""
    checks = [] if profile.has_every_operator else [report_missing_kernels(profile)]
    return [
        *profile.format.passes(profile, options),
        *checks,
        note_float_operators(profile.integer),
    ]
