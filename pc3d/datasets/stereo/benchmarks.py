"""The stereo benchmarks in their published layouts, and a user's directory of pairs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pc3d.core.errors import InputError
from pc3d.datasets import street
from pc3d.datasets.base import compute_file_fingerprint, find_dataset_root, parse_frame_range, require_file
from pc3d.stereo.disparity import find_occlusions
from pc3d.stereo.io.disparity_io import DISPARITY_EXTENSIONS, read_map
from pc3d.stereo.io.images import StereoPair, read_raw_image
from pc3d.stereo.mapping.sequences import find_pairs

_SCENE_FLOW_MAX_DISPARITY = 192  # px; published scores exclude larger disparities
_LEGACY_FULL_WIDTHS = {"disp2": 1800, "disp1": 1320}  # of Middlebury 2003, and of 2005 and 2006


class DisparityGroundTruth(NamedTuple):
    """The ground truth of a pair, as (H, W) images.

    Attributes:
        regions: float32 ground-truth disparities in pixels, NaN where unknown, by region; the narrowest first.
        foreground: the mask of KITTI 2015's moving objects.
        max_disparity: the value to which Middlebury clips an estimate.
    """

    regions: dict[str, np.ndarray]
    foreground: np.ndarray | None = None
    max_disparity: float | None = None

    @property
    def non_occluded(self) -> np.ndarray:
        """The disparity of the pixels visible in both views, or of all pixels if occlusions are unknown."""
        return next(iter(self.regions.values()))

    @property
    def disparity(self) -> np.ndarray:
        """The disparity of the largest region with ground truth."""
        return self.regions["all"] if "all" in self.regions else self.regions["non-occluded"]


@dataclass(frozen=True)
class StereoSample:
    """A lazily read pair. `read_ground_truth` is None if it has no ground truth."""

    name: str
    files: tuple[Path, ...]
    read_pair: Callable[[], StereoPair] = field(repr=False)
    read_ground_truth: Callable[[], DisparityGroundTruth] | None = field(default=None, repr=False)

    @classmethod
    def from_files(
        cls, name: str, left: Path, right: Path | None, read_ground_truth: Callable[[], DisparityGroundTruth] | None
    ) -> StereoSample:
        files = tuple(require_file(path, "the image") for path in (left, right) if path)
        return cls(name, files, partial(StereoPair.from_images, left, right), read_ground_truth)

    def compute_fingerprint(self) -> str:
        return compute_file_fingerprint(self.files[0]) if self.files else self.name


@dataclass(frozen=True)
class StereoDataset:
    """A directory layout and its evaluation protocol.

    Attributes:
        find_samples: lists a split's samples under a directory.
        threshold: the error in pixels above which confidence metrics count a pixel as wrong.
        pooled: whether pixels are counted over all pairs, or each pair's scores averaged.
        default_splits: the splits to try when none is named; the first with samples is used.
    """

    find_samples: Callable[[Path, str], list[StereoSample]]
    threshold: float
    pooled: bool
    default_splits: tuple[str, ...] = ("all",)

    def list_samples(self, directory: Path, split: str | None) -> tuple[str, list[StereoSample]]:
        """Return the split's name and its samples. Raise `InputError` if there are none."""
        for name in (split,) if split else self.default_splits:
            if samples := self.find_samples(directory, name):
                return name, samples
        raise InputError(f"{directory}: it contains no pair of split {name!r}; check the directory and the split")


def _find_kitti_samples(
    year: str, cameras: tuple[str, ...], suffix: str, train_count: int, directory: Path, split: str
) -> list[StereoSample]:
    """List a KITTI split. `cameras` are the left and right image directories, in order of preference."""
    subdirectories = ("training", f"kitti{year}", f"kitti{year}/training")
    expected_layout = f"training/{{{cameras[-2]},{cameras[-1]},disp_noc{suffix}}}"
    root = find_dataset_root(directory, f"disp_noc{suffix}/*_10.png", subdirectories, expected_layout)
    left, right = cameras[:2] if (root / cameras[0]).is_dir() else cameras[-2:]
    frames = parse_frame_range(split, {"train": f"0-{train_count - 1}", "valid": f"{train_count}-199", "all": "0-199"})

    names = (f"{frame_index:06}_10.png" for frame_index in frames)
    return [
        StereoSample.from_files(
            name[:-4], root / left / name, root / right / name, partial(_read_kitti_ground_truth, root, suffix, name)
        )
        for name in names
        if (root / f"disp_noc{suffix}" / name).exists()
    ]


def _read_kitti_ground_truth(root: Path, suffix: str, name: str) -> DisparityGroundTruth:
    paths = {"non-occluded": f"disp_noc{suffix}", "all": f"disp_occ{suffix}"}
    regions = {
        region: read_map(root / subdirectory / name, "kitti")
        for region, subdirectory in paths.items()
        if (root / subdirectory / name).exists()
    }
    object_map_path = root / "obj_map" / name
    return DisparityGroundTruth(regions, read_raw_image(object_map_path) > 0 if object_map_path.exists() else None)


