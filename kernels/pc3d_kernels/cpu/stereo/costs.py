"""The census transform, and the matching cost volume computed from it.

A volume is (rows, columns, D) uint8. Each row and column is a block of 2 x 2 pixels, and each of
the D indices one pixel of disparity. D is a multiple of `BYTE_LANES`.
"""

from typing import Any

import numpy as np

from pc3d_kernels.cpu.runtime import jit_inline, jit_kernel
from pc3d_kernels.cpu.simd import (
    BYTE_LANES,
    average_lanes,
    broadcast_scalar,
    count_bits,
    load_vector,
    maximum,
    minimum,
    select_lanes,
    store_vector,
)

GRADIENT_PLANE = 3  # the plane that follows the three bytes of a census code
GRADIENT_CAP = 24


@jit_kernel
def compute_census(image: np.ndarray, neighbour_offsets: np.ndarray, border_width: int, planes: np.ndarray) -> None:
    """Set one bit for each of a pixel's neighbours that is darker than it.

    Args:
        image: uint8, padded by `border_width` pixels on every side.
        neighbour_offsets: (24, 2) offsets y, x.
        planes: (H, 4, W) uint8, W a multiple of `BYTE_LANES`. The gradient plane is not written.
    """
    for y in range(planes.shape[0]):
        for x in range(0, planes.shape[2], BYTE_LANES):
            centre = load_vector(image, (y + border_width, x + border_width), BYTE_LANES)
            for plane in range(GRADIENT_PLANE):
                code = broadcast_scalar(np.uint8(0), BYTE_LANES)
                for bit in range(8 * plane, 8 * plane + 8):
                    index = (y + border_width + neighbour_offsets[bit, 0], x + border_width + neighbour_offsets[bit, 1])
                    code = code + code
                    code = select_lanes(load_vector(image, index, BYTE_LANES) < centre, code + 1, code)
                store_vector(planes, (y, plane, x), code)


@jit_inline
def _compute_pixel_costs(left: Any, right: Any, y: int, x: int, right_x: int) -> Any:
    """Return the costs of left pixel (y, x) against the mirrored right row from `right_x`."""
    row, column = np.uint64(y), np.uint64(x)  # unsigned indices need no wraparound check
    hamming = count_bits(load_vector(right, (y, 0, right_x), BYTE_LANES) ^ left[row, 0, column])
    hamming += count_bits(load_vector(right, (y, 1, right_x), BYTE_LANES) ^ left[row, 1, column])
    hamming += count_bits(load_vector(right, (y, 2, right_x), BYTE_LANES) ^ left[row, 2, column])
    left_gradient = left[row, GRADIENT_PLANE, column]
    right_gradient = load_vector(right, (y, GRADIENT_PLANE, right_x), BYTE_LANES)
    return (
        hamming
        + hamming
        + hamming
        + minimum(maximum(left_gradient, right_gradient) - minimum(left_gradient, right_gradient), GRADIENT_CAP)
    )


@jit_kernel
def compute_block_costs(
    left: np.ndarray,
    right: np.ndarray,
    min_costs: np.ndarray,
    max_costs: np.ndarray,
    costs: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Fill rows `start` to `stop` with block means of 3 x census distance + gradient difference.

    Args:
        left, right: (2 * rows, 4, ...) uint8 planes. `right` is mirrored so that disparities
            are adjacent in memory: at index k, left pixel x matches right pixel `W - 1 - x + k`.
        min_costs: (D,) uint8 lower bound per disparity, which excludes the vector padding.
        max_costs: uint8 upper bound per right column, for the columns outside the image.
    """
    _, column_count, disparity_count = costs.shape
    for row in range(start, stop):
        y = 2 * row
        for d in range(0, disparity_count, BYTE_LANES):
            min_cost = load_vector(min_costs, d, BYTE_LANES)
            for column in range(column_count):
                x, right_x = 2 * column, 2 * (column_count - column) - 1 + d
                upper_cost = average_lanes(
                    _compute_pixel_costs(left, right, y, x, right_x),
                    _compute_pixel_costs(left, right, y, x + 1, right_x - 1),
                )
                lower_cost = average_lanes(
                    _compute_pixel_costs(left, right, y + 1, x, right_x),
                    _compute_pixel_costs(left, right, y + 1, x + 1, right_x - 1),
                )
                cost = minimum(average_lanes(upper_cost, lower_cost), load_vector(max_costs, right_x, BYTE_LANES))
                store_vector(costs, (row, column, d), maximum(cost, min_cost))


@jit_inline
def _blur_binomial(previous: Any, current: Any, following: Any) -> Any:
    return average_lanes(average_lanes(previous, following), current)


@jit_inline
def _blur_column(costs: Any, row: int, column: int, d: int) -> Any:
    return _blur_binomial(
        load_vector(costs, (max(row - 1, 0), column, d), BYTE_LANES),
        load_vector(costs, (row, column, d), BYTE_LANES),
        load_vector(costs, (min(row + 1, len(costs) - 1), column, d), BYTE_LANES),
    )


@jit_kernel
def blur_costs(costs: np.ndarray, blurred: np.ndarray, start: int, stop: int) -> None:
    """Blur rows `start` to `stop` of a volume with the kernel [1, 2, 1] in y and then in x."""
    _, column_count, disparity_count = costs.shape
    for row in range(start, stop):
        for d in range(0, disparity_count, BYTE_LANES):
            previous = current = _blur_column(costs, row, 0, d)
            for column in range(column_count):
                following = _blur_column(costs, row, min(column + 1, column_count - 1), d)
                store_vector(blurred, (row, column, d), _blur_binomial(previous, current, following))
                previous, current = current, following
