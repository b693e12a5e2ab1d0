"""Check imported RandLA-Net checkpoints against torch-pointcloud's own modules and preprocessing.

python -m tools.checks.imported_logits

Needs torch-pointcloud 0.0.18. Weights and batch norm statistics are random, and nothing is downloaded.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file
from scipy.spatial import KDTree
from torch import Tensor

import pc3d
from pc3d import ops
from pc3d.models import Model, import_checkpoint
from pc3d.models.cloud_chunks import CloudChunks
from pc3d.models.preprocessing import voxelize_cloud
from pc3d.ops.random_sampling import compute_rank_priorities

CONFIGURATIONS = (
    "randlanet.semantickitti.tsung-han-wu",
    "randlanet.semantickitti.open3d",
    "randlanet.s3dis-area3.open3d",
    "randlanet.semantic3d.open3d",
    "randlanet.toronto3d.open3d",
    "randlanet.parislille3d.open3d",
)
TOLERANCE = 1e-4


def find_neighbours(x: Tensor, y: Tensor, k: int, **_: Any) -> Tensor:
    """Return the (2, len(y) * k) pairs of a query in `y` and a neighbour in `x`. It replaces pyg-lib's search."""
    indices = torch.from_numpy(KDTree(x.numpy()).query(y.numpy(), k)[1]).flatten()
    return torch.stack([torch.arange(len(y)).repeat_interleave(k), indices])


def compute_voxel_indices(pos: Tensor, size: float, start: Tensor) -> Tensor:
    """Return an index of each point's voxel. It replaces pyg-lib's grid."""
    return ((pos - start) / size).floor().unique(dim=0, return_inverse=True)[1]


def generate_cloud() -> pc3d.PointCloud:
    """Return a rough surface with at most one point in a voxel, wherever a grid has its origin."""
    rng = np.random.default_rng(0)
    xy = np.mgrid[-45:55, -60:40].reshape(2, -1).T * 0.2 + rng.uniform(-0.04, 0.04, (10_000, 2))
    z = np.sin(xy[:, 0]) * np.cos(xy[:, 1] / 2) + rng.uniform(-1.8, -1.6, len(xy))
    return pc3d.PointCloud(np.column_stack([xy, z]), rng.integers(0, 256, (len(xy), 3), np.uint8))


def randomize_batch_norms(reference: Any, features: Tensor, xyz: Tensor) -> None:
    """Set each batch norm's statistics near those of its input, so that every layer affects the logits."""
    norms = [module for module in reference.modules() if isinstance(module, torch.nn.BatchNorm1d)]
    for norm in norms:
        norm.momentum = 1
        norm.weight.uniform_(0.5, 1.5)
        norm.bias.normal_(0, 0.2)
    reference.train()(features, xyz, torch.zeros(len(xyz), dtype=torch.long))
    for norm in norms:
        mean, variance = norm.get_buffer("running_mean"), norm.get_buffer("running_var")
        mean.add_(0.2 * variance.sqrt() * torch.randn_like(mean))
        variance.mul_(torch.empty_like(variance).uniform_(1, 2))
    reference.eval()


def run_pc3d(model: Model, cloud: pc3d.PointCloud) -> tuple[Tensor, ops.Pyramid, np.ndarray]:
    """Return the logits and the pyramid, and the index in `cloud` of each point of its first level."""
    voxelized = voxelize_cloud(CloudChunks.from_cloud(cloud, len(cloud)), model.card)
    (voxel_indices,) = (chunk["voxel_indices"] for chunk in voxelized.point_mapping)
    assert len(voxelized.voxels) == len(cloud), "pc3d merged points, or excluded some as noise"
    voxels = model.card.compute_global_features(voxelized.voxels)
    get_features, pyramid = model.card.build_network_inputs(voxels, compute_rank_priorities(len(voxels), 0))
    ((_, logits),) = model.network.forward_chunked(get_features, pyramid)
    return logits, pyramid, voxel_indices.argsort()[pyramid.order]


def run_reference(reference: Any, features: Tensor, xyz: Tensor, pyramid: ops.Pyramid) -> Tensor:
    """Return its logits with its own neighbours, but with the random samples of `pyramid`."""
    samples = iter(pyramid.levels)

    def select_sample(offsets: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        indices = next(samples).groups[:, 0].long()
        assert abs(len(indices) - int(offsets[-1]) / ratio) < 1, "the subsampling ratios differ"
        return indices, torch.tensor([0, len(indices)])

    with patch("torch_pointcloud.models.randlanet.decimation_indices", select_sample):
        logits: Tensor = reference(features, xyz, torch.zeros(len(xyz), dtype=torch.long))
    return logits


def check_configuration(name: str, cloud: pc3d.PointCloud, directory: Path) -> bool:
    """Give both programs the same cloud and weights, and return whether their results are equal."""
    from torch_pointcloud import create_model

    torch.manual_seed(0)
    reference, info = create_model(name, task="semantic-segmentation", return_info=True)
    labels = torch.ones(len(cloud), dtype=torch.long)
    data = info["transform"](
        {"pos": torch.tensor(cloud.xyz).float(), "color": torch.tensor(cloud.rgb), "segment": labels}
    )
    xyz, features = data["pos"][data["inverse"]], data.get("x", data["pos"])[data["inverse"]]
    randomize_batch_norms(reference, features, xyz)
    save_file(reference.state_dict(), path := directory / f"{name}.safetensors")
    model = import_checkpoint(path)  # it raises for a missing or an unread key

    logits, pyramid, point_indices = run_pc3d(model, cloud)
    position_error = (pyramid.levels[0].xyz - xyz[point_indices]).abs().max()
    expected = run_reference(reference, features[point_indices], xyz[point_indices], pyramid)
    class_names = list(info["weights"]["classes"])
    if "s3dis" in name:  # pc3d has the data set's own class order
        expected = expected[:, [class_names.index(class_name) for class_name in model.card.class_set.names]]
    logit_error = (logits - expected).abs().max()
    grid_size = next(step.size for step in info["transform"].transforms if hasattr(step, "size"))
    print(
        f"{name}: {len(reference.state_dict())} keys, {sum(map(Tensor.numel, model.network.parameters())):,} "
        f"parameters; positions differ by {position_error:.1e}, and logits up to {expected.abs().max():.1f} "
        f"by {logit_error:.1e}"
    )
    return bool(max(position_error, logit_error) < TOLERANCE) and grid_size == model.card.preprocessing.grid_size


def main() -> None:
    # torch-geometric 2.8 compiles two unrelated classes on import, with a function that torch has removed.
    with patch("torch.jit.script", lambda definition: definition, create=True):
        import torch_pointcloud.models  # noqa: F401

    with (
        tempfile.TemporaryDirectory() as directory,
        torch.no_grad(),
        patch("torch_geometric.nn.pool.knn", find_neighbours),
        patch("torch_geometric.nn.pool.knn_graph", lambda x, k, **_: find_neighbours(x, x, k).flip(0)),
        patch("torch_pointcloud.transforms.voxelization.voxel_grid", compute_voxel_indices),
    ):
        failed = [name for name in CONFIGURATIONS if not check_configuration(name, generate_cloud(), Path(directory))]
    sys.exit(f"Results differ for {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
