"""Kernels on images, cost volumes and disparity maps."""
