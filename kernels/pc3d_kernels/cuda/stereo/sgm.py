"""Census costs, semi-global aggregation and disparity selection on tensors, equal to the CPU's.

Volumes are (rows, columns, D), over blocks of 2 x 2 pixels. They hold byte values as int16.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from pc3d_kernels.cpu.stereo.costs import GRADIENT_CAP, GRADIENT_PLANE
from pc3d_kernels.cpu.stereo.selection import PEAK_RADIUS

# Takes a volume, the penalty P1, and the (rows, columns) penalties P2 from the row above.
Paths = Callable[[Tensor, int, Tensor], Tensor]


def compute_block_costs(left: Tensor, right: Tensor, max_costs: Tensor, disparity_count: int) -> Tensor:
    """Return the blurred int16 cost volume of the CPU kernel, for (H, 4, W) uint8 planes."""
    width = left.shape[2]

    def unfold_disparities(mirrored: Tensor) -> Tensor:
        return mirrored.unfold(-1, disparity_count, 1)[..., :width, :].flip(-2)

    left_gradient = left[:, GRADIENT_PLANE, :, None]
    right_gradient = unfold_disparities(right[:, GRADIENT_PLANE])
    costs = (torch.maximum(left_gradient, right_gradient) - torch.minimum(left_gradient, right_gradient)).clamp(
        max=GRADIENT_CAP
    )
    for plane in range(GRADIENT_PLANE):
        costs += 3 * _count_bits(left[:, plane, :, None] ^ unfold_disparities(right[:, plane]))
    pair_costs = _average_rounding_up(costs[:, ::2], costs[:, 1::2])
    block_costs = torch.minimum(
        _average_rounding_up(pair_costs[::2], pair_costs[1::2]), unfold_disparities(max_costs)[::2]
    )
    for _ in range(2):
        previous = torch.cat([block_costs[:1], block_costs[:-1]])
        following = torch.cat([block_costs[1:], block_costs[-1:]])
        block_costs = _average_rounding_up(_average_rounding_up(previous, following), block_costs).transpose(0, 1)
    return block_costs.short()


def aggregate_downward_paths(costs: Tensor, penalty_p1: int, penalties_p2: Tensor) -> Tensor:
    """Return the downward path costs of an int16 volume, using only torch operations."""
    paths = costs.clone()
    for row in range(1, len(costs)):
        previous = paths[row - 1] - paths[row - 1].amin(dim=1, keepdim=True)
        padded = pad(previous, (1, 1), value=255)
        adjacent = torch.minimum(padded[:, :-2], padded[:, 2:]) + penalty_p1
        paths[row] += torch.minimum(torch.minimum(previous, adjacent), penalties_p2[row, :, None])
    return paths


def aggregate_paths(
    costs: Tensor, penalty_p1: int, vertical_p2: Tensor, horizontal_p2: Tensor, aggregate_downward: Paths
) -> Tensor:
    """Return the mean of four paths. The P2 penalties have the shapes that the CPU kernels take."""

    def aggregate_both_directions(volume: Tensor, penalties_p2: Tensor) -> Tensor:
        # Concatenate both directions, so that they share each step.
        path_costs = aggregate_downward(
            torch.cat([volume, volume.flip(0)], dim=1),
            penalty_p1,
            torch.cat([penalties_p2[:-1], penalties_p2[1:].flip(0)], dim=1).short(),
        )
        forward, backward = path_costs.chunk(2, dim=1)
        return _average_rounding_up(forward, backward.flip(0))

    return _average_rounding_up(
        aggregate_both_directions(costs, vertical_p2),
        aggregate_both_directions(costs.transpose(0, 1), horizontal_p2.T).transpose(0, 1),
    )


def select_disparities(costs: Tensor, aggregated: Tensor, penalty_p1: int) -> Tensor:
    """Return each block's disparity, uniqueness and sharpness as (3, rows, columns) float32."""
    row_count, column_count, disparity_count = aggregated.shape
    disparities = torch.arange(disparity_count, device=aggregated.device)
    min_cost, best_index = aggregated.min(dim=2, keepdim=True)
    # Each mirrored right pixel is assigned to the block with the minimum cost.
    right_x = 2 * (column_count - 1 - torch.arange(column_count, device=aggregated.device))[:, None] + disparities
    packed_costs = aggregated.int() * 256 + (disparities % 256).int()
    right_x = right_x.expand(row_count, -1, -1)
    right_minima = packed_costs.new_full((row_count, 2 * column_count + disparity_count), 1 << 16)
    right_minima.scatter_reduce_(1, right_x.flatten(1), packed_costs.flatten(1), "amin")
    is_consistent = right_minima.gather(1, right_x.gather(2, best_index)[..., 0])[..., None] % 256 == best_index % 256

    def compute_adjacent_cost_difference(volume: Tensor, radius: int) -> list[Tensor]:
        side_indices = ((best_index + side).clamp(0, disparity_count - 1) for side in (-radius, radius))
        return [(volume.gather(2, side) - volume.gather(2, best_index)).float() for side in side_indices]

    lower, upper = compute_adjacent_cost_difference(aggregated, 1)
    slope = (torch.maximum(lower, upper) - 0.75 * penalty_p1).clamp(min=4)
    disparity = best_index + 0.5 * (lower - upper) / torch.maximum(slope, (lower - upper).abs())
    disparity = disparity.masked_fill(
        ~is_consistent | (best_index == 0) | (best_index == disparity_count - 1), torch.nan
    )
    peak_mask = (disparities >= best_index - PEAK_RADIUS) & (disparities <= best_index + PEAK_RADIUS)
    second_minimum = aggregated.masked_fill(peak_mask, 255).amin(dim=2, keepdim=True)
    lower, upper = compute_adjacent_cost_difference(costs, PEAK_RADIUS + 1)
    return torch.stack([disparity, (second_minimum - min_cost) / second_minimum.clamp(min=1), (lower + upper) / 2])[
        ..., 0
    ]


def _average_rounding_up(a: Tensor, b: Tensor) -> Tensor:
    """Return the mean, rounded up. Costs are below 128, so their sum fits in a byte."""
    return (a + b + 1) >> 1


def _count_bits(values: Tensor) -> Tensor:
    values = values - ((values >> 1) & 0x55)
    values = (values & 0x33) + ((values >> 2) & 0x33)
    return (values + (values >> 4)) & 0x0F
