"""The stereo kernels, compared with NumPy reference implementations."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pc3d.stereo.disparity import smooth_disparity
from pc3d.stereo.matching import census_volume, sgm


def compute_reference_features(image, margin):
    """Return the census bits and the gradient of `image`, extended by `margin` replicated columns on each side."""
    blurred = cv2.GaussianBlur(image, (3, 3), census_volume.BLUR_SIGMA)
    padded = np.pad(blurred, ((4, 4), (margin + 4, margin + 4)), "edge").astype(int)

    def shift_image(y, x):
        return np.roll(padded, (-y, -x), (0, 1))[4:-4, 4:-4]

    bits = np.stack([shift_image(y, x) < shift_image(0, 0) for y, x in census_volume.CENSUS_OFFSETS], axis=-1)
    sobel = sum(weight * (shift_image(y, 1) - shift_image(y, -1)) for y, weight in ((-1, 1), (0, 2), (1, 1)))
    return bits, sobel.clip(-128, 127)


def average_rounding_up(first, second):
    return (first + second + 1) // 2


def compute_reference_costs(left, right, disparity_range):
    width, margin = left.shape[1], max(-disparity_range.start, disparity_range.stop)
    left_bits, left_gradient = compute_reference_features(left, 0)
    right_bits, right_gradient = compute_reference_features(right, margin)
    right_x = np.arange(width)[:, None] - np.array(disparity_range)
    distance = (left_bits[:, :, None] != right_bits[:, right_x + margin]).sum(axis=-1)
    gradient = abs(left_gradient[..., None] - right_gradient[:, right_x + margin])
    pixel_costs = 3 * distance + gradient.clip(max=24)
    pair_costs = average_rounding_up(pixel_costs[:, ::2], pixel_costs[:, 1::2])
    block_costs = average_rounding_up(pair_costs[::2], pair_costs[1::2])
    out_of_image_mask = (right_x[::2] < 0) | (right_x[::2] >= width)
    block_costs = np.pad(
        np.where(out_of_image_mask, block_costs.clip(max=census_volume.OUT_OF_IMAGE_COST), block_costs),
        [(1, 1), (1, 1), (0, 0)],
        "edge",
    )
    block_costs = average_rounding_up(average_rounding_up(block_costs[:-2], block_costs[2:]), block_costs[1:-1])
    return average_rounding_up(average_rounding_up(block_costs[:, :-2], block_costs[:, 2:]), block_costs[:, 1:-1])


def aggregate_reference_downward(volume, guide):
    path = volume.copy()
    for y in range(1, len(volume)):
        previous = path[y - 1] - path[y - 1].min(axis=1, keepdims=True)
        padded = np.pad(previous, [(0, 0), (1, 1)], constant_values=999)
        p1_costs = np.minimum(padded[:, :-2], padded[:, 2:]) + int(sgm.PENALTY_P1)
        p2_costs = sgm.PENALTIES_P2[abs(guide[y] - guide[y - 1])][:, None]
        path[y] += np.minimum(np.minimum(previous, p1_costs), p2_costs)
    return path


def aggregate_reference_paths(volume, guide):
    def aggregate_both_directions(volume, guide):
        upward = aggregate_reference_downward(volume[::-1], guide[::-1])[::-1]
        return average_rounding_up(aggregate_reference_downward(volume, guide), upward)

    return average_rounding_up(
        aggregate_both_directions(volume, guide),
        aggregate_both_directions(volume.swapaxes(0, 1), guide.T).swapaxes(0, 1),
    )


def select_reference_disparities(volume, aggregated):
    row_count, column_count, disparity_count = aggregated.shape
    selection = np.full((3, row_count, column_count), np.nan)
    for y, x in np.ndindex(row_count, column_count):
        curve, best = aggregated[y, x], aggregated[y, x].argmin()
        right_view_candidates = [(column, best + 2 * (column - x)) for column in range(column_count)]
        _, right_best = min(
            (aggregated[y, column, k], k % 256) for column, k in right_view_candidates if 0 <= k < disparity_count
        )
        if right_best == best % 256 and 0 < best < disparity_count - 1:
            below, above = curve[[best - 1, best + 1]] - curve[best]
            selection[0, y, x] = best + (below - above) / (2 * max(below - 12, above - 12, 4, abs(below - above)))
        second_minimum = curve[abs(np.arange(disparity_count) - best) > 2].min(initial=255)
        selection[1, y, x] = (second_minimum - curve[best]) / max(second_minimum, 1)
        side_indices = np.clip([best - 3, best + 3], 0, disparity_count - 1)
        selection[2, y, x] = volume[y, x, side_indices].mean() - volume[y, x, best]
    return selection


@given(
    row_count=st.integers(1, 6),
    column_count=st.integers(1, 40),
    start=st.integers(-40, 10),
    disparity_count=st.sampled_from([1, 3, 31, 32, 33, 64, 65, 130, 300]),
    shift=st.integers(0, 70),
    contrast=st.sampled_from([2, 30, 256]),
)
def test_block_matcher_matches_reference(row_count, column_count, start, disparity_count, shift, contrast):
    left = np.random.default_rng(shift).integers(0, contrast, (2 * row_count, 2 * column_count), np.uint8)
    right, disparity_range = np.roll(left, -shift, axis=1), range(start, start + disparity_count)
    guide = cv2.resize(left, (column_count, row_count), interpolation=cv2.INTER_AREA).astype(int)
    volume = compute_reference_costs(left, right, disparity_range)
    expected = select_reference_disparities(volume, aggregate_reference_paths(volume, guide))
    np.testing.assert_allclose(sgm.select_block_disparities(left, right, disparity_range), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (5, 16), (7, 35)])
def test_smoothing_matches_reference(shape):
    rng = np.random.default_rng(0)
    disparity = rng.normal(20, 1.5, shape).astype(np.float32)
    disparity[rng.random(shape) < 0.2] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(disparity, 2, constant_values=np.nan), (5, 5))
    differences = windows - disparity[..., None, None]
    opposite_differences = differences[..., ::-1, ::-1]
    same_surface_mask = (abs(differences + opposite_differences) < 2) & (abs(differences - opposite_differences) < 3)
    expected = disparity + np.where(same_surface_mask, differences, 0).sum((2, 3)) / same_surface_mask.sum((2, 3)).clip(
        1
    )
    np.testing.assert_allclose(
        smooth_disparity(disparity, radius=2, max_curvature=2.0, max_difference=3.0), expected, atol=1e-4
    )
