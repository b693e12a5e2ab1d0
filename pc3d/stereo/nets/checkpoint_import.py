"""Conversion of the stacked-hourglass checkpoints of PSMNet's authors to pc3d models."""

import re
import warnings
from collections.abc import Mapping

import cv2
import numpy as np
import torch
from torch import Tensor

from pc3d.core import serialization
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.stereo.nets.architectures.psmnet import PsmNetConfig
from pc3d.stereo.nets.inference import to_image_tensor
from pc3d.stereo.nets.model import StereoModel, StereoModelMetadata

_TEST_SHIFT = 24  # px
# From a pattern of pc3d's layer names to the checkpoint's name of that convolution, with or without a norm.
_SOURCE_LAYER_NAMES = {
    **{rf"features\.stages\.{n}": f"feature_extraction.firstconv.{2 * n}" for n in range(3)},
    **{
        rf"features\.stages\.{n + 2}\.(\d+)\.{target}": rf"feature_extraction.layer{n}.\1.{source}"
        for n in range(1, 5)
        for target, source in (("first", "conv1.0"), ("second", "conv2"), ("shortcut", "downsample"))
    },
    **{rf"features\.branches\.{n}": f"feature_extraction.branch{4 - n}.1" for n in range(4)},
    r"features\.fusion\.0": "feature_extraction.lastconv.0",
    r"features\.fusion\.1": "feature_extraction.lastconv.2",
    r"entry\.0": "dres0.0",
    r"entry\.1": "dres0.2",
    r"residual\.first": "dres1.0",
    r"residual\.second": "dres1.2",
    **{
        rf"hourglasses\.{n}\.{target}": f"dres{n + 2}.conv{source}"
        for n in range(3)
        for target, source in zip(
            ("down", "middle", r"bottom\.0", r"bottom\.1", "rise", "out"),
            ("1.0", "2", "3.0", "4.0", "5", "6"),
            strict=True,
        )
    },
    **{rf"heads\.{n}\.{k}": f"classif{n + 1}.{2 * k}" for n in range(3) for k in range(2)},
}


def is_psmnet(tensors: Mapping[str, Tensor]) -> bool:
    return "feature_extraction.firstconv.0.0.weight" in tensors


def import_psmnet(path: AnyPath, align_corners: bool | None = None, scale: float = 1) -> StereoModel:
    """Convert a checkpoint, and warn if it mispredicts a known disparity by more than 5%.

    Args:
        align_corners: the upsampling mode. The default is that of the torch version that saved the checkpoint.
        scale: a factor applied to the predicted disparities.
    """
    source_state_dict = serialization.read_checkpoint(path)
    if not is_psmnet(source_state_dict):
        raise InputError(f"{path}: state dict has no PSMNet features; give a stacked-hourglass PSMNet checkpoint")
    is_legacy_checkpoint = not any(
        key.endswith("num_batches_tracked") for key in source_state_dict
    )  # before torch 0.4.1
    use_align_corners = is_legacy_checkpoint if align_corners is None else align_corners
    config = PsmNetConfig.from_values({"align_corners": use_align_corners, "scale": scale}, path)
    metadata = StereoModelMetadata(network=config, trained_on="the data of an imported PSMNet checkpoint")
    with torch.device("meta"):
        keys = list(metadata.build_network().state_dict())
    try:
        tensors = {key: _get_source_tensor(key, source_state_dict) for key in keys}
    except KeyError as error:
        raise InputError(f"{path}: state dict has no {error}; give a stacked-hourglass PSMNet checkpoint") from error
    model = StereoModel(metadata, serialization.restore_network(metadata.build_network, tensors, path))
    if abs((measured_shift := _measure_test_shift(model)) / _TEST_SHIFT - 1) > 0.05:
        warnings.warn(
            f"{path} predicts {measured_shift:.1f} px for a test pair with a disparity of {_TEST_SHIFT} px; if it is "
            "trained, import it with --scale (1.17 for Scene Flow's of 2018) or --align-corners",
            stacklevel=2,
        )
    return model


def _get_source_tensor(key: str, source_state_dict: Mapping[str, Tensor]) -> Tensor:
    layer, sublayer, name = key.rsplit(".", 2)
    if name == "num_batches_tracked":
        return torch.tensor(0)
    source_layer = next(
        match.expand(template)
        for target, template in _SOURCE_LAYER_NAMES.items()
        if (match := re.fullmatch(target, layer))
    )
    tensor = source_state_dict.get(f"{source_layer}.{name}")
    return source_state_dict[f"{source_layer}.{int(sublayer == 'norm')}.{name}"] if tensor is None else tensor


@torch.inference_mode()
def _measure_test_shift(model: StereoModel) -> float:
    noise = np.random.default_rng(0).random((256, 256 + _TEST_SHIFT, 3), np.float32)
    blurred = sum(cv2.GaussianBlur(noise, (0, 0), sigma) * sigma for sigma in (1, 2, 4))
    image = to_image_tensor(cv2.normalize(np.asarray(blurred), noise, 0, 255, cv2.NORM_MINMAX))
    disparity = model.network(image[..., :-_TEST_SHIFT], image[..., _TEST_SHIFT:])[-1]
    return float(disparity[..., 64:].median())
