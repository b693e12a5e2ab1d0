"""Semi-global paths as a Triton kernel: each program aggregates all disparities of one column."""

# Triton interprets parameter annotations, so only constexpr parameters are annotated.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl
from torch import Tensor

from pc3d_kernels.cuda.runtime import launch_kernel

WARP_COUNT = 1


@triton.jit
def paths_kernel(
    costs, penalties_p2, out, row_count, column_count, disparity_count, penalty_p1,
    PADDED_COUNT: tl.constexpr,
):  # fmt: skip
    disparity = tl.arange(0, PADDED_COUNT)
    previous = tl.zeros((PADDED_COUNT,), tl.int32)
    block = tl.program_id(0).to(tl.int64)
    while block < row_count * column_count:
        lower = tl.gather(previous, tl.maximum(disparity - 1, 0), 0)
        upper = tl.gather(previous, tl.minimum(disparity + 1, disparity_count - 1), 0)
        penalty = tl.minimum(tl.minimum(previous, tl.minimum(lower, upper) + penalty_p1), tl.load(penalties_p2 + block))
        current = tl.load(costs + block * disparity_count + disparity, disparity < disparity_count, 999) + penalty
        tl.store(out + block * disparity_count + disparity, current, disparity < disparity_count)
        previous = current - tl.min(current)
        block += column_count


def aggregate_downward_paths(costs: Tensor, penalty_p1: int, penalties_p2: Tensor) -> Tensor:
    """Return the downward path costs of (rows, columns, D) int16 `costs`, in the same layout."""
    costs, out = costs.contiguous(), costs.new_empty(costs.shape)
    launch_kernel(
        paths_kernel, costs.shape[1], costs, penalties_p2.contiguous(), out, *costs.shape,
        penalty_p1, triton.next_power_of_2(costs.shape[2]), num_warps=WARP_COUNT,
    )  # fmt: skip
    return out
