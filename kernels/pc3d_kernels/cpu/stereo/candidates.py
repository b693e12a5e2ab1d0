"""Features of each pixel's candidate disparities, and selection among the candidates."""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_kernel

FEATURE_COUNT = 5  # per candidate
CLUSTER_RADIUS = 1.5  # px; candidates within this distance form one cluster


@jit_kernel
def find_best_disparities(costs: np.ndarray, min_disparity: int, out: np.ndarray, start: int, stop: int) -> None:
    """Write (2, H, W) float32 `out` for rows `start` to `stop` of (H, W, D) uint8 `costs`.

    Its planes are the best disparity, and the margin of the second minimum divided by 255.
    """
    _, width, disparity_count = costs.shape
    for y in range(start, stop):
        for x in range(width):
            first_index = min(max(x - min_disparity - width + 1, 0), disparity_count - 1)
            stop_index = max(x - min_disparity + 1, 1)
            curve = costs[y, x, first_index : max(stop_index, first_index + 1)]
            min_cost, best_index, second_minimum = curve.min(), 0, np.uint8(255)
            while curve[best_index] != min_cost:
                best_index += 1
            for segment in (curve[: max(best_index - 2, 0)], curve[best_index + 3 :]):
                for disparity_index in range(len(segment)):
                    second_minimum = min(second_minimum, segment[disparity_index])
            lower_excess = np.float32(curve[max(best_index - 1, 0)]) - np.float32(min_cost)
            upper_excess = np.float32(curve[min(best_index + 1, len(curve) - 1)]) - np.float32(min_cost)
            out[0, y, x] = (
                min_disparity
                + first_index
                + best_index
                + 0.5 * (lower_excess - upper_excess) / max(float(lower_excess + upper_excess), 1.0)
            )
            out[1, y, x] = (np.float32(second_minimum) - np.float32(min_cost)) / 255


@jit_kernel
def compute_candidate_features(
    sources: np.ndarray,
    offsets: np.ndarray,
    costs: np.ndarray,
    min_disparity: int,
    left: np.ndarray,
    right: np.ndarray,
    row_offset: int,
    candidates: np.ndarray,
    features: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill rows `start` to `stop` of the outputs, whose row 0 is image row `row_offset`.

    Args:
        sources: (S, H, W, 4) disparity, confidence, and the disparity's slope in y and in x.
        offsets: (K, 3) each candidate's source index, y offset and x offset.
        left, right: (H, W, 4) brightness, then three descriptor channels that are compared.
        candidates, features: (rows, W, K) and (rows, W, at least 5 K) float32.
    """
    height, width, disparity_count = costs.shape
    unit, half = np.float32(1), np.float32(0.5)
    for row in range(start, stop):
        y = row_offset + row
        for x in range(width):
            for k in range(len(offsets)):
                source = np.uint64(offsets[k, 0])
                v = min(max(y + offsets[k, 1], 0), height - 1)
                u = min(max(x + offsets[k, 2], 0), width - 1)
                a, b = np.uint64(v), np.uint64(u)
                d = sources[source, a, b, 0] + sources[source, a, b, 2] * np.float32(y - v)
                d += sources[source, a, b, 3] * np.float32(x - u)
                right_x = np.float32(x) - d
                column = np.uint64(min(max(right_x, np.float32(0)), np.float32(width - 1)))
                next_column = np.uint64(min(column + 1, width - 1))
                fraction = right_x - np.floor(right_x)
                dissimilarity = np.float32(0)
                for c in range(1, 4):
                    right_value = right[y, column, c] * (unit - fraction) + right[y, next_column, c] * fraction
                    dissimilarity += abs(left[y, x, c] - right_value)
                disparity_index = np.uint64(min(max(d - np.float32(min_disparity) + half, 0), disparity_count - 1))
                disparity_delta = d - sources[0, y, x, 0]
                contrast = abs(left[y, x, 0] - left[a, b, 0])
                candidates[row, x, k], feature_offset = d, np.uint64(FEATURE_COUNT * k)
                out = features[row, x]
                out[feature_offset] = np.float32(2) * disparity_delta / (abs(disparity_delta) + np.float32(4))
                out[feature_offset + np.uint64(1)] = np.float32(2) * sources[source, a, b, 1]
                out[feature_offset + np.uint64(2)] = (
                    np.float32(costs[y, x, disparity_index]) / np.float32(100) if right_x >= 0 else -half
                )
                out[feature_offset + np.uint64(3)] = (
                    np.float32(2) * dissimilarity / (dissimilarity + unit) if right_x >= 0 else unit
                )
                out[feature_offset + np.uint64(4)] = np.float32(2) * contrast / (contrast + np.float32(0.3))


@jit_kernel
def select_candidates(
    candidates: np.ndarray, probabilities: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Write the mean and probability of the most probable cluster to (2, H, W) float32 `out`.

    `candidates` and `probabilities` are (H, W, K) float32.
    """
    for y in range(start, stop):
        for x in range(candidates.shape[1]):
            disparities = candidates[y, x]
            weights = probabilities[y, x]
            max_probability = np.float32(-1)
            for k in range(len(disparities)):
                if weights[k] * len(disparities) < 0.9 or max_probability > 0.6:
                    continue
                cluster_probability, weighted_sum = np.float32(0), np.float32(0)
                for j in range(len(disparities)):
                    if abs(disparities[j] - disparities[k]) < CLUSTER_RADIUS:
                        cluster_probability = cluster_probability + weights[j]
                        weighted_sum = weighted_sum + weights[j] * disparities[j]
                if cluster_probability > max_probability:
                    max_probability, out[0, y, x], out[1, y, x] = (
                        cluster_probability,
                        weighted_sum / cluster_probability,
                        cluster_probability,
                    )


@jit_kernel
def blend_costs(
    pixel_costs: np.ndarray, min_disparity: int, out_of_view_cost: int, block_costs: np.ndarray, start: int, stop: int
) -> None:
    """Blend (H, W, D) `pixel_costs`, 0-255, with weight 3/4 into uint8 `block_costs`, 0-96."""
    height, width, disparity_count = pixel_costs.shape
    for row in range(start, stop):
        y, v = min(2 * row, height - 1), min(2 * row + 1, height - 1)
        for column in range(block_costs.shape[1]):
            x, u = min(2 * column, width - 1), min(2 * column + 1, width - 1)
            a = pixel_costs[y, x]
            b = pixel_costs[y, u]
            c = pixel_costs[v, x]
            d = pixel_costs[v, u]
            out = block_costs[row, column]
            for disparity_index in range(disparity_count):
                cost_sum = np.uint16(a[disparity_index]) + b[disparity_index] + c[disparity_index] + d[disparity_index]
                out[disparity_index] = (np.uint16(18) * cost_sum + np.uint16(64) * out[disparity_index] + 128) >> 8
            out[max(x - min_disparity + 1, 0) : disparity_count] = out_of_view_cost
