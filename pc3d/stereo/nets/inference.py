"""Inference on whole pairs: networks as matchers, cost functions, confidence estimators and upscalers."""

import copy
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pc3d.core import serialization
from pc3d.core.errors import InputError, TooLargeError
from pc3d.core.files import AnyPath, get_file_signature
from pc3d.core.memory import format_size, get_default_budget
from pc3d.ops.backend import get_device_budget, translate_gpu_memory_error
from pc3d.stereo import classic
from pc3d.stereo.disparity import SEARCH_MARGIN, Match, find_occlusions
from pc3d.stereo.io.images import AnyImage, StereoPair, to_rgb
from pc3d.stereo.matching.strips import split_into_strips
from pc3d.stereo.nets.architectures.lafnet import LafNet
from pc3d.stereo.nets.architectures.passrnet import PassrNet
from pc3d.stereo.nets.architectures.patch_networks import PatchNetwork
from pc3d.stereo.nets.architectures.selector import Selector
from pc3d.stereo.nets.base import StereoNetwork
from pc3d.stereo.nets.confidence_features import compute_confidence_features, compute_photo_consistency
from pc3d.stereo.nets.model import StereoModel

_STRIP_BYTES = 3e8  # for networks with a bounded vertical receptive field
_UPSCALER_HALO = 72  # rows


def load_cached_model(model: AnyPath | StereoModel, role: str) -> StereoModel:
    """Load a model that has `role`. A file is read again only after it changes."""
    if isinstance(model, StereoModel):
        return model.check_role(role)
    is_bundled = model in serialization.list_bundled_models()
    return _load_model(str(model), role, None if is_bundled else get_file_signature(Path(model)))


@lru_cache(maxsize=4)
def _load_model(model: AnyPath, role: str, file_signature: object) -> StereoModel:
    return StereoModel.load(model, role)


def to_image_tensor(image: np.ndarray, device: Any = None) -> Tensor:
    """Convert a grey or RGB uint8 image to a (1, 3, H, W) float32 tensor, 0-1."""
    return torch.tensor(to_rgb(image), device=device).movedim(-1, 0)[None] / 255


@dataclass(frozen=True, eq=False)
class LearnedMatcher:
    """A model as a matcher. A patch network's costs go through the classic pipeline; other networks run alone."""

    model: StereoModel

    @property
    def requires_exact_rows(self) -> bool:
        return isinstance(self.model.network, PatchNetwork)

    @torch.inference_mode()
    def __call__(self, pair: StereoPair, disparity_range: range) -> Match:
        network = _move_to_pair_device(self.model.network, pair, pair.size[1], len(disparity_range))
        left, right = to_image_tensor(pair.left, pair.device), to_image_tensor(pair.right, pair.device)
        with translate_gpu_memory_error(pair.name):
            if isinstance(network, Selector):
                disparity, selection_probability = network.select_disparity(pair, left, right, disparity_range)
            elif isinstance(network, PatchNetwork):
                cost = LearnedCost(StereoModel(self.model.card, network))
                return classic.Pipeline(cost, (classic.semi_global,))(pair, disparity_range)
            else:
                disparity, selection_probability = _run_end_to_end(network, left, right, disparity_range), np.float32(1)
        return Match(
            disparity, selection_probability * compute_photo_consistency(pair, disparity), find_occlusions(disparity)
        )


def _run_end_to_end(network: StereoNetwork, left: Tensor, right: Tensor, disparity_range: range) -> np.ndarray:
    """Return the (H, W) disparity. The right image is shifted, since the network has no negative disparities."""
    min_disparity, width = min(disparity_range.start + SEARCH_MARGIN, 0), left.shape[-1]
    columns = (torch.arange(width, device=left.device) - min_disparity).clamp(max=width - 1)
    disparity = network(left, right[..., columns], disparity_range.stop - min_disparity)[-1] + min_disparity
    return disparity[0, 0].contiguous().cpu().numpy()


