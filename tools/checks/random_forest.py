"""A baseline: a random forest on geometry at several scales, with intensity and colour.

    python -m tools.checks.random_forest semantickitti --data DIR
    python -m tools.checks.random_forest folder --data DIR --grid-size 0.3 --ignore 64

It trains on the data set's training split and is scored as `pc3d evaluate` scores a model.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from pc3d import datasets, ops
from pc3d.core.cloud import PointCloud
from pc3d.datasets.segmentation import custom_classes, label_metadata
from pc3d.evaluation import SegmentationMetrics
from pc3d.evaluation.scoring import MetricAccumulator, accumulate_sample
from pc3d.metrics import Confusion
from pc3d.models.config import Architecture, ModelConfig, Preprocessing
from pc3d.models.features.definitions import FeatureName
from pc3d.models.point_set import PointSet
from pc3d.models.voxelization import voxelize_points
from pc3d.ops.random_sampling import compute_rank_priorities

SCALES = (1, 3, 9, 27)  # multiples of the voxel size at which covariance features are computed
TRAINING_POINT_COUNT = 200_000


def compute_features(cloud: PointCloud, grid_size: float) -> tuple[np.ndarray, ops.TensorGrid]:
    """Return the networks' input features for each voxel, at each of `SCALES`, and the voxel grid."""
    voxels, grid = voxelize_points(PointSet.from_cloud(cloud, ("intensity", "rgb")), grid_size)
    columns = []
    for scale in SCALES:
        coarse, coarse_grid = voxelize_points(voxels, scale * grid_size)
        names: list[FeatureName] = ["height"] if scale == 1 else []
        names += ["shape", "intensity", "colour"] if "rgb" in voxels.attributes else ["shape", "intensity"]
        config = ModelConfig(
            architecture=Architecture(widths=(16,), ratios=(4,)),
            preprocessing=Preprocessing(grid_size=scale * grid_size, features=tuple(names), intensity_mean=1),
        )
        features = config.build_training_batch(coarse, compute_rank_priorities(len(coarse), 0)).features
        columns.append(features.numpy()[coarse_grid.cell_of_row])
    return np.column_stack(columns).astype(np.float32), grid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=datasets.DATASET_NAMES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--grid-size", type=float, default=0.12)
    parser.add_argument("--ignore", type=int, action="append", default=[])
    args = parser.parse_args()
    dataset, rng = datasets.get_dataset(args.dataset), np.random.default_rng(0)
    training, validation = (dataset.list_samples(args.data, split) for split in dataset.default_splits)
    classes = dataset.classes or custom_classes.collect_classes(
        label_metadata.read_label_metadata(dataset, training), args.ignore
    )

    features, labels = [], []
    for sample in training:
        cloud = sample.read_cloud()
        voxel_features, grid = compute_features(cloud, args.grid_size)
        ground_truth = dataset.map_codes_to_labels(cloud.labels, classes, sample.label_source, args.ignore, cloud.noise)
        point_indices = rng.permutation(np.flatnonzero(ground_truth >= 0))[: TRAINING_POINT_COUNT // len(training) + 1]
        features.append(voxel_features[grid.cell_of_row[point_indices]])
        labels.append(ground_truth[point_indices])
    forest = RandomForestClassifier(50, min_samples_leaf=3, n_jobs=-1, random_state=0)
    forest.fit(np.concatenate(features), np.concatenate(labels))

    def predict_labels(sample: datasets.Sample, cloud: PointCloud) -> np.ndarray:
        voxel_features, grid = compute_features(cloud, args.grid_size)
        return forest.predict(voxel_features)[grid.cell_of_row]

    accumulator = MetricAccumulator(Confusion.empty(classes.names))
    for sample in validation:
        accumulate_sample(accumulator, dataset, sample, classes, predict_labels, args.ignore)
    print(SegmentationMetrics.from_confusion(accumulator.overall, dataset).model_dump_json(indent=2))


if __name__ == "__main__":
    main()
