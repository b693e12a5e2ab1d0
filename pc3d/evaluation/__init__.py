"""Evaluation on every raw point or pixel, under each benchmark's protocol."""

from pc3d.evaluation.disparity import DisparityReport, evaluate_stereo
from pc3d.evaluation.report import SegmentationMetrics, SegmentationReport
from pc3d.evaluation.segmentation import evaluate, write_predictions

__all__ = [
    "DisparityReport",
    "SegmentationMetrics",
    "SegmentationReport",
    "evaluate",
    "evaluate_stereo",
    "write_predictions",
]
