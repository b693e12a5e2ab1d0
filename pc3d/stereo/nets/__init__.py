"""Learned stereo. Importing this loads torch."""

from pc3d.stereo.nets.checkpoint_import import import_psmnet
from pc3d.stereo.nets.inference import LearnedCost, upscale_image
from pc3d.stereo.nets.model import NETWORKS, StereoModel, build

__all__ = ["NETWORKS", "LearnedCost", "StereoModel", "build", "import_psmnet", "upscale_image"]