def _find_middlebury_samples(directory: Path, split: str) -> list[StereoSample]:
    """List the scenes of 2003-2006 for the split "train", and otherwise those of 2014 at one resolution."""
    if split == "train":
        root = find_dataset_root(directory, "200[356]/*/disp[12].png", ["middlebury"], "2003, 2005 or 2006")
        return [_build_legacy_scene_sample(path) for path in sorted(root.glob("200[356]/*/disp[12].png"))]
    if split not in ("valid", "all", "Q", "H", "F"):
        raise InputError(f"Middlebury has no split {split!r}; use train, valid, or Q, H or F")
    prefixes = ("", "MiddEval3/", "middlebury/MiddEval3/")
    sizes = split if split in ("Q", "H", "F") else "QHF"
    subdirectories = [f"{prefix}training{size}" for prefix in prefixes for size in sizes]
    return _find_scene_samples(
        find_dataset_root(directory, "*/disp0*.pfm", subdirectories, "MiddEval3/trainingQ, H or F")
    )


def _find_eth3d_samples(directory: Path, split: str) -> list[StereoSample]:
    if split not in ("train", "all"):
        raise InputError(f"ETH3D has no split {split!r}; use all")
    subdirectories = ("two_view_training", "eth3d", "eth3d/two_view_training")
    return _find_scene_samples(find_dataset_root(directory, "*/im0.png", subdirectories, "two_view_training"))


def _find_scene_samples(root: Path) -> list[StereoSample]:
    return [
        StereoSample.from_files(
            left.parent.name, left, left.with_name("im1.png"), partial(_read_scene_ground_truth, left.parent)
        )
        for left in sorted(root.glob("*/im0.png"))
    ]


def _read_scene_ground_truth(scene: Path) -> DisparityGroundTruth:
    # ETH3D's ground truth is a separate archive, which may be unpacked beside the images.
    ground_truth_directory = scene.parent.with_name(f"{scene.parent.name}_gt") / scene.name
    paths = [scene / "disp0.pfm", ground_truth_directory / "disp0GT.pfm"]
    path = next((path for path in paths if path.exists()), scene / "disp0GT.pfm")
    regions = {"all": read_map(require_file(path, "the ground-truth disparity"))}
    if (mask := path.with_name("mask0nocc.png")).exists():
        visible_mask = _validate_mask(read_raw_image(mask), regions["all"], mask) == 255
        regions = {"non-occluded": np.where(visible_mask, regions["all"], np.nan)} | regions
    calibration_path = scene / "calib.txt"
    ndisp_match = (
        re.search(rb"ndisp\s*=\s*(\d{1,9})", calibration_path.read_bytes()) if calibration_path.exists() else None
    )
    return DisparityGroundTruth(regions, max_disparity=float(ndisp_match[1]) if ndisp_match else None)


def _build_legacy_scene_sample(path: Path) -> StereoSample:
    stem, view_index = "im" if path.stem == "disp2" else "view", int(path.stem[-1])

    views = [path.with_stem(f"{stem}{n}") for n in (view_index, view_index + 4)]
    read_ground_truth = partial(_read_legacy_scene_ground_truth, path, view_index)
    return StereoSample.from_files(f"{path.parts[-3]}/{path.parts[-2]}", views[0], views[1], read_ground_truth)


def _read_legacy_scene_ground_truth(path: Path, view_index: int) -> DisparityGroundTruth:
    raw_images = [
        np.atleast_3d(read_raw_image(require_file(path.with_stem(f"disp{n}"), "the ground truth")))[..., 0]
        for n in (view_index, view_index + 4)
    ]
    # Stored disparities are in pixels of the full-size image.
    scale = max(1, round(_LEGACY_FULL_WIDTHS[path.stem] / raw_images[0].shape[1]))
    left, right = (read_map(image, "disparity") / scale for image in raw_images)
    right_x = np.rint(np.arange(left.shape[1]) - np.nan_to_num(left)).astype(int)
    visible_mask = (right_x >= 0) & (np.abs(np.take_along_axis(right, right_x.clip(0), 1) - left) <= 1)
    return DisparityGroundTruth({"non-occluded": np.where(visible_mask, left, np.nan), "all": left})


def _find_scene_flow_samples(directory: Path, split: str) -> list[StereoSample]:
    """List a Scene Flow split, in the published layout or in the one that PSMNet expects."""
    if split not in ("train", "test", "valid"):
        raise InputError(f"Scene Flow has no split {split!r}; use train or test")
    subdirectories = ("sceneflow", *(f"sceneflow/{part}" for part in ("FlyingThings3D", "Monkaa")))
    marker = "*frames_*pass"
    if not any(directory.glob(f"*/{marker}")):
        directory = find_dataset_root(directory, marker, subdirectories, "FlyingThings3D/{frames_cleanpass,disparity}")
        directory = directory.parent if directory.parent.name == "sceneflow" else directory

    samples: dict[Path, StereoSample] = {}
    for frame_directory in sorted(
        [*directory.glob(marker), *directory.glob(f"*/{marker}")]
    ):  # cleanpass before finalpass
        prefix = frame_directory.name[: frame_directory.name.index("frames_")]
        names = (f"{prefix}frames_disparity", f"{prefix}disparity")
        disparity_directory = frame_directory.with_name(names[not frame_directory.with_name(names[0]).is_dir()])
        for left in sorted(frame_directory.rglob("left/*.png", recurse_symlinks=True)):
            relative_path = left.relative_to(frame_directory).with_suffix("")
            path = disparity_directory / f"{relative_path}.pfm"
            if ("TEST" in relative_path.parts) == (split != "train") and path not in samples:
                right = left.parents[1] / "right" / left.name
                read_ground_truth = partial(_read_scene_flow_ground_truth, path)
                samples[path] = StereoSample.from_files(relative_path.as_posix(), left, right, read_ground_truth)
    return list(samples.values())


