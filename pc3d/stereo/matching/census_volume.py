"""The cost of matching each block of 2 x 2 left pixels at each disparity."""

from dataclasses import dataclass

import cv2
import numpy as np

from pc3d.stereo.disparity import round_up
from pc3d_kernels.cpu.runtime import run_in_parallel
from pc3d_kernels.cpu.simd import BYTE_LANES
from pc3d_kernels.cpu.stereo import candidates as candidate_kernels
from pc3d_kernels.cpu.stereo import costs as cost_kernels

BLUR_SIGMA = 0.45  # px, against sensor noise
CENSUS_RADIUS = 4
_OFFSETS = range(-CENSUS_RADIUS, CENSUS_RADIUS + 1, 2)
CENSUS_OFFSETS = np.array([(y, x) for y in _OFFSETS for x in _OFFSETS if y or x])
OUT_OF_IMAGE_COST = 60  # outside the right image: above the cost of a correct match, at most that of a mismatch


@dataclass(frozen=True, eq=False)
class CensusCosts:
    """Census plus gradient costs, 0-96. The fields are arguments of `compute_block_costs` and `blend_costs`."""

    left: np.ndarray
    right: np.ndarray
    min_costs: np.ndarray
    max_costs: np.ndarray
    learned_costs: np.ndarray | None
    min_disparity: int

    @classmethod
    def from_images(
        cls, left: np.ndarray, right: np.ndarray, disparity_range: range, learned_costs: np.ndarray | None = None
    ) -> CensusCosts:
        """Compute the descriptors of two (H, W) uint8 images, where H and W are even."""
        width, padded_count = left.shape[1], round_up(len(disparity_range), BYTE_LANES)
        mirrored_columns = range(disparity_range.start, disparity_range.start + width + padded_count)
        in_view_mask = (np.array(mirrored_columns) >= 0) & (np.array(mirrored_columns) < width)
        return cls(
            left=_compute_descriptors(left, range(width), 1),
            right=_compute_descriptors(cv2.flip(right, 1), mirrored_columns, -1),
            min_costs=np.where(np.arange(padded_count) < len(disparity_range), 0, 255).astype(np.uint8),
            max_costs=np.where(in_view_mask, 255, OUT_OF_IMAGE_COST).astype(np.uint8),
            learned_costs=learned_costs,
            min_disparity=disparity_range.start,
        )

    def fill_volume(self, costs: np.ndarray, first_row: int, work_buffer: np.ndarray) -> None:
        """Write (rows, W / 2, padded D) uint8 `costs` from block row `first_row`. `work_buffer` has the same shape."""
        left, right = self.left[2 * first_row :], self.right[2 * first_row :]
        run_in_parallel(
            cost_kernels.compute_block_costs, len(costs), left, right, self.min_costs, self.max_costs, work_buffer
        )
        run_in_parallel(cost_kernels.blur_costs, len(costs), work_buffer, costs)
        if self.learned_costs is not None:
            blend_arguments = self.learned_costs[2 * first_row :], self.min_disparity, OUT_OF_IMAGE_COST // 2
            run_in_parallel(candidate_kernels.blend_costs, len(costs), *blend_arguments, costs)


def _compute_descriptors(image: np.ndarray, columns: range, direction: int) -> np.ndarray:
    """Return the census and gradient planes of `columns`. `direction` is -1 for a mirrored image."""
    border, width = CENSUS_RADIUS, round_up(len(columns), BYTE_LANES)
    left_padding, right_padding = border - columns.start, columns.start + width + border - image.shape[1]
    margins = border, border, max(left_padding, 0), max(right_padding, 0)
    padded = cv2.copyMakeBorder(cv2.GaussianBlur(image, (3, 3), BLUR_SIGMA), *margins, cv2.BORDER_REPLICATE)
    padded = np.ascontiguousarray(padded[:, max(-left_padding, 0) :][:, : width + 2 * border])
    planes = np.empty((len(image), 4, width), np.uint8)
    cost_kernels.compute_census(padded, CENSUS_OFFSETS * (1, direction), border, planes)
    gradient = cv2.Sobel(padded, cv2.CV_8U, 1, 0, scale=direction, delta=128)
    planes[:, cost_kernels.GRADIENT_PLANE] = gradient[border:-border, border:-border]
    return planes
