"""Conversion of disparity maps to filtered, metric point clouds."""
