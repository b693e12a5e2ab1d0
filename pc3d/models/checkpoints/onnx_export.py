"""A segmentation model as an ONNX graph, and that graph's inputs for a cloud."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from pc3d import ops
from pc3d.core.cloud import PointCloud
from pc3d.core.errors import InputError, require_extra
from pc3d.core.files import AnyPath, create_atomic_path
from pc3d.models.cloud_chunks import CloudChunks
from pc3d.models.model import Model
from pc3d.models.preprocessing import prepare_voxels, voxelize_cloud
from pc3d.models.randlanet import RandLANet
from pc3d.ops.random_sampling import compute_hash_priorities


def export_onnx(model: Model, path: AnyPath) -> None:
    """Write the network alone, for any number of points. `onnx_inputs` makes its inputs."""
    with require_extra("onnx"):
        import onnx
        import onnxscript  # noqa: F401

    architecture = model.card.architecture
    point_count = 3 * int(np.prod(architecture.ratios))  # sizes 0 and 1 would become constants
    xyz = np.random.default_rng(0).random((point_count, 3), np.float32)
    pyramid = ops.build_pyramid(xyz, architecture.ratios, architecture.neighbours)
    inputs = _name_inputs(torch.zeros(point_count, model.network.in_channels), pyramid)
    sizes = [torch.export.Dim(f"points_{n}") for n in range(len(pyramid.levels) + 1)]
    shapes = [{0: sizes[0]}] + [
        {0: sizes[stage + (field == "groups")]}
        for stage in range(len(pyramid.levels))
        for field in ops.PyramidLevel._fields
    ]
    with ops.plain(), _silence_exporter():
        program = torch.onnx.export(
            _FlatInputNetwork(model.network).eval(), tuple(inputs.values()), input_names=list(inputs),
            output_names=["logits"], dynamic_shapes=(tuple(shapes),), dynamo=True, verbose=False,
        )  # fmt: skip
    assert program is not None
    graph = program.model_proto
    for proto in (*graph.graph.node, *graph.graph.value_info, graph.graph):
        del proto.metadata_props[:]  # tracebacks, with this machine's paths
    onnx.helper.set_model_props(graph, {"pc3d": model.card.model_dump_json(exclude={"seen"})})
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())


def onnx_inputs(model: Model, cloud: PointCloud) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the graph's inputs by name for a finite cloud, and each point's row of the logits.

    The inputs are those that `Segmenter` gives the network. A noise point is not among them, and
    gets the row of the nearest voxel.
    """
    if not (len(cloud) and cloud.get_finite_mask().all()):
        raise InputError("the cloud is empty or holds NaN; pass cloud[cloud.get_finite_mask()]")
    voxelized = voxelize_cloud(CloudChunks.from_cloud(cloud, len(cloud)), model.card)
    if not len(voxelized.voxels):
        raise InputError("every point of the cloud is noise; pass a cloud with valid points")
    voxels = prepare_voxels(voxelized, model.card, force=True)
    if model.card.preprocessing.crop_points is not None:  # the graph takes the whole cloud as one crop
        voxels = model.card.compute_global_features(voxels)
    get_features, pyramid = model.card.build_network_inputs(voxels, compute_hash_priorities(voxelized.voxel_hashes, 0))
    (voxel_indices,) = (chunk["voxel_indices"] for chunk in voxelized.point_mapping)
    if (is_noise := voxel_indices < 0).any():
        centroids = voxels.xyz.numpy() + voxels.origin
        voxel_indices[is_noise] = ops.knn(centroids, cloud.xyz[is_noise], 1).indices[:, 0]
    inputs = _name_inputs(get_features(slice(None)), pyramid)
    rows = pyramid.order.argsort().numpy()[voxel_indices]
    return {name: tensor.numpy() for name, tensor in inputs.items()}, rows


def _name_inputs(features: Tensor, pyramid: ops.Pyramid) -> dict[str, Tensor]:
    return {"features": features} | {
        f"{field}_{stage}": tensor
        for stage, level in enumerate(pyramid.levels)
        for field, tensor in level._asdict().items()
    }


class _FlatInputNetwork(nn.Module):
    def __init__(self, network: RandLANet) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> Tensor:
        # ONNX gathers by 64-bit indices only.
        features, *tensors = (x if x.is_floating_point() else x.long() for x in inputs)
        step = len(ops.PyramidLevel._fields)
        levels = (ops.PyramidLevel(*tensors[i : i + step]) for i in range(0, len(tensors), step))
        pyramid = ops.Pyramid(torch.arange(features.shape[0]), tuple(levels))
        return next(self.network.forward_chunked(lambda rows: features[rows], pyramid))[1]


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter reports each package that it could also have converted."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
