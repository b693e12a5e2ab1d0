"""The validation metric of each stereo network, by which training selects the best weights."""

import numpy as np
import torch

from pc3d.datasets.stereo.benchmarks import StereoSample
from pc3d.metrics.disparity import DisparityScore, compute_sparsification_auc
from pc3d.stereo import match
from pc3d.stereo.io.images import StereoPair
from pc3d.stereo.nets import inference
from pc3d.stereo.nets.architectures.lafnet import LafNet
from pc3d.stereo.nets.architectures.passrnet import PassrNet
from pc3d.stereo.nets.architectures.patch_networks import PatchNetwork
from pc3d.stereo.nets.architectures.selector import Selector
from pc3d.stereo.nets.base import StereoNetwork
from pc3d.stereo.nets.cost_volumes import warp_to_left
from pc3d.stereo.nets.model import StereoModel, StereoScore


@torch.inference_mode()
def measure_sample(model: StereoModel, sample: StereoSample, device: str = "cpu") -> np.ndarray:
    """Return the (2,) numerator and denominator of the model's metric, to be summed over pairs.

    The ground truth is not read for a self-supervised network.
    """
    network, pair = model.network, sample.read_pair().to_device(device)
    if isinstance(network, PassrNet):
        return np.array([compute_psnr(model, pair), 1])
    if not network.supervised or sample.read_ground_truth is None:
        left, right = (inference.to_image_tensor(image, pair.device) for image in (pair.left, pair.right))
        return np.array([float((left - warp_to_left(right, network(left, right)[-1])).abs().mean()), 1])
    ground_truth = sample.read_ground_truth().non_occluded
    if not (valid_mask := np.isfinite(ground_truth)).any():
        return np.zeros(2)
    if isinstance(network, LafNet):
        result = match(pair, None, confidence=model)
        error_mask = DisparityScore.compute_errors(result.disparity, ground_truth) > network.config.threshold
        return np.array([compute_sparsification_auc(result.ranking_score[valid_mask], error_mask)[0], 1])
    score = DisparityScore.of(predict_raw_disparity(model, pair, ground_truth), ground_truth)
    return np.array([score.outlier_count, score.pixel_count])


def _is_cost_network(network: StereoNetwork) -> bool:
    return isinstance(network, PatchNetwork) and not isinstance(network, Selector)


def compute_score(network: StereoNetwork, totals: np.ndarray, protocol: str) -> StereoScore:
    """Return the metric from `totals`, the (2,) sum of the results of `measure_sample`."""
    name = "D1" if network.supervised else "photometric error"
    name = {PassrNet.role: "PSNR", LafNet.role: "AUC"}.get(network.role, name)
    protocol += ", least cost with no smoothing" * _is_cost_network(network)
    return StereoScore(protocol=protocol, measure=name, value=totals[0] / max(totals[1], 1))


@torch.inference_mode()
def predict_raw_disparity(model: StereoModel, pair: StereoPair, ground_truth: np.ndarray) -> np.ndarray:
    """Return (H, W) float32 disparities in pixels, with no post-processing to mask the network's errors.

    `ground_truth` only sets the disparity range.
    """
    disparity_range = range(max(128, int(np.nanmax(ground_truth)) + 2))
    if not _is_cost_network(model.network):
        return inference.LearnedMatcher(model)(pair, disparity_range).disparity
    images = (inference.to_image_tensor(image, pair.device) for image in (pair.left, pair.right))
    strips = [costs.argmin(dim=-1) for _, costs in model.network(*images, disparity_range)]
    return torch.cat(strips).float().cpu().numpy()


@torch.inference_mode()
def compute_psnr(model: StereoModel, pair: StereoPair, bicubic: bool = False) -> float:
    """Return the PSNR in dB of the left image after downsampling, then upscaling by the model or bicubically."""
    network = model.network
    assert isinstance(network, PassrNet)
    (target, left), (_, right) = (
        network.downsample_image(inference.to_image_tensor(image)) for image in (pair.left, pair.right)
    )
    if bicubic:
        upscaled = (255 * network.upsample_bicubic(left)[0].movedim(0, -1)).round().clamp(0, 255).numpy()
    else:
        left_array, right_array = ((255 * image[0].movedim(0, -1)).round().byte().numpy() for image in (left, right))
        upscaled = inference.upscale_image(left_array, right_array, model, str(pair.device or "cpu"))
    mean_squared_error = np.mean((upscaled / 255 - target[0].movedim(0, -1).numpy()) ** 2)
    return float(-10 * np.log10(mean_squared_error + 1e-10))
