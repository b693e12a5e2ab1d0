"""Synthetic stereo pairs with known disparities."""

import cv2
import numpy as np

from pc3d.stereo import Rig

RIG = Rig(focal=400, cx=160, cy=120, baseline=0.1)  # 8 px is 5 m


def make_texture(seed=0, shape=(240, 320)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def make_shifted_pair(shift=8, shape=(240, 320)):
    wide_image = make_texture(shape=(shape[0], shape[1] + abs(shift)))
    views = wide_image[:, : shape[1]].copy(), wide_image[:, abs(shift) :].copy()
    return views if shift >= 0 else views[::-1]


def make_slanted_pair(disparity_by_row):
    right = cv2.GaussianBlur(make_texture(), (0, 0), 1)
    y, x = np.indices(right.shape, np.float32)
    x -= disparity_by_row[:, None]
    return cv2.remap(right, x, y, cv2.INTER_CUBIC), right


def add_box(left, right):
    """Paste in a box at 20 px, which is 2 m."""
    left[70:170, 120:220] = right[70:170, 100:200] = make_texture(1, (100, 100))
    return left, right


def compute_inlier_fraction(disparity, ground_truth):
    return np.mean(abs(disparity - ground_truth) < 0.25)
