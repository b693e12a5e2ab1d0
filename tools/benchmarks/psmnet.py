"""PSMNet beside its authors' code, on the same weights: disparities, time and memory.

    python -m tools.benchmarks.psmnet AUTHORS

AUTHORS is a clone of github.com/JiaRenChang/PSMNet. Their code saves a checkpoint with random
weights and batch-norm statistics, which pc3d imports. Each side runs in a process of its own.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from pc3d.datasets import street
from pc3d.stereo.nets import StereoModel, import_psmnet
from pc3d.stereo.nets.inference import to_image_tensor
from pc3d.stereo.nets.layers import normalize_imagenet
from tools.benchmarks.timing import track_peak_memory


def build_reference_network(repository: Path) -> nn.Module:
    """Build the authors' network. Their code calls `Tensor.cuda`, which is patched to a no-op."""
    sys.path.insert(0, str(repository))
    mock.patch("torch.Tensor.cuda", lambda self, *args: self).start()
    from models import stackhourglass

    return stackhourglass(192).eval()


def save_random_checkpoint(repository: Path, directory: Path) -> None:
    warnings.simplefilter("ignore")  # random weights fail the import's self-test
    torch.manual_seed(0)
    network = build_reference_network(repository)
    value_ranges = {"weight": (0.3, 0.7), "running_var": (0.7, 1.3)}
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:  # only batch norm has 1-D tensors
            tensor.uniform_(*value_ranges.get(name.rsplit(".")[-1], (-0.15, 0.15)))
    torch.save({"state_dict": nn.DataParallel(network).state_dict()}, directory / "reference.tar")
    import_psmnet(directory / "reference.tar").save(directory / "imported.safetensors")


def load_reference(repository: Path, directory: Path) -> Callable[[Tensor, Tensor], Tensor]:
    network = build_reference_network(repository)
    nn.DataParallel(network).load_state_dict(torch.load(directory / "reference.tar")["state_dict"])

    def predict_disparity(left: Tensor, right: Tensor) -> Tensor:
        height, width = left.shape[-2:]
        padding = 0, -width % 16, -height % 16, 0
        images = (nn.functional.pad(normalize_imagenet(image).contiguous(), padding) for image in (left, right))
        return network(*images)[..., -height:, :width]

    return predict_disparity


def load_imported(repository: Path, directory: Path) -> Callable[[Tensor, Tensor], Tensor]:
    network = StereoModel.load(directory / "imported.safetensors").network
    return lambda left, right: network(left, right)[-1]


@torch.no_grad()
def measure_inference(
    load_predictor: Any, repository: Path, directory: Path, images: Any
) -> tuple[np.ndarray, float, int]:
    predict_disparity, (left, right) = load_predictor(repository, directory), map(to_image_tensor, images)
    with track_peak_memory() as get_peak_growth:
        predict_disparity(left[..., :256, :256], right[..., :256, :256])
        start_time = time.perf_counter()
        disparity = predict_disparity(left, right).numpy()
        return disparity, time.perf_counter() - start_time, get_peak_growth()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("authors", type=Path)
    repository, scene = parser.parse_args().authors, street.generate(1)
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as name, pool:
        pool.apply(save_random_checkpoint, (repository, Path(name)))
        images = scene.left, scene.right
        results = (
            pool.apply(measure_inference, (load_predictor, repository, Path(name), images))
            for load_predictor in (load_imported, load_reference)
        )
        (disparity, seconds, peak), (reference_disparity, reference_seconds, reference_peak) = results
    error = np.abs(disparity - reference_disparity)
    print(f"1242 x 375, 192 levels; disparities spread by {reference_disparity.std():.1f} px")
    print(f"  they differ by {error.mean():.1e} px, and {error.max():.1e} at most")
    print(f"  pc3d {seconds:.1f} s, authors {reference_seconds:.1f} s: {reference_seconds / seconds:.1f}x")
    print(f"  pc3d {peak / 1e9:.2f} GB, authors {reference_peak / 1e9:.2f} GB: {peak / reference_peak:.2f}")


if __name__ == "__main__":
    main()
