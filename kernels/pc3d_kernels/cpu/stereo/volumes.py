"""Operations on a (D, H, W) float32 cost volume. `start` and `stop` select rows unless stated."""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel

SOFTMAX_TEMPERATURE = 0.05  # in cost units


@jit_kernel
def compute_arm_lengths(image: np.ndarray, max_length: int, max_contrast: int, arms: np.ndarray) -> None:
    """Write the (4, H, W) left, right, up and down arm lengths; the first pixel always counts."""
    height, width = image.shape
    for arm, (dy, dx) in enumerate(((0, -1), (0, 1), (-1, 0), (1, 0))):
        for y in range(height):
            for x in range(width):
                arm_length = 0
                while arm_length + 1 < max_length:
                    row, column = y + (arm_length + 1) * dy, x + (arm_length + 1) * dx
                    if not (0 <= row < height and 0 <= column < width):
                        break
                    if arm_length and abs(np.int32(image[row, column]) - image[y, x]) >= max_contrast:
                        break
                    arm_length += 1
                arms[arm, y, x] = arm_length


@jit_kernel
def aggregate_cross_regions(
    volume: np.ndarray, left_arms: np.ndarray, right_arms: np.ndarray, min_disparity: int, start: int, stop: int
) -> None:
    """Average disparities `start` to `stop` over the horizontal arms along each vertical arm."""
    _, height, width = volume.shape
    row_sums = np.zeros(width + 1)
    sums = np.zeros((height + 1, width))
    counts = np.zeros((height + 1, width))
    for d in range(start, stop):
        for y in range(height):
            for x in range(width):
                row_sums[x + 1] = row_sums[x] + volume[d, y, x]
            for x in range(width):
                right_x = min(max(x - min_disparity - d, 0), width - 1)
                low = x - min(left_arms[0, y, x], right_arms[0, y, right_x])
                high = x + min(left_arms[1, y, x], right_arms[1, y, right_x]) + 1
                sums[y + 1, x] = sums[y, x] + row_sums[high] - row_sums[low]
                counts[y + 1, x] = counts[y, x] + high - low
        for y in range(height):
            for x in range(width):
                right_x = min(max(x - min_disparity - d, 0), width - 1)
                low = y - min(left_arms[2, y, x], right_arms[2, y, right_x])
                high = y + min(left_arms[3, y, x], right_arms[3, y, right_x]) + 1
                volume[d, y, x] = (sums[high, x] - sums[low, x]) / (counts[high, x] - counts[low, x])


@jit_inline
def _update_entry_costs(
    costs: np.ndarray, entry: np.ndarray, x: int, source_x: int, penalty_p1: float, penalty_p2: float
) -> None:
    """Write the minimum cost of reaching each disparity of pixel `x` from pixel `source_x`."""
    disparity_count, min_cost = costs.shape[1], np.inf
    for d in range(disparity_count):
        min_cost = min(min_cost, entry[source_x, d] + costs[source_x, d])
    for d in range(disparity_count):
        lower, upper = max(d - 1, 0), min(d + 1, disparity_count - 1)
        adjacent_cost = min(
            entry[source_x, lower] + costs[source_x, lower], entry[source_x, upper] + costs[source_x, upper]
        )
        entry[x, d] = (
            min(entry[source_x, d] + costs[source_x, d], adjacent_cost + penalty_p1, min_cost + penalty_p2) - min_cost
        )


@jit_kernel
def optimise_scanlines(
    volume: np.ndarray, penalty_p1: float, penalty_p2: float, out: np.ndarray, start: int, stop: int
) -> None:
    """Write the cost of the best scanline path through each element, minus a per-pixel constant."""
    disparity_count, _, width = volume.shape
    costs = np.empty((width, disparity_count), np.float32)
    forward = np.zeros((width, disparity_count), np.float32)
    backward = np.zeros((width, disparity_count), np.float32)
    for y in range(start, stop):
        for d in range(disparity_count):
            for x in range(width):
                costs[x, d] = volume[d, y, x]
        for x in range(1, width):
            _update_entry_costs(costs, forward, x, x - 1, penalty_p1, penalty_p2)
            _update_entry_costs(costs, backward, width - 1 - x, width - x, penalty_p1, penalty_p2)
        for d in range(disparity_count):
            for x in range(width):
                out[d, y, x] = costs[x, d] + forward[x, d] + backward[x, d]


@jit_kernel
def quantize_volume(volume: np.ndarray, scale: int, out: np.ndarray, start: int, stop: int) -> None:
    """Write `volume * scale` to (H, W, D) uint8 `out`. Padding disparities get the maximum cost."""
    for y in range(start, stop):
        for x in range(volume.shape[2]):
            for d in range(len(volume)):
                out[y, x, d] = min(max(volume[d, y, x], 0.0), 1.0) * scale + 0.5
            out[y, x, len(volume) :] = 255


@jit_kernel
def dequantize_volume(aggregated: np.ndarray, scale: int, out: np.ndarray, start: int, stop: int) -> None:
    """Write (H, W, D) uint8 `aggregated / scale` to (D, H, W) float32 `out`."""
    for y in range(start, stop):
        for d in range(len(out)):
            for x in range(out.shape[2]):
                out[d, y, x] = aggregated[y, x, d] / np.float32(scale)


