"""Segmentation and disparity metrics."""

from pc3d.metrics.segmentation import Confusion

__all__ = ["Confusion"]
