"""Accuracy of a stereo model with other cameras: grey, blurred, smaller, pitched, and at other heights.

    python -m tools.checks.camera_robustness --data DIR     (DIR holds kitti2015)

Most pairs derive from KITTI 2015's validation pairs; rotating a rectified rig about its baseline
only warps both images. No real pair has another height, so those are generated.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

import pc3d
from pc3d import datasets
from pc3d.core.classes import STEREO_STREET
from pc3d.datasets import street
from pc3d.metrics import Confusion
from pc3d.stereo import Rig
from pc3d.stereo.io.images import StereoPair, to_grey

# Left and right image, the rig, and the left image's class indices.
LabelledPair = tuple[np.ndarray, np.ndarray, Rig, np.ndarray]


def blur_image(image: np.ndarray) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), 1)


def iterate_real_pairs(
    data: Path, transform: Callable[[np.ndarray], np.ndarray] = np.asarray, pitch: float = 0
) -> Iterator[LabelledPair]:
    """Yield the validation pairs with `transform` applied to both images. `pitch` is in degrees, downward."""
    for sample in datasets.get_dataset("kitti2015-semantics").list_samples(data, "valid"):
        left, right, calib, label_path = sample.files
        pair, rig = StereoPair.from_images(left, right), Rig.load(calib)
        ids = np.asarray(cv2.imread(str(label_path), cv2.IMREAD_UNCHANGED))
        camera = np.array([[rig.focal, 0, rig.cx], [0, rig.focal, rig.cy], [0, 0, 1]])
        warp = camera @ cv2.Rodrigues(np.radians([pitch, 0, 0]))[0] @ np.linalg.inv(camera)
        images = transform(pair.left), transform(pair.right)
        warped_left, warped_right = (cv2.warpPerspective(image, warp, ids.shape[::-1]) for image in images)
        ids = cv2.warpPerspective(ids, warp, ids.shape[::-1], flags=cv2.INTER_NEAREST)
        yield warped_left, warped_right, rig, STEREO_STREET.from_codes(ids, "cityscapes")


def downscale_pairs(pairs: Iterator[LabelledPair]) -> Iterator[LabelledPair]:
    for left, right, rig, ground_truth in pairs:
        size = ground_truth[::2, ::2].shape[::-1]
        small_left, small_right = (cv2.resize(x, size, interpolation=cv2.INTER_AREA) for x in (left, right))
        small_rig = Rig(focal=rig.focal / 2, cx=rig.cx / 2, cy=rig.cy / 2, baseline=rig.baseline)
        yield small_left, small_right, small_rig, ground_truth[::2, ::2]


def generate_pairs(height: float) -> Iterator[LabelledPair]:
    for seed in range(6):
        scene = street.generate(seed, camera_height=height)
        ground_truth = STEREO_STREET.from_codes(scene.pixel_labels, "semantickitti")
        yield scene.left, scene.right, scene.rig, ground_truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="stereo-street")
    args = parser.parse_args()
    segmenter = pc3d.Segmenter.load(args.model)
    cameras = {
        "real, as recorded": iterate_real_pairs(args.data),
        "real, grey": iterate_real_pairs(args.data, to_grey),
        "real, blurred": iterate_real_pairs(args.data, blur_image),
        "real, half the size": downscale_pairs(iterate_real_pairs(args.data)),
        **{f"real, {p} degrees down": iterate_real_pairs(args.data, pitch=p) for p in (-5, 5, 10)},
        **{f"generated, {h} m up": generate_pairs(h) for h in (0.8, 1.65, 3)},
    }
    for name, pairs in cameras.items():
        with_texture, without_texture = (Confusion.empty(STEREO_STREET.names) for _ in range(2))
        for left, right, rig, ground_truth in pairs:
            cloud = pc3d.stereo.reconstruct(left, right, rig)
            x, y = np.asarray(cloud.pixels).T
            with_texture.add(ground_truth[y, x], segmenter(cloud).labels)
            cloud.texture = None
            without_texture.add(ground_truth[y, x], segmenter(cloud).labels)
        scores = f"{100 * with_texture.accuracy:.1f}, and {100 * without_texture.accuracy:.1f} without texture"
        print(f"{name:<24} accuracy {scores}", flush=True)


if __name__ == "__main__":
    main()
