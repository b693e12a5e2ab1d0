"""Kernels on point coordinates: voxel grids, neighbour search, sampling and covariances."""
