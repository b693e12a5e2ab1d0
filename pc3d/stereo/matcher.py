"""The entry point of matching: validate a pair, select its disparity range, and run a matcher."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.stereo.disparity import Match
from pc3d.stereo.io.images import AnyImage, StereoPair
from pc3d.stereo.matching import sgm
from pc3d.stereo.matching.coarse_match import CoarseMatch, select_confident_disparities, select_disparity_range
from pc3d.stereo.matching.validation import align_rows, check_depth_order, check_image_order

# A matcher takes a pair and the disparity range to search.
Matcher = Callable[[StereoPair, range], Match]
MATCHERS: dict[str, Matcher] = {
    "sgm": sgm.match_sgm,
    "sgm-fast": sgm.match_sgm_fast,
    "slanted-plane": sgm.match_slanted_plane,
}


def match(
    left: AnyImage | StereoPair,
    right: AnyImage | None,
    matcher: AnyPath | Matcher = "sgm",
    max_disparity: float | None = None,
    *,
    min_disparity: float = 0,
    confidence: Any = None,
    device: str = "cpu",
) -> Match:
    """Compute the disparity of each left pixel of a rectified pair.

    Args:
        left, right: paths, or (H, W) grey or (H, W, 3) RGB arrays of any numeric dtype. If `right` is None,
            `left` holds both images side by side.
        matcher: a name in `MATCHERS`, "accurate", a model file, or a `classic.Pipeline`.
        max_disparity: the largest disparity to search, in pixels. None estimates it from the images.
        min_disparity: the disparity of a point at infinity; negative for converging cameras.
        confidence: "laf-net" or a model file, to add a `probability`.

    Raises:
        InputError: if an image is unreadable, or the images differ in size, are swapped or are not rectified.
    """
    pair = StereoPair.from_images(left, right).to_device(device)
    matcher = find_matcher(matcher)
    # Measuring the vertical offset would take longer than the fast matcher itself.
    return match_pair(pair, matcher, max_disparity, min_disparity, confidence, align=matcher is not sgm.match_sgm_fast)


def match_pair(
    pair: StereoPair,
    matcher: AnyPath | Matcher,
    max_disparity: float | None,
    min_disparity: float,
    confidence: Any = None,
    align: bool = True,
) -> Match:
    """Run `match` on a loaded pair. With `align`, a vertical offset is measured and corrected first."""
    run_matcher = find_matcher(matcher)
    limits = min_disparity, math.inf if max_disparity is None else max_disparity
    if not all(isinstance(limit, Real) for limit in limits) or not -math.inf < limits[0] < limits[1]:
        raise InputError(
            f"max_disparity is {max_disparity!r}; give a number of pixels above {min_disparity!r}, "
            "or None to estimate it"
        )
    coarse = CoarseMatch.from_pair(pair)
    if align:
        pair, coarse = align_rows(pair, coarse, getattr(run_matcher, "requires_exact_rows", True))
    check_image_order(pair, coarse.disparities, min_disparity - int(coarse.scale[0]))
    if max_disparity is None and min_disparity < 0:
        check_depth_order(pair, coarse)

    result = run_matcher(pair, select_disparity_range(pair, coarse, min_disparity, max_disparity))

    sampled_disparities = select_confident_disparities(result.disparity[::4, ::4], result.confidence[::4, ::4])
    check_image_order(pair, sampled_disparities, min_disparity - 0.5)
    # Noise puts distant points slightly beyond infinity; a larger excess is a false match.
    invalid_mask = result.disparity < min_disparity - 1
    result.disparity[invalid_mask] = result.confidence[invalid_mask] = np.nan
    np.clip(result.disparity, min_disparity, max_disparity, out=result.disparity)
    if confidence is None:
        return result
    from pc3d.stereo.nets.inference import predict_confidence

    return replace(result, probability=predict_confidence(confidence, pair, result))


def find_matcher(matcher: AnyPath | Matcher) -> Matcher:
    """Resolve a name, model file or callable to a matcher. Only a learned matcher imports torch."""
    if callable(matcher):
        return matcher
    if isinstance(matcher, str) and matcher in MATCHERS:
        return MATCHERS[matcher]
    from pc3d.stereo.nets import inference, model

    if not (isinstance(matcher, model.StereoModel) or model.is_model(matcher)):
        raise InputError(
            f"there is no matcher {matcher!r}; choose from {', '.join(MATCHERS)} and accurate, or give a model file"
        )
    return inference.LearnedMatcher(inference.load_cached_model(matcher, "matcher"))
