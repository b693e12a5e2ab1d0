"""Device kernels on point coordinates: voxel grids, neighbour search and covariances."""
