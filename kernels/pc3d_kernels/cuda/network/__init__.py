"""Triton kernels of the network's layers."""
