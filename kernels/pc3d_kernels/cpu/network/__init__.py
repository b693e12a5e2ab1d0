"""Kernels of the network's layers, forward and backward."""
