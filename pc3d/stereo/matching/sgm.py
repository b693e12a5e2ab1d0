"""The named matchers, all based on census costs and semi-global matching (SGM).

Costs are computed at every pixel and disparity, then pooled into blocks of 2 x 2 pixels. Aggregating
over blocks takes a quarter of the time and memory, and is also more accurate.
"""

from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np

from pc3d.stereo.disparity import (
    Match,
    fill_holes,
    find_occlusions,
    remove_speckles,
    smooth_disparity,
    upsample_disparity,
)
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.matching.census_volume import CensusCosts
from pc3d.stereo.matching.edge_refinement import refine_edges
from pc3d.stereo.matching.plane_fitting import slanted_plane
from pc3d.stereo.matching.volume_memory import allocate_volume_pair, plan_volume_strips
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.stereo import paths as path_kernels
from pc3d_kernels.cpu.stereo import selection as selection_kernels

# Tuned on KITTI 2012 and Middlebury 2005-2006.
PENALTY_P1 = np.uint8(16)
# Indexed by the contrast between two blocks, because depth discontinuities tend to lie on image edges.
PENALTIES_P2 = (45 + 75 * np.exp(-np.arange(256) / 10)).astype(np.uint8)
_MAX_SPECKLE_BLOCKS = 25
_FULL_CONFIDENCE_SHARPNESS = 30  # the cost increase beside a minimum at which confidence saturates
_DEVICE_BYTES_PER_COST = 40  # on a GPU, including all intermediate tensors


def match_sgm(pair: StereoPair, disparity_range: range) -> Match:
    """Run `sgm`: match blocks, then single pixels near depth discontinuities."""
    return refine_edges(match_blocks(*pair.grey, disparity_range, pair.device), *pair.grey)


def match_slanted_plane(pair: StereoPair, disparity_range: range) -> Match:
    """Run `slanted-plane`: `sgm`, smoothed and filled with one plane for each segment."""
    return slanted_plane(match_sgm(pair, disparity_range), pair.grey[0])