def _read_scene_flow_ground_truth(path: Path) -> DisparityGroundTruth:
    disparity = read_map(require_file(path, "the ground-truth disparity"))
    return DisparityGroundTruth({"all": np.where(disparity < _SCENE_FLOW_MAX_DISPARITY, disparity, np.nan)})


def _find_custom_samples(directory: Path, split: str) -> list[StereoSample]:
    """List the rectified pairs in `left` and `right`, or in `directory`, with any files in `disparity`."""
    directory = directory / split if (directory / split).is_dir() else directory
    sides = (directory / "left", directory / "right") if (directory / "left").is_dir() else (directory, None)

    samples = []
    for left, right in find_pairs(*sides):
        path = find_disparity_file(directory / "disparity", left.stem)
        read_ground_truth = partial(_read_custom_ground_truth, path) if path else None
        samples.append(StereoSample.from_files(left.stem, left, right, read_ground_truth))
    return samples


def _read_custom_ground_truth(path: Path) -> DisparityGroundTruth:
    return DisparityGroundTruth({"all": read_disparity(path)})


def _find_generated_samples(directory: Path, split: str) -> list[StereoSample]:
    return [
        StereoSample(
            f"seed-{seed}", (), partial(_read_generated_pair, seed), partial(_read_generated_ground_truth, seed)
        )
        for seed in street.parse_seed_range(split)
    ]


_generate_scene = lru_cache(1)(street.generate)  # a pair and its ground truth share one rendering


def _read_generated_pair(seed: int) -> StereoPair:
    scene = _generate_scene(seed)
    return StereoPair.from_images(scene.left, scene.right)


def _read_generated_ground_truth(seed: int) -> DisparityGroundTruth:
    disparity = np.nan_to_num(_generate_scene(seed).disparity)  # the sky is at infinity
    _generate_scene.cache_clear()
    return DisparityGroundTruth(
        {"non-occluded": np.where(find_occlusions(disparity), np.nan, disparity), "all": disparity}
    )


def find_disparity_file(directory: Path, name: str) -> Path | None:
    """Return the file of the sample `name`, also in Middlebury's and KITTI 2015's submission layouts."""
    paths = [directory / prefix / f"{name}{suffix}" for prefix in ("", "disp_0") for suffix in DISPARITY_EXTENSIONS] + [
        path for path in sorted((directory / name).glob("disp0*.pfm")) if path.stem != "disp0GT"
    ]
    return next((path for path in paths if path.is_file()), None)


def read_disparity(path: Path) -> np.ndarray:
    """Read an (H, W) float32 disparity in pixels. A PNG file is decoded with KITTI's scale."""
    return read_map(path, "kitti" if path.suffix == ".png" else "disparity")


def _validate_mask(mask: np.ndarray, disparity: np.ndarray, path: Path) -> np.ndarray:
    if mask.shape[:2] != disparity.shape:
        raise InputError(f"{path}: the mask has shape {mask.shape[:2]}, expected {disparity.shape}; unpack it again")
    return np.atleast_3d(mask)[..., 0]


_KITTI_2012 = partial(_find_kitti_samples, "2012", ("colored_0", "colored_1", "image_0", "image_1"), "", 150)
_KITTI_2015 = partial(_find_kitti_samples, "2015", ("image_2", "image_3"), "_0", 160)
STEREO_DATASETS = {
    "kitti2012": StereoDataset(_KITTI_2012, 3, pooled=True),
    "kitti2015": StereoDataset(_KITTI_2015, 3, pooled=True),
    "middlebury": StereoDataset(_find_middlebury_samples, 1, pooled=False, default_splits=("valid",)),
    "eth3d": StereoDataset(_find_eth3d_samples, 1, pooled=False),
    "sceneflow": StereoDataset(_find_scene_flow_samples, 3, pooled=False, default_splits=("test", "train")),
    "pairs": StereoDataset(_find_custom_samples, 3, pooled=True),
    "generated-stereo": StereoDataset(_find_generated_samples, 3, pooled=True, default_splits=("valid",)),
}


def get_stereo_dataset(name: str) -> StereoDataset:
    if name not in STEREO_DATASETS:
        raise InputError(f"there is no stereo data set {name!r}; use {', '.join(STEREO_DATASETS)}")
    return STEREO_DATASETS[name]
