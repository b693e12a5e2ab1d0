"""The tools that label KITTI 2012 for training, without the network that they download."""

import re
from collections import Counter

import numpy as np
import pytest
import torch

import pc3d
from pc3d import datasets, ops
from pc3d.core.classes import SEMANTICKITTI
from pc3d.evaluation import evaluate
from pc3d.stereo.io.images import read_raw_image
from pc3d.training import Recipe, train
from tests.helpers import datasets as dataset_files
from tools.data import image_labeller, label_kitti2012
from tools.data.image_labeller import CROP_ROWS, ImageFeatures, LabelledImage
from tools.data.scan_simulation import simulate_rescan


def make_probabilities(**by_name):
    return np.array([[by_name.get(name, 0.0) for name in SEMANTICKITTI.names]])


@pytest.mark.parametrize(
    ("image", "geometry", "expected"),
    [
        ({"terrain": 0.95, "road": 0.05}, {"terrain": 0.2, "road": 0.8}, "terrain"),
        ({"sidewalk": 0.05, "road": 0.95}, {"sidewalk": 0.9, "road": 0.1}, "sidewalk"),
        ({"vegetation": 0.5, "trunk": 0.5}, {"trunk": 0.4, "pole": 0.6}, "trunk"),
        ({"fence": 1}, {"building": 1}, None),
    ],
)
def test_fusion_combines_image_and_geometry_probabilities(image, geometry, expected):
    (label,) = label_kitti2012.fuse_probabilities(make_probabilities(**image), make_probabilities(**geometry))
    assert [*SEMANTICKITTI.names, None][label] == expected


def test_head_trains_on_partial_labels():
    rng = np.random.default_rng(0)

    def make_example(allowed):
        labels = rng.integers(3, size=(4, 8))
        view = ImageFeatures(torch.eye(3)[labels], height=CROP_ROWS + 90, width=560)
        y, x = np.indices(labels.shape).reshape(2, -1)
        pixels = np.column_stack([70 * x + 35, 90 + 70 * y + 35])
        return LabelledImage(view, pixels, np.array(allowed, bool)[labels.ravel()]), labels.ravel()

    # Neither label set identifies the middle class alone.
    coarse = [[1, 1, 0], [1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1], [0, 1, 1]]
    head = image_labeller.train_head([make_example(allowed)[0] for allowed in coarse])
    test_example, labels = make_example(np.eye(3))
    assert (head.predict_probabilities(test_example.view, test_example.pixels).argmax(axis=1) == labels).all()


def test_simulated_scan_lies_on_map_at_beam_elevations(scene):
    position, merged = np.array([1.0, 0, 0]), scene.map
    scan = simulate_rescan(merged, position, np.random.default_rng(0))
    nearest = ops.knn(merged.xyz, scan.xyz + position, 1)
    assert len(scan) > 20_000
    assert np.percentile(nearest.distances, 90) < 0.15
    assert np.mean(merged.labels[nearest.indices[:, 0]] == scan.labels) > 0.95
    sines = np.sort(scan.xyz[:, 2] / np.linalg.norm(scan.xyz, axis=1))
    assert 50 < np.count_nonzero(np.diff(sines) > 1e-5) < 64


def test_model_labelled_dataset_supports_training_but_not_evaluation(tmp_path):
    scan = dataset_files.make_small_scan(0)
    pc3d.write(tmp_path / "model-labelled/laser/0.ply", pc3d.PointCloud(scan.xyz, labels=scan.labels))
    sources = "data={sources: {model-labelled-laser: 1}, split: '00,05'}"
    run = train(Recipe.load("lidar-street", [*dataset_files.TINY_OVERRIDES, sources]), tmp_path, tmp_path / "run")
    assert pc3d.Segmenter.load(run.last).classes == SEMANTICKITTI.names
    with pytest.raises(pc3d.InputError, match="no ground truth, only model-made labels"):
        evaluate("model-labelled-laser", tmp_path, model=run.last, split="train")


@pytest.fixture
def labelling_tool(data, tmp_path, monkeypatch):
    """Return a function that runs the tool with a constant backbone, and returns the image paths it read."""
    image_paths = []

    class ConstantBackbone:
        def extract_features(self, image):
            image_paths.append(image.relative_to(tmp_path).as_posix())
            return ImageFeatures(torch.zeros(2, 4, 1), *read_raw_image(image).shape[:2])

    def run_tool(*arguments):
        monkeypatch.setattr("sys.argv", ["", "--data", str(tmp_path), *arguments])
        label_kitti2012.main()
        return image_paths

    for name in ("kitti2015", "semantickitti"):
        (tmp_path / name).symlink_to(data / name)
    # Frames 0 and 1 are from the day of sequence 08, and 150 is for validation.
    for subdirectory in ("image_0", "image_1", "disp_noc"):
        (directory := tmp_path / "kitti2012/training" / subdirectory).mkdir(parents=True)
        for target_frame, source_frame in {0: 0, 1: 1, 2: 2, 3: 3, 150: 2}.items():
            source = data / f"kitti2012/training/{subdirectory}/{source_frame:06}_10.png"
            (directory / f"{target_frame:06}_10.png").symlink_to(source)
    monkeypatch.setattr(label_kitti2012, "Backbone", lambda name: ConstantBackbone())
    monkeypatch.setattr(image_labeller, "_STEP_COUNT", 1)
    return run_tool


def test_tool_labels_training_frames_without_reading_validation_data(labelling_tool, tmp_path):
    image_paths = labelling_tool()
    assert {image.split("/")[0] for image in image_paths} == {"kitti2012", "kitti2015", "semantickitti"}
    assert not any(re.search(r"sequences/08|kitti2015/.*0(3[1-9]|40)_10", image) for image in image_paths)
    for sensor, cloud_count in ("laser", 6), ("stereo", 1):
        samples = datasets.get_dataset(f"model-labelled-{sensor}").list_samples(tmp_path, "train")
        assert Counter(sample.name[:6] for sample in samples) == {"000002": cloud_count, "000003": cloud_count}
        cloud = samples[0].read_cloud()
        road = cloud.xyz[(cloud.labels == 40) & (cloud.xyz[:, 0] < 10)]
        assert np.median(road[:, 2]) == pytest.approx(-1.65, abs=0.2)  # the cameras' height
    with pytest.raises(SystemExit, match="already exists"):
        labelling_tool()


def test_failed_run_leaves_no_dataset(labelling_tool, tmp_path):
    with pytest.raises(SystemExit, match="lidar-aerial: its classes differ"):
        labelling_tool("--models", "lidar-aerial")
    (tmp_path / "kitti2012/training/disp_noc/000003_10.png").unlink()
    (tmp_path / "kitti2012/training/disp_noc/000003_10.png").write_bytes(b"damaged")
    with pytest.raises(SystemExit, match="000003_10"):
        labelling_tool()
    assert {path.name for path in tmp_path.iterdir()} == {"kitti2012", "kitti2015", "semantickitti"}