def match_sgm_fast(pair: StereoPair, disparity_range: range) -> Match:
    """Run `sgm-fast`: match blocks at half resolution, which is an eighth of the work."""
    width, height = pair.size
    left, right = (_downsample_area(_pad_to_even_size(image)) for image in pair.grey)
    half = match_blocks(left, right, range(disparity_range.start // 2, disparity_range.stop // 2 + 2), pair.device)
    occluded = np.isnan(half.disparity) & find_occlusions(fill_holes(half.disparity))
    maps = upsample_disparity(2 * half.disparity), *map(_upsample_nearest, (half.confidence, occluded.view("u1")))
    disparity, confidence, occluded = (values[:height, :width].copy() for values in maps)
    return Match(disparity, confidence, occluded.view(bool))


def match_blocks(
    left: np.ndarray,
    right: np.ndarray,
    disparity_range: range,
    device: Any = None,
    learned_costs: np.ndarray | None = None,
) -> Match:
    """Match two (H, W) uint8 images. A minimum at either end of `disparity_range` is rejected.

    On the CPU, (H, W, D) uint8 `learned_costs` are blended with the census costs.
    """
    height, width = left.shape
    disparity_index, uniqueness, sharpness = select_block_disparities(
        _pad_to_even_size(left), _pad_to_even_size(right), disparity_range, device, learned_costs
    )
    disparity = disparity_index + disparity_range.start
    right_x = np.arange(0.5, width, 2, dtype=np.float32) - disparity
    disparity[(right_x < 0) | (right_x > width)] = np.nan
    disparity = remove_speckles(disparity, min(_MAX_SPECKLE_BLOCKS, disparity.size // 16), max_difference=1.5)
    disparity = smooth_disparity(disparity, radius=3, max_curvature=2.0, max_difference=8.0)

    # Paths propagate a unique minimum far into textureless regions, so confidence also requires local texture.
    confidence = uniqueness * np.clip(cv2.blur(sharpness, (5, 5)) / _FULL_CONFIDENCE_SHARPNESS, 0, 1)
    confidence[np.isnan(disparity)] = np.nan
    confidence = _upsample_nearest(confidence)
    return Match(upsample_disparity(disparity)[:height, :width].copy(), confidence[:height, :width].copy())


def select_block_disparities(
    left: np.ndarray,
    right: np.ndarray,
    disparity_range: range,
    device: Any = None,
    learned_costs: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (3, H / 2, W / 2) float32 disparity index, uniqueness and sharpness. H and W must be even."""
    guide, disparity_count = _downsample_area(left), len(disparity_range)
    volume_shape = len(guide), guide.shape[1], disparity_count
    if device is None:
        strips = plan_volume_strips(*volume_shape)
    else:
        from pc3d.ops.backend import get_device_budget

        strips = plan_volume_strips(*volume_shape, _DEVICE_BYTES_PER_COST, get_device_budget(device))
    census = CensusCosts.from_images(left, right, disparity_range, learned_costs)
    selection = np.empty((3, *guide.shape), np.float32)
    for strip in strips:
        arguments = census, guide[strip.rows_with_halo], strip.rows_with_halo.start, disparity_count
        result = _match_strip(*arguments) if device is None else _match_strip_on_device(device, *arguments)
        selection[:, strip.rows] = result[:, strip.core_slice]
    return selection


def iterate_aggregated_costs(
    left: np.ndarray, right: np.ndarray, disparity_range: range
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each strip's block rows and (rows, W / 2, padded D) uint8 aggregated costs, valid until the next."""
    left, right, disparity_count = _pad_to_even_size(left), _pad_to_even_size(right), len(disparity_range)
    guide, census = _downsample_area(left), CensusCosts.from_images(left, right, disparity_range)
    for strip in plan_volume_strips(len(guide), guide.shape[1], disparity_count):
        volumes = _compute_volumes(census, guide[strip.rows_with_halo], strip.rows_with_halo.start, disparity_count)
        yield strip.rows, volumes[1, strip.core_slice]


def aggregate_paths(
    costs: np.ndarray, guide: np.ndarray, penalty_p1: np.uint8, penalties_p2: np.ndarray, aggregated: np.ndarray
) -> None:
    """Write the mean of four paths over (H, W, D) uint8 `costs` to `aggregated`.

    The (256,) uint8 `penalties_p2` are indexed by the contrast between adjacent pixels of the (H, W) `guide`.
    """
    vertical_p2, horizontal_p2 = _compute_p2_maps(guide, penalties_p2)
    run_in_parallel(
        path_kernels.aggregate_vertical_paths, costs.shape[1], costs, penalty_p1, vertical_p2, aggregated, grain_size=32
    )
    run_in_parallel(path_kernels.aggregate_horizontal_paths, len(costs), costs, penalty_p1, horizontal_p2, aggregated)


def _compute_volumes(census: CensusCosts, guide: np.ndarray, first_row: int, disparity_count: int) -> np.ndarray:
    """Return the matching costs and the aggregated costs of one strip."""
    costs, aggregated = volumes = allocate_volume_pair(len(guide), guide.shape[1], disparity_count)
    census.fill_volume(costs, first_row, work_buffer=aggregated)
    aggregate_paths(costs, guide, PENALTY_P1, PENALTIES_P2, aggregated)
    return volumes


def _match_strip(census: CensusCosts, guide: np.ndarray, first_row: int, disparity_count: int) -> np.ndarray:
    volumes = _compute_volumes(census, guide, first_row, disparity_count)
    selection = np.empty((3, *guide.shape), np.float32)
    run_in_parallel(selection_kernels.select_disparities, len(guide), *volumes, disparity_count, PENALTY_P1, *selection)
    return selection


def _match_strip_on_device(
    device: Any, census: CensusCosts, guide: np.ndarray, first_row: int, disparity_count: int
) -> np.ndarray:
    from pc3d.ops.backend import can_use_triton
    from pc3d.ops.tensors import to_numpy, to_tensor
    from pc3d_kernels.cuda.stereo import sgm as device_sgm

    pixel_rows, penalty_p1 = slice(2 * first_row, 2 * (first_row + len(guide))), int(PENALTY_P1)
    arrays = census.left[pixel_rows, :, : 2 * guide.shape[1]], census.right[pixel_rows], census.max_costs
    left, right, max_costs = (to_tensor(array, device) for array in arrays)
    costs = device_sgm.compute_block_costs(left, right, max_costs, disparity_count)
    aggregate_downward = device_sgm.aggregate_downward_paths
    if can_use_triton(costs):
        from pc3d_kernels.cuda.stereo.triton_paths import aggregate_downward_paths as aggregate_downward
    vertical_p2, horizontal_p2 = (to_tensor(array, device) for array in _compute_p2_maps(guide, PENALTIES_P2))
    aggregated = device_sgm.aggregate_paths(costs, penalty_p1, vertical_p2, horizontal_p2, aggregate_downward)
    return to_numpy(device_sgm.select_disparities(costs, aggregated, penalty_p1))


def _compute_p2_maps(guide: np.ndarray, penalties_p2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vertical, horizontal = (penalties_p2.take(np.abs(np.diff(guide.astype(np.int16), axis=axis))) for axis in (0, 1))
    return np.pad(vertical, [(1, 1), (0, 0)]), np.pad(horizontal, [(0, 0), (1, 1)])


def _pad_to_even_size(image: np.ndarray) -> np.ndarray:
    return cv2.copyMakeBorder(image, 0, len(image) % 2, 0, image.shape[1] % 2, cv2.BORDER_REPLICATE)


def _downsample_area(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _upsample_nearest(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
