"""Cost volumes from the (B, C, H, W) features of two views, and disparities from cost volumes."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from pc3d.ops.convolution import allocate_volume
from pc3d.stereo.nets.layers import resize_bilinear

_BLOCK_COLUMNS = 64  # columns correlated in one matrix product
_CACHED_VALUES = 1 << 19


def _shift_right_features(right: Tensor, disparity_count: int) -> list[Tensor]:
    """Return the (B, H, W, C) right features aligned with the left image at each disparity, zero outside."""
    rows, width = functional.pad(right.movedim(1, -1), (0, 0, disparity_count - 1, 0)), right.shape[-1]
    return [rows[:, :, disparity_count - 1 - disparity :][:, :, :width] for disparity in range(disparity_count)]


def _stack_slices(slices: Iterator[Tensor], disparity_count: int) -> Tensor:
    """Stack (B, H, W, C) slices into (B, C, D, H, W), without a second copy of the volume in inference."""
    if torch.is_grad_enabled():
        return torch.stack(list(slices), dim=1).movedim(-1, 1)
    first_slice = next(slices).movedim(-1, 1)
    volume = allocate_volume(first_slice, disparity_count)
    volume[:, :, 0] = first_slice
    for disparity, depth_slice in enumerate(slices, 1):
        volume[:, :, disparity] = depth_slice.movedim(-1, 1)
    return volume


def build_concatenation_volume(left: Tensor, right: Tensor, disparity_count: int) -> Tensor:
    """Return (B, 2 C, D, H, W) concatenated features. Both halves are zero outside the right image."""
    left_features, columns = left.movedim(1, -1), torch.arange(left.shape[-1], device=left.device)[:, None]
    slices = (
        torch.cat([left_features * (columns >= disparity), right_features], dim=-1)
        for disparity, right_features in enumerate(_shift_right_features(right, disparity_count))
    )
    return _stack_slices(slices, disparity_count)


def build_difference_volume(left: Tensor, right: Tensor, disparity_count: int) -> Tensor:
    """Return (B, C, D, H, W) differences of the left and the shifted right features."""
    return _stack_slices(
        (left.movedim(1, -1) - shifted for shifted in _shift_right_features(right, disparity_count)), disparity_count
    )


def build_correlation_volume(left: Tensor, right: Tensor, disparity_range: range) -> Tensor:
    """Return (B, H, W, D) dot products, zero outside the right image.

    A block of left columns is multiplied by all right columns in its range, and a band of the product is kept.
    """
    (batch_size, _, height, width), disparity_count = left.shape, len(disparity_range)
    padding = -width % _BLOCK_COLUMNS
    # With the right view mirrored within each window, disparities rise along a row of the product.
    left_features = functional.pad(left.movedim(1, -1), (0, 0, 0, padding)).unflatten(2, (-1, _BLOCK_COLUMNS))
    max_shift = max(abs(disparity_range.start), abs(disparity_range.stop))
    right_features = functional.pad(right.movedim(1, -1), (0, 0, max_shift, max_shift + padding))
    right_features = right_features[:, :, max_shift - disparity_range[-1] :][
        :, :, : width + padding + disparity_count - 1
    ].flip(2)
    windows = right_features.unfold(2, _BLOCK_COLUMNS + disparity_count - 1, _BLOCK_COLUMNS).flip(2)
    products = (left_features @ windows).flatten(-2)
    band = products[..., _BLOCK_COLUMNS - 1 :].unfold(-1, disparity_count, max(_BLOCK_COLUMNS + disparity_count - 2, 1))
    return band[..., :_BLOCK_COLUMNS, :].reshape(batch_size, height, -1, disparity_count)[:, :, :width]


def warp_to_left(right: Tensor, disparity: Tensor) -> Tensor:
    """Warp (B, C, H, W) `right` to the left view by a (B, 1, H, W) disparity in pixels."""
    width = right.shape[-1]
    right_x = (torch.arange(width, device=right.device) - disparity).clamp(0, width - 1)
    lower_x = right_x.detach().floor()
    lower, upper = (
        right.gather(3, column.long().expand_as(right)) for column in (lower_x, (lower_x + 1).clamp(max=width - 1))
    )
    return lower + (upper - lower) * (right_x - lower_x).to(right.dtype)


def compute_soft_argmax(
    scores: Tensor, size: tuple[int, int, int] | None = None, align_corners: bool = False
) -> Tensor:
    """Return the (B, 1, H, W) expected disparity index under a softmax of (B, D, H, W) `scores`.

    The scores are first upsampled trilinearly to `size`, in chunks, so that the full volume is never stored.
    """
    with torch.autocast(scores.device.type, enabled=False):
        disparity_count, height, width = size or scores.shape[1:]
        scores = resize_bilinear(scores.float(), (height, width), align_corners).movedim(1, -1).flatten(0, 2)
        identity = torch.eye(scores.shape[1], device=scores.device)[None]
        interpolation_matrix = functional.interpolate(
            identity, disparity_count, mode="linear", align_corners=align_corners
        )[0]
        disparities = torch.arange(disparity_count, dtype=torch.float32, device=scores.device)
        chunk_size = _CACHED_VALUES // disparity_count if scores.is_cpu else len(scores)
        chunks = scores.split(chunk_size)
        expected = [(chunk @ interpolation_matrix if size else chunk).softmax(dim=1) @ disparities for chunk in chunks]
        return torch.cat(expected).view(-1, 1, height, width)
