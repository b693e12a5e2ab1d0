"""Parallax attention (Wang et al., 2020): each pixel attends to the other view's whole row."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from pc3d.stereo.nets.base import compute_safe_mean

_OCCLUSION_THRESHOLD = 0.1  # a pixel that receives at most this attention from the other view is occluded
_MIN_OCCLUSION_AREA, _MIN_GAP_AREA = 20, 10  # pixels
_CLOSING_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (7, 7))


def compute_row_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the (B, H, W, W) dot products within each row of (B, C, H, W) features."""
    return (queries.movedim(1, -1) @ keys.movedim(1, -1).mT).float()


class ParallaxAttention(NamedTuple):
    """The (B, H, W, W) attention of each left pixel over its right row, and the reverse."""

    left: Tensor
    right: Tensor

    @classmethod
    def from_scores(cls, left: Tensor, right: Tensor, disparity_count: int | None = None) -> ParallaxAttention:
        """Apply a softmax to `compute_row_scores` outputs, over `range(disparity_count)` only if that is set."""
        if disparity_count is not None:
            out_of_range_mask = ((disparities := _build_disparity_matrix(left)) < 0) | (disparities >= disparity_count)
            left, right = left.masked_fill(out_of_range_mask, -1e9), right.masked_fill(out_of_range_mask.T, -1e9)
        return cls(left.softmax(dim=-1), right.softmax(dim=-1))

    @property
    def mirrored(self) -> ParallaxAttention:
        return ParallaxAttention(self.right, self.left)

    def warp_to_left(self, right: Tensor) -> Tensor:
        """Warp (B, C, H, W) `right` to the left view."""
        return (self.left.to(right.dtype) @ right.movedim(1, -1)).movedim(-1, 1)

    def compute_disparity(self) -> Tensor:
        """Return the (B, 1, H, W) expected disparity of the left view, in pixels."""
        return (self.left * _build_disparity_matrix(self.left)).sum(dim=-1)[:, None]

    def compute_valid_mask(self) -> Tensor:
        """Return the (B, 1, H, W) mask of left pixels that are visible in the right view."""
        occluded = (self.right.detach().sum(dim=-2) <= _OCCLUSION_THRESHOLD).cpu().numpy()
        cleaned = np.stack([_clean_occlusion_mask(mask) for mask in occluded])
        return torch.from_numpy(~cleaned).to(self.left.device)[:, None]

    def compute_losses(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the (3,) photometric, cycle and smoothness losses of (B, C, H, W) images, summed over both views."""
        return self._compute_view_losses(left, right) + self.mirrored._compute_view_losses(right, left)

    def _compute_view_losses(self, image: Tensor, other_image: Tensor) -> Tensor:
        valid_mask, attention = self.compute_valid_mask(), self.left
        photometric = ((image - self.warp_to_left(other_image)).abs() * valid_mask).mean()
        identity = torch.eye(attention.shape[-1], device=attention.device)
        cycle = ((attention @ self.right - identity).abs() * valid_mask[:, 0, ..., None]).mean()
        vertical_difference, diagonal_difference = (
            attention[:, 1:] - attention[:, :-1],
            attention[..., 1:, 1:] - attention[..., :-1, :-1],
        )
        return torch.stack(
            [
                photometric,
                cycle,
                compute_safe_mean(vertical_difference.abs()) + compute_safe_mean(diagonal_difference.abs()),
            ]
        )


def fill_invalid_pixels(disparity: Tensor, valid_mask: Tensor) -> Tensor:
    """Fill each invalid pixel of a (B, 1, H, W) disparity from the nearest valid one to its left, else its right."""
    width = disparity.shape[-1]
    columns = torch.arange(width, device=disparity.device)
    previous_valid_x = torch.where(valid_mask, columns, -1).cummax(dim=-1).values
    first_valid_x = torch.where(valid_mask, columns, width - 1).amin(dim=-1, keepdim=True)
    return disparity.gather(-1, torch.where(previous_valid_x >= 0, previous_valid_x, first_valid_x))


def _build_disparity_matrix(attention: Tensor) -> Tensor:
    columns = torch.arange(attention.shape[-1], device=attention.device)
    return columns[:, None] - columns


def _clean_occlusion_mask(occluded: np.ndarray) -> np.ndarray:
    mask = ~_remove_small_components(~_remove_small_components(occluded, _MIN_OCCLUSION_AREA), _MIN_GAP_AREA)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, _CLOSING_KERNEL).view(bool)


def _remove_small_components(mask: np.ndarray, min_area: int) -> np.ndarray:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= min_area).take(np.asarray(labels, np.intp))
