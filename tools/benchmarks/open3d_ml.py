"""Open3D-ML's RandLA-Net as the reference implementation. Needs open3d-cpu[ml]==0.20.0.

python -m tools.benchmarks.open3d_ml SCAN.bin...

prints the wall-clock and the CPU seconds per scan of its `run_inference`, and does not need pc3d.
"""

import sys
import tempfile
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import open3d
import open3d.ml.torch as ml
import torch
from open3d._ml3d.datasets.utils import DataProcessing
from open3d._ml3d.utils import Config

from tools.benchmarks.timing import measure_seconds

if TYPE_CHECKING:
    from pc3d.ops import Pyramid


def load_config(dataset: str) -> Any:
    """Load Open3D-ML's published settings for `dataset`."""
    directory = Path(open3d.__file__).parent / "_ml3d" / "configs"
    return Config.load_from_file(str(directory / f"randlanet_{dataset}.yml"))


def build_network(dataset: str = "semantickitti") -> Any:
    """Build its network with random weights, and batch norms that are far from the identity."""
    torch.manual_seed(0)
    model = ml.models.RandLANet(**load_config(dataset).model)
    model.device = torch.device("cpu")
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            state = module.state_dict()
            for name in ("weight", "running_var"):
                state[name].uniform_(0.5, 1.5)
            for name in ("bias", "running_mean"):
                state[name].normal_(0, 0.2)
    return model.eval()


def build_pipeline(model: Any, directory: Path) -> Any:
    settings = {**load_config("semantickitti").pipeline, "main_log_dir": str(directory)}
    return ml.pipelines.SemanticSegmentation(model, device="cpu", **settings)


def run_inference(pipeline: Any, scan: Path) -> None:
    """Label a KITTI .bin file."""
    xyz = np.fromfile(scan, np.float32).reshape(-1, 4)[:, :3]
    with redirect_stderr(StringIO()):  # its progress bar
        pipeline.run_inference({"point": xyz, "feat": None, "label": np.ones(len(xyz), "i4")})


def build_native_inputs(xyz: np.ndarray) -> dict[str, Any]:
    """Build the pyramid of shuffled points as Open3D-ML does, with two searches per level."""
    levels, features = [], xyz
    for _ in range(4):
        sample_count = len(xyz) // 4
        neighbours = DataProcessing.knn_search(xyz, xyz, 16)
        nearest = DataProcessing.knn_search(xyz[:sample_count], xyz, 1)
        levels.append((xyz, neighbours, neighbours[:sample_count], nearest))
        xyz = xyz[:sample_count]
    return _pack_inputs(features, levels)


def convert_pyramid(pyramid: Pyramid, features: torch.Tensor) -> dict[str, Any]:
    """Convert a pc3d pyramid to Open3D-ML's inputs. Its logits are then in `pyramid.order`."""
    levels = [(level.xyz, level.neighbours, level.groups, level.nearest[:, None]) for level in pyramid.levels]
    return _pack_inputs(features[pyramid.order], levels)


def _pack_inputs(features: Any, levels: list[Any]) -> dict[str, Any]:
    xyz, *indices = ([torch.as_tensor(array)[None] for array in arrays] for arrays in zip(*levels, strict=True))
    named_indices = zip(("neighbor_indices", "sub_idx", "interp_idx"), indices, strict=True)
    inputs = {name: [array.long() for array in arrays] for name, arrays in named_indices}
    return {"features": torch.as_tensor(features)[None], "coords": xyz, **inputs}


def main() -> None:
    scans = [Path(argument) for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as directory:
        pipeline = build_pipeline(build_network(), Path(directory))  # its time does not depend on the weights
        seconds = [measure_seconds(partial(run_inference, pipeline, scan))[1] for scan in scans]
    print(*np.mean(seconds, axis=0))


if __name__ == "__main__":
    main()