class LearnedCost:
    """A patch network, by name or path, as the `cost` of a `classic.Pipeline`."""

    def __init__(self, model: AnyPath | StereoModel = "accurate") -> None:
        self.network = load_cached_model(model, "matcher").network
        if not isinstance(self.network, PatchNetwork):
            raise InputError(f"{model}: this network predicts disparities, not costs; use it as the matcher")
        self.colour = self.network.colour

    @torch.inference_mode()
    def __call__(self, left: np.ndarray, right: np.ndarray, disparity_range: range) -> np.ndarray:
        volume, device = torch.empty(len(disparity_range), *left.shape[:2]), _get_device(self.network)
        for rows, costs in self.network(to_image_tensor(left, device), to_image_tensor(right, device), disparity_range):
            volume[:, rows] = costs.movedim(-1, 0)
        return volume.numpy()


@torch.inference_mode()
def predict_confidence(model: AnyPath | StereoModel, pair: StereoPair, match: Match) -> np.ndarray:
    """Return the (H, W) float32 probability that each disparity is correct, NaN where the disparity is NaN."""
    network = _move_to_pair_device(
        load_cached_model(model, LafNet.role).network, pair, 3 * LafNet.receptive_field_radius
    )
    features = torch.from_numpy(compute_confidence_features(pair, match)).movedim(-1, 0)[None].to(pair.device)
    logits = _run_in_strips(
        network, network, LafNet.receptive_field_radius, to_image_tensor(pair.left, pair.device), features
    )
    return np.where(np.isnan(match.disparity), np.nan, logits[0, 0].sigmoid().cpu().numpy())


@torch.inference_mode()
def upscale_image(
    left: AnyImage | StereoPair, right: AnyImage | None, model: AnyPath | StereoModel, device: str = "cpu"
) -> np.ndarray:
    """Return the left image of a rectified pair upscaled by a trained PASSRnet, as uint8; grey if the input is."""
    pair = StereoPair.from_images(left, right).to_device(device)
    network = _move_to_pair_device(load_cached_model(model, PassrNet.role).network, pair, 3 * _UPSCALER_HALO)
    views = to_image_tensor(pair.left, pair.device), to_image_tensor(pair.right, pair.device)
    upscaled = _run_in_strips(network, lambda *strips: network(*strips)[0], _UPSCALER_HALO, *views)[0]
    upscaled = upscaled.mean(dim=0) if pair.left.ndim == 2 else upscaled.movedim(0, -1)
    return (255 * upscaled).round().clamp(0, 255).byte().contiguous().cpu().numpy()


def _run_in_strips(network: StereoNetwork, forward: Any, halo: int, *images: Tensor) -> Tensor:
    """Apply `forward` to strips of (B, C, H, W) `images`. It may upscale by an integer factor."""
    (height, width), outputs = images[0].shape[-2:], []
    max_rows = max(int(_STRIP_BYTES / network.estimate_memory(1, width, 0)), 4 * halo)
    # Splitting saves no memory if the image is no taller than one strip with its halo.
    for strip in split_into_strips(height, height if height <= max_rows + 2 * halo else max_rows, halo):
        inputs = [image[..., strip.rows_with_halo, :] for image in images]
        output = forward(*inputs)
        scale = output.shape[-2] // inputs[0].shape[-2]
        outputs.append(output[..., scale * strip.core_slice.start : scale * strip.core_slice.stop, :])
    return torch.cat(outputs, dim=-2)


def _get_device(network: StereoNetwork) -> torch.device:
    return next(network.parameters()).device


def _move_to_pair_device(
    network: StereoNetwork, pair: StereoPair, row_count: int, disparity_count: int = 0
) -> StereoNetwork:
    """Return the network on the pair's device. Raise TooLargeError if `row_count` rows do not fit in its memory."""
    required_bytes = network.estimate_memory(min(row_count, pair.size[1]), pair.size[0], disparity_count)
    if required_bytes > (available_bytes := get_device_budget(pair.device) if pair.device else get_default_budget()):
        raise TooLargeError(
            f"{pair.name} need about {format_size(required_bytes)} in this network, and "
            f"{format_size(available_bytes)} is available; downscale them, or use the matcher sgm or accurate"
        )
    device = pair.device or torch.device("cpu")
    return network if _get_device(network).type == device.type else copy.deepcopy(network).to(device)
