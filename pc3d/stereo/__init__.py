"""From a stereo pair to a metric, coloured point cloud."""

from pc3d.stereo import classic
from pc3d.stereo.cameras.chessboard import Calibration, calibrate
from pc3d.stereo.cameras.rectification import rectify
from pc3d.stereo.cameras.rig import Rig
from pc3d.stereo.disparity import Match
from pc3d.stereo.io.disparity_io import read_map, render_disparity, write_disparity
from pc3d.stereo.mapping.poses import read_poses
from pc3d.stereo.mapping.sequences import find_pairs
from pc3d.stereo.matcher import MATCHERS, match
from pc3d.stereo.reconstruction.reconstruction import StereoCloud, lift, lift_map, reconstruct

__all__ = [
    "MATCHERS",
    "Calibration",
    "Match",
    "Rig",
    "StereoCloud",
    "calibrate",
    "classic",
    "find_pairs",
    "lift",
    "lift_map",
    "match",
    "read_map",
    "read_poses",
    "reconstruct",
    "rectify",
    "render_disparity",
    "write_disparity",
]
