"""Image segments that each have one disparity plane.

Segment s is initialised as square s of a grid with side `grid_size`. Its plane is `a * u + b * v +
c`, where u and v are offsets from that square's centre, in grid units.
"""

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel

MAX_RESIDUAL = 3.0  # px; the cost of a pixel's distance from its plane is truncated here


@jit_inline
def _to_segment_coordinates(segment: int, column_count: int, grid_size: int, y: int, x: int) -> tuple[float, float]:
    return (x + 0.5) / grid_size - 0.5 - segment % column_count, (y + 0.5) / grid_size - 0.5 - segment // column_count


@jit_inline
def _evaluate_plane(planes: np.ndarray, segment: int, u: float, v: float) -> float:
    return planes[segment, 0] * u + planes[segment, 1] * v + planes[segment, 2]


@jit_kernel
def assign_segments(
    image: np.ndarray,
    disparity: np.ndarray,
    means: np.ndarray,
    planes: np.ndarray,
    grid_size: int,
    weights: np.ndarray,
    segments: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write the lowest-cost of the nine surrounding segments of each pixel to (H, W) `segments`.

    Args:
        means: (S, 3) each segment's mean x, y and brightness.
        weights: of the squared distance in grid units, and of the squared error in disparity.
    """
    column_count = -(-image.shape[1] // grid_size)
    row_count = len(means) // column_count
    for y in range(start, stop):
        for x in range(image.shape[1]):
            min_cost, pixel_disparity = np.inf, disparity[y, x]
            for row in range(max(y // grid_size - 1, 0), min(y // grid_size + 2, row_count)):
                for column in range(max(x // grid_size - 1, 0), min(x // grid_size + 2, column_count)):
                    segment = row * column_count + column
                    cost = ((x - means[segment, 0]) ** 2 + (y - means[segment, 1]) ** 2) * weights[0] / grid_size**2
                    cost += (image[y, x] - means[segment, 2]) ** 2
                    if not np.isnan(pixel_disparity):
                        u = (x + 0.5) / grid_size - 0.5 - column
                        v = (y + 0.5) / grid_size - 0.5 - row
                        cost += weights[1] * min(
                            (pixel_disparity - _evaluate_plane(planes, segment, u, v)) ** 2, MAX_RESIDUAL**2
                        )
                    if cost < min_cost:
                        min_cost, segments[y, x] = cost, segment


@jit_inline
def _add_observation(sums: np.ndarray, segment: int, u: float, v: float, value: float, weight: float) -> None:
    terms = (u, v, 1.0, value)
    for row in range(3):
        for column in range(4):
            sums[segment, row, column] += weight * terms[row] * terms[column]


@jit_kernel
def accumulate_normal_equations(
    disparity: np.ndarray,
    confidence: np.ndarray,
    segments: np.ndarray,
    planes: np.ndarray,
    grid_size: int,
    tolerance: float,
    hinge_weight: float,
    sums: np.ndarray,
) -> None:
    """Accumulate the (S, 3, 4) least-squares systems `sums` from every second pixel.

    A pixel's weight is its `confidence`, reduced by its residual from the current plane. Two planes
    that nearly meet at their border are coupled with `hinge_weight`.
    """
    height, width = segments.shape
    column_count = -(-width // grid_size)
    for y in range(height):
        for x in range(y % 2, width, 2):
            segment = segments[y, x]
            u, v = _to_segment_coordinates(segment, column_count, grid_size, y, x)
            plane_disparity = _evaluate_plane(planes, segment, u, v)
            value = np.float64(disparity[y, x])
            weight = confidence[y, x] / (1 + ((value - plane_disparity) / tolerance) ** 2) ** 2
            _add_observation(sums, segment, u, v, value, weight)
            for adjacent in (segments[min(y + 1, height - 1), x], segments[y, min(x + 1, width - 1)]):
                if adjacent != segment:
                    s, t = _to_segment_coordinates(adjacent, column_count, grid_size, y, x)
                    adjacent_disparity = _evaluate_plane(planes, adjacent, s, t)
                    weight = hinge_weight / (1 + ((plane_disparity - adjacent_disparity) / (2 * tolerance)) ** 2) ** 2
                    _add_observation(sums, segment, u, v, adjacent_disparity, weight)
                    _add_observation(sums, adjacent, s, t, plane_disparity, weight)


@jit_kernel
def evaluate_planes(segments: np.ndarray, planes: np.ndarray, grid_size: int, disparity: np.ndarray) -> None:
    """Write the value of each pixel's plane, from (S, 3) `planes`, to (H, W) `disparity`."""
    column_count = -(-segments.shape[1] // grid_size)
    for y in range(segments.shape[0]):
        for x in range(segments.shape[1]):
            u, v = _to_segment_coordinates(segments[y, x], column_count, grid_size, y, x)
            disparity[y, x] = _evaluate_plane(planes, segments[y, x], u, v)
