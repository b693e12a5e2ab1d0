"""Optimised array and tensor kernels of pc3d. This package is not a public interface."""
