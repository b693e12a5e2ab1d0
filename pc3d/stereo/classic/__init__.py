"""The composable parts of the classic pipeline. Set a part's options with `functools.partial`."""

from pc3d.stereo.classic.aggregation import across_disparities, box, cross, gaussian, shiftable
from pc3d.stereo.classic.confidence import CONFIDENCE_MEASURES
from pc3d.stereo.classic.costs import census, gradient, mixed, ncc, rank, sad, ssd, zncc
from pc3d.stereo.classic.optimisers import scanline, semi_global
from pc3d.stereo.classic.pipeline import Pipeline
from pc3d.stereo.classic.refinement import bilateral, fill, median
from pc3d.stereo.matching.plane_fitting import slanted_plane

__all__ = [
    "CONFIDENCE_MEASURES",
    "Pipeline",
    "across_disparities",
    "bilateral",
    "box",
    "census",
    "cross",
    "fill",
    "gaussian",
    "gradient",
    "median",
    "mixed",
    "ncc",
    "rank",
    "sad",
    "scanline",
    "semi_global",
    "shiftable",
    "slanted_plane",
    "ssd",
    "zncc",
]
