"""The shape of each point's neighbourhood, from the eigenvalues of its covariance."""

from torch import Tensor

from pc3d.ops.backend import can_use_triton, is_on_accelerator
from pc3d.ops.tensors import to_tensor
from pc3d_kernels.cpu.points import covariance_features as cpu_kernels
from pc3d_kernels.cuda.points import covariance_features as cuda_kernels


def compute_covariance_features(xyz: Tensor, neighbours: Tensor) -> Tensor:
    """Return (6, N) float32 features, for (N, k) `neighbours` whose first column is the point.

    The rows are the three principal standard deviations in descending order, the vertical standard
    deviation, the normal's verticality (0-1), and the point's height above the neighbours' mean.
    """
    neighbours = neighbours.int()
    if can_use_triton(xyz):
        from pc3d_kernels.cuda.points import triton_geometry

        return triton_geometry.compute_covariance_features(xyz, neighbours)
    if is_on_accelerator(xyz):
        return cuda_kernels.compute_covariance_features(xyz, neighbours)
    return to_tensor(cpu_kernels.compute_covariance_features(xyz.numpy(), neighbours.numpy()))
