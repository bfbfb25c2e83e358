import numpy as np
import pytest

from tests.tf_ops.table import Fed, check, each, fed, ints, row

IMAGE, OPEN = fed(2, 5, 7, 3), fed(-2, -5, -7, 3)
FORMS = {}, {"align_corners": True}, {"half_pixel_centers": True}
KERNELS = "box triangle gaussian keyscubic mitchellcubic lanczos1 lanczos3 lanczos5"
CROPS = Fed([[0.1, 0.2, 0.8, 0.9], [0.9, 1.3, -0.2, 0.1], [0, 0, 1, 1]]), Fed([1, 0, 1])
WARPS = Fed([[1.7, 0.4, -3.1, -0.3, 1.9, -2.2, 0.01, 0.02], [-2.1, 0, 0.3, 0, 3.1, 0.2, 0, 0]])

RESAMPLING = [
    *[
        row(each("ResizeBilinear ResizeNearestNeighbor ResizeBicubic"), IMAGE, [8, 3], **form)
        for form in FORMS
    ],
    row(
        each("ResizeBilinear ResizeNearestNeighbor"), ints(1, 3, 4, 2, dtype="uint8", low=0), [5, 6]
    ),
    row(each("ResizeBilinear ResizeBicubic ResizeArea"), OPEN, Fed([3, 9])),
    *[row("ResizeArea", IMAGE, [1, 4], **form) for form in FORMS[:2]],
    *[
        row("ScaleAndTranslate", IMAGE, [8, 3], [1.6, 3 / 7], [0.0, 0.0], kernel_type=kernel)
        for kernel in KERNELS.split()
    ],
    row("ScaleAndTranslate", OPEN, [6, 5], Fed([1.3, 0.6]), Fed([2.0, -0.7]), antialias=False),
    row("ImageProjectiveTransformV2", IMAGE, WARPS, [6, 8], interpolation="NEAREST"),
    row("ResizeArea", fed(1, 1, 5, 2), [3, 12], align_corners=True),
    row("CropAndResize", OPEN, *CROPS, [3, 4], extrapolation_value=7.0),
    row("CropAndResize", IMAGE, *CROPS, [1, 3], method="nearest"),
    *[
        row(
            "ImageProjectiveTransformV3",
            IMAGE,
            WARPS,
            [6, 8],
            2.0,
            interpolation=how,
            fill_mode=mode,
        )
        for how, mode in (
            ("BILINEAR", "CONSTANT"),
            ("BILINEAR", "REFLECT"),
            ("BILINEAR", "WRAP"),
            ("NEAREST", "NEAREST"),
        )
    ],
    *[
        row(
            "ExtractGlimpseV2",
            IMAGE,
            [3, 4],
            Fed([[0.3, -0.9], [-1.2, 0.8]] if normalized else [[2.0, -3], [-1, 4]]),
            centered=centered,
            normalized=normalized,
            uniform_noise=False,
            noise="zero",
        )
        for centered in (False, True)
        for normalized in (False, True)
    ],
]

PIXELS = Fed(
    np.concatenate([IMAGE.array[0], [[[1, 1, 1], [0, 0, 0], [2, 2, 1]] * 2 + [[0, 1, 1]]]]),
    "float32",
)
COLOUR = [
    row("RGBToHSV", PIXELS),
    row("HSVToRGB", fed(9, 3, low=-0.2, high=1.2)),
    *[row("AdjustHue", PIXELS, Fed(delta)) for delta in (0.3, -0.8)],
    row("AdjustSaturation", PIXELS, 1.7),
    row("AdjustContrastv2", IMAGE, Fed(0.4)),
]

CORNERS = fed(12, 2, low=0, high=1).array
BOXES = Fed(np.concatenate([CORNERS, CORNERS + fed(12, 2, seed=1, low=0.5, high=1).array], 1))
SCORES = fed(12, low=-1, high=1)
DETECTIONS = fed(2, 12, 3, low=0, high=1)
SUPPRESSION = [
    row("DrawBoundingBoxes", fed(1, 9, 12, 3), Fed(BOXES.array[None] - 0.4)),
    row("DrawBoundingBoxesV2", fed(1, 9, 12, 1), Fed(BOXES.array[None] - 0.4), fed(3, 4)),
    row("NonMaxSuppression", BOXES, SCORES, 9, iou_threshold=0.3, sized=False),
    row(
        "NonMaxSuppressionV3",
        Fed(BOXES.array[:, [2, 1, 0, 3]]),
        SCORES,
        Fed(9),
        0.3,
        0.0,
        sized=False,
    ),
    row("NonMaxSuppressionV4", BOXES, SCORES, 9, 0.2, 0.0, pad_to_max_output_size=True),
    row("NonMaxSuppressionV5", BOXES, SCORES, 9, 0.3, -0.5, 0.0, sized=False),
    row("NonMaxSuppressionV5", BOXES, SCORES, 11, 0.3, -0.5, 0.4, pad_to_max_output_size=True),
    row("NonMaxSuppressionWithOverlaps", fed(12, 12), SCORES, 9, 1.0, -0.5, sized=False),
    row(
        "CombinedNonMaxSuppression",
        Fed(np.stack([BOXES.array, BOXES.array[::-1]])[:, :, None]),
        DETECTIONS,
        *(3, 12, 0.3, 0.4),
    ),
    row(
        "CombinedNonMaxSuppression",
        fed(2, 12, 3, 4, low=0, high=2),
        DETECTIONS,
        *(2, 9, 0.1, 0.2),
        pad_per_class=True,
        clip_boxes=False,
    ),
]


@pytest.mark.parametrize("case", RESAMPLING + COLOUR + SUPPRESSION)
def test_matches_tensorflow(case):
    check(case)
