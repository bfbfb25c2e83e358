"""The passes for XNNPACK, and the reason for each rewrite that a profile can list."""

from __future__ import annotations

from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets.legalizer import TargetPass
from moco_nb.targets.profile import Profile, Rewrites
from moco_nb.targets.xnnpack import delegation, depthwise, integer_products

FAST_FORMS = {
    "subpixel_convolution": "XNNPACK runs it 2 to 3 times as fast as TRANSPOSE_CONV.",
    "split_depthwise": "XNNPACK's depthwise kernels stop at 25 taps.",
    "exact_hybrid_product": "XNNPACK has no int32 product, but its hybrid kernel is one.",
    "concat_for_pack": "XNNPACK takes CONCATENATION and SPLIT, but not PACK and UNPACK.",
}


def _tune(profile: Profile, options: Options) -> Pass:
    description = "Steers round the sizes at which XNNPACK's kernels are slow."
    return TargetPass("tune_for_xnnpack", description, [depthwise.rules], profile, options)


def _stay_inside(profile: Profile, options: Options) -> Pass:
    description = "Picks forms that the XNNPACK delegate takes."
    rules = [delegation.rules, integer_products.rules]
    return TargetPass("stay_in_xnnpack", description, rules, profile, options)


REWRITES = Rewrites(late=[_tune], quantized=[_stay_inside])