@jit_inline
def _update_minima(costs: np.ndarray, d: int, min_costs: np.ndarray, best_indices: np.ndarray) -> None:
    for x in range(len(costs)):
        best_indices[x] = d if costs[x] < min_costs[x] else best_indices[x]
        min_costs[x] = min(costs[x], min_costs[x])


@jit_kernel
def summarise_cost_curves(
    volume: np.ndarray, min_disparity: int, statistics: np.ndarray, start: int, stop: int
) -> None:
    """Write the eleven cost curve statistics of the confidence measures as (11, H, W) float32."""
    disparity_count, _, width = volume.shape
    right_indices, right_minima = np.empty(width, np.float32), np.empty(width, np.float32)
    for y in range(start, stop):
        best_indices = statistics[0, y]
        min_costs = statistics[1, y]
        second_costs = statistics[4, y]
        second_minima = statistics[5, y]
        mean_costs, weights, entropy = statistics[6, y], statistics[7, y], statistics[8, y]
        statistics[:, y], right_indices[:] = 0, 0
        min_costs[:], right_minima[:] = np.inf, np.inf
        for d in range(disparity_count):
            costs, shift = volume[d, y], min(max(min_disparity + d, -width), width)
            left_start, right_slice = max(shift, 0), slice(max(-shift, 0), width - max(shift, 0))
            _update_minima(costs, d, min_costs, best_indices)
            _update_minima(
                costs[left_start : width + min(shift, 0)], d, right_minima[right_slice], right_indices[right_slice]
            )
            for x in range(width):
                mean_costs[x] = mean_costs[x] + costs[x]
                second_minima[x] = max(second_minima[x], costs[x])
        second_costs[:] = second_minima  # the maximum cost, where there is no second one
        for d in range(disparity_count):
            costs = volume[d, y]
            lower, upper = volume[max(d - 1, 0), y], volume[min(d + 1, disparity_count - 1), y]
            for x in range(width):
                cost, distance = costs[x], abs(np.float32(d) - best_indices[x])
                second_costs[x] = cost if distance > 0 and cost < second_costs[x] else second_costs[x]
                is_local_minimum = cost <= lower[x] and cost <= upper[x] and distance > 1
                second_minima[x] = cost if is_local_minimum and cost < second_minima[x] else second_minima[x]
            for x in range(width):
                excess = (costs[x] - min_costs[x]) / np.float32(SOFTMAX_TEMPERATURE)
                if excess < 8:
                    weight = np.exp(-excess)
                    weights[x], entropy[x] = weights[x] + weight, entropy[x] + weight * excess
        for x in range(width):
            d = int(best_indices[x])
            right_x = min(max(x - min_disparity - d, 0), width - 1)
            statistics[2, y, x] = volume[max(d - 1, 0), y, x]
            statistics[3, y, x] = volume[min(d + 1, disparity_count - 1), y, x]
            mean_costs[x] /= disparity_count
            weights[x], entropy[x] = 1 / weights[x], np.log(weights[x]) + entropy[x] / weights[x]
            statistics[9, y, x], statistics[10, y, x] = (
                right_indices[right_x],
                min(right_minima[right_x], min_costs[x]),
            )


@jit_kernel
def compute_match_probabilities(
    aggregated: np.ndarray, min_disparity: int, likelihood: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Write the match probabilities of 2 x 2 blocks to channels 1 onwards of (H, W, C) `out`.

    Channel 0 is the input disparity, 1 its probability, and the rest the highest other ones.
    """
    peak_count = out.shape[2] - 1
    peak_costs, peak_indices = np.empty(peak_count, np.int32), np.empty(peak_count, np.int32)
    for row in range(start, stop):
        for column in range(aggregated.shape[1]):
            curve, likelihood_sum = aggregated[row, column], np.float32(0)
            min_cost = curve.min()
            peak_costs[:] = 256
            for d in range(len(curve)):
                excess, rank = np.int32(curve[d]) - np.int32(min_cost), peak_count - 1
                likelihood_sum += likelihood[np.uint64(excess)]
                if excess < peak_costs[rank]:
                    while rank and peak_costs[rank - 1] > excess:
                        peak_costs[rank] = peak_costs[rank - 1]
                        peak_indices[rank] = peak_indices[rank - 1]
                        rank -= 1
                    peak_costs[rank], peak_indices[rank] = excess, d
            for y in range(2 * row, min(2 * row + 2, out.shape[0])):
                for x in range(2 * column, min(2 * column + 2, out.shape[1])):
                    pixel_index, rank = int(out[y, x, 0] - min_disparity + 0.5), 0
                    out[y, x, 1] = likelihood[curve[pixel_index] - min_cost] / likelihood_sum
                    for channel in range(2, peak_count + 1):
                        rank += peak_indices[rank] == pixel_index
                        out[y, x, channel] = likelihood[peak_costs[rank]] / likelihood_sum
                        rank += 1
