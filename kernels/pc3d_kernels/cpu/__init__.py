"""Numba kernels. Inputs are not validated: callers pass contiguous arrays of the stated dtypes."""
