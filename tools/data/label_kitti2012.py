"""Make the model-labelled data sets from KITTI 2012, whose ground truth disparities are laser maps.

    pip install transformers
    python -m tools.data.label_kitti2012 --data DIR

DIR holds kitti2012, kitti2015 and semantickitti with its colour images; only their training splits
are read. Each frame is labelled from its image and from its geometry, whose errors differ.
It is written to DIR/model-labelled as a map, as several single scans and as a stereo cloud.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

import pc3d
from pc3d.core.classes import SEMANTICKITTI, STEREO_STREET
from pc3d.datasets import Sample
from pc3d.datasets.base import require_file
from pc3d.datasets.segmentation import kitti_stereo_semantics, model_labelled
from pc3d.datasets.stereo.benchmarks import StereoSample, get_stereo_dataset
from pc3d.models import Model
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import voxelize_points
from pc3d.ops.random_sampling import compute_rank_priorities
from pc3d.stereo import Rig
from pc3d.stereo.io.images import read_raw_image
from tools.data import image_labeller
from tools.data.image_labeller import Backbone, LabelledImage
from tools.data.scan_simulation import PAVED_IDS, simulate_rescan

KITTI2012 = get_stereo_dataset("kitti2012")
# An image's width identifies its recording date. This is the date of SemanticKITTI's sequence 08.
VALIDATION_WIDTH = 1226
# The grey cameras' focal length and principal point on the other days.
CAMERAS = {
    1242: (721.5377, 609.5593, 172.854),
    1224: (707.0493, 604.0814, 180.5066),
    1238: (718.3351, 600.3891, 181.5122),
    1241: (718.856, 607.1928, 185.2157),
}
BASELINE = 0.5372
PAVED_LABELS = SEMANTICKITTI.from_codes(np.array(PAVED_IDS), "semantickitti")
MIN_PROBABILITY = 0.6  # below this, a point stays unlabelled
SCAN_COUNT = 5  # simulated per frame
ROTATION_COUNT = 3  # of each frame, per model


def load_laser_examples(samples: list[Sample], backbone: Backbone) -> Iterator[LabelledImage]:
    """Yield the first, middle and last image of each sequence, with its scan's labels."""
    for _, group in groupby(samples, lambda sample: sample.name[:2]):
        frames = list(group)
        for index in sorted({0, len(frames) // 2, len(frames) - 1}):
            image, _, calib, scan_file, _ = frames[index].files
            view, rig, scan = (backbone.extract_features(image), Rig.load(calib), pc3d.read(scan_file))
            pixels = rig.project(rig.from_velodyne(scan.xyz))
            labels = SEMANTICKITTI.from_codes(np.asarray(scan.labels), "semantickitti")
            valid_mask = ((pixels >= 0) & (pixels < (view.width, view.height))).all(1) & (labels >= 0)
            yield LabelledImage(view, pixels[valid_mask], np.eye(len(SEMANTICKITTI), dtype=bool)[labels[valid_mask]])


def load_annotated_examples(samples: list[Sample], backbone: Backbone) -> Iterator[LabelledImage]:
    """Yield KITTI 2015's images, whose classes each allow several of SemanticKITTI's."""
    ids = np.array(SEMANTICKITTI.get_output_codes("semantickitti"))
    coarse = STEREO_STREET.from_codes(ids, "semantickitti")
    for sample in samples:
        labels = STEREO_STREET.from_codes(read_raw_image(sample.files[-1]), "cityscapes")
        labels[: -image_labeller.CROP_ROWS] = -1
        y, x = np.nonzero(labels >= 0)
        view = backbone.extract_features(sample.files[0])
        yield LabelledImage(view, np.column_stack([x, y]), labels[y, x, None] == coarse)


@torch.no_grad()
def predict_from_geometry(xyz: np.ndarray, models: Sequence[Model]) -> np.ndarray:
    """Return (N, classes) probabilities: the mean over models, and over rotations of the cloud."""
    probabilities = []
    for seed, model in enumerate([*models] * ROTATION_COUNT):
        rotation = cv2.Rodrigues(np.array([0, 0, 2.4 * seed]))[0]
        points = PointSet.from_cloud(pc3d.PointCloud(xyz @ rotation), model.card.preprocessing.required_attributes)
        voxels, grid = voxelize_points(points, model.card.preprocessing.grid_size)
        logits = model.network(*model.card.build_training_batch(voxels, compute_rank_priorities(len(voxels), seed)))
        probabilities.append(logits.softmax(dim=1).numpy()[grid.cell_of_row])
    return np.mean(probabilities, axis=0)


def fuse_probabilities(image_probabilities: np.ndarray, geometry_probabilities: np.ndarray) -> np.ndarray:
    """Return labels from the product of two smoothed (N, classes) distributions, or -1 if uncertain."""
    image_probabilities = image_probabilities + 0.01
    # The image separates paving from grass, but geometry (kerbs) separates the paved classes.
    max_paved = image_probabilities[:, PAVED_LABELS].max(axis=1, keepdims=True)
    image_probabilities[:, PAVED_LABELS] = max_paved * (image_probabilities[:, PAVED_LABELS] / max_paved) ** 0.3
    joint = image_probabilities * (geometry_probabilities + 0.01)
    return np.where(joint.max(axis=1) > MIN_PROBABILITY * joint.sum(axis=1), joint.argmax(axis=1), -1)


def build_rig(frame: StereoSample, width: int) -> Rig:
    if width not in CAMERAS:
        raise pc3d.InputError(f"{frame.files[0]}: width {width} is not one of KITTI 2012's; unpack it again")
    focal, cx, cy = CAMERAS[width]
    return Rig(focal=focal, cx=cx, cy=cy, baseline=BASELINE)


def generate_clouds(
    merged: pc3d.PointCloud, images: list[Path], rig: Rig, rng: np.random.Generator
) -> Iterator[tuple[str, str, pc3d.PointCloud]]:
    """Yield the sensor, name and cloud of everything that is derived from a frame's labelled map."""
    yield "laser", "map", merged
    for scan_index in range(SCAN_COUNT):
        # The scanner is ahead of the camera, so that its near field contains points.
        position = np.array([rng.uniform(-0.3, 3), 0, 0.08])
        yield "laser", f"scan{scan_index}", simulate_rescan(merged, position, rng)
    stereo_cloud = pc3d.stereo.reconstruct(images[0], images[1], rig)
    stereo_cloud.labels = kitti_stereo_semantics.transfer_scan_labels(stereo_cloud, merged, rig, extend=True)
    yield "stereo", "pair", stereo_cloud


def load_street_model(name: str) -> Model:
    model = Model.load(name)
    if model.card.class_set.names != SEMANTICKITTI.names:
        raise pc3d.InputError(f"{name}: its classes differ from SemanticKITTI's; use another model")
    return model


def label_frames(data: Path, output_directory: Path, split: str, model_names: list[str], backbone_name: str) -> None:
    models, (_, frames) = ([*map(load_street_model, model_names)], KITTI2012.list_samples(data, "train"))
    laser_samples, annotated_samples = (
        kitti_stereo_semantics.ODOMETRY.list_samples(data, split),
        kitti_stereo_semantics.KITTI2015.list_samples(data, "train"),
    )
    backbone, rng = Backbone(backbone_name), np.random.default_rng(0)
    print("Training the classifier on the labelled images, which takes minutes.", flush=True)
    head = image_labeller.train_head(
        [*load_laser_examples(laser_samples, backbone), *load_annotated_examples(annotated_samples, backbone)]
    )
    for frame in frames:
        assert frame.read_ground_truth
        disparity = frame.read_ground_truth().non_occluded
        if disparity.shape[1] == VALIDATION_WIDTH:
            print(f"{frame.name}: skipped, as it is from the day of sequence 08")
            continue
        # The disparities are the grey cameras', also where colour images exist.
        root, name = frame.files[0].parents[1], frame.files[0].name
        images = [require_file(root / f"image_{n}" / name, "the grey image") for n in (0, 1)]
        rig, pixels = build_rig(frame, disparity.shape[1]), np.argwhere(disparity > 0)[:, ::-1]
        xyz = rig.unproject(pixels, disparity[disparity > 0])
        labels = fuse_probabilities(
            head.predict_probabilities(backbone.extract_features(images[0]), pixels), predict_from_geometry(xyz, models)
        )
        merged = pc3d.PointCloud(xyz, labels=SEMANTICKITTI.to_codes(labels, "semantickitti"))
        for sensor, kind, cloud in generate_clouds(merged, images, rig, rng):
            pc3d.write(output_directory / sensor / f"{frame.name}-{kind}.ply", cloud)
        print(f"{frame.name}: {np.mean(labels >= 0):.0%} of {len(labels):,} points labelled")
    if not output_directory.exists():
        raise pc3d.InputError(f"{data}: no frame of KITTI 2012 is left to label; unpack more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="train", help="Training sequences, such as 00,05.")
    parser.add_argument("--models", nargs="+", default=["lidar-street"], help="Models that label the geometry.")
    parser.add_argument("--backbone", default="facebook/dinov2-base", help="A model name or a directory.")
    args = parser.parse_args()
    if (output_directory := args.data / model_labelled.DIRECTORY_NAME).exists():
        sys.exit(f"{output_directory}: already exists; move it to label again")
    try:
        # Renamed only when complete, so that an interrupted run leaves no partial data set.
        with TemporaryDirectory(".part", ".pc3d-", args.data) as temporary_directory:
            label_frames(
                args.data, Path(temporary_directory, output_directory.name), args.split, args.models, args.backbone
            )
            Path(temporary_directory, output_directory.name).rename(output_directory)
    except pc3d.Pc3dError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{args.data}: {error.strerror}; use a readable and writable directory")


if __name__ == "__main__":
    main()
