"""Class probabilities for the pixels of KITTI's images: a linear layer on DINOv2's features.

DINOv2 (Oquab et al., 2023) is self-supervised, so a few dozen labelled images are enough for it.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.errors import Pc3dError
from pc3d.stereo.io.images import load_image, to_grey

CROP_ROWS = 280  # at the bottom of an image: roughly the laser's field of view
_INPUT_WIDTH, _PATCH_SIZE = 1232, 14
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_STEP_COUNT, _LEARNING_RATE, _PIXELS_PER_IMAGE = 300, 2e-3, 3000


class ImageFeatures(NamedTuple):
    """(rows, columns, C) features of an image's lowest `CROP_ROWS`, and its own height and width."""

    features: Tensor
    height: int
    width: int

    def sample_maps(self, maps: Tensor, pixels: np.ndarray) -> Tensor:
        """Return the (N, C) values at (N, 2) pixels x, y of (C, H, W) maps that span the cropped rows."""
        normalized_pixels = (pixels + 0.5 - (0, self.height - CROP_ROWS)) / (self.width, CROP_ROWS)
        grid = torch.from_numpy(2 * normalized_pixels - 1).float()[None, None]
        samples = functional.grid_sample(maps[None], grid, padding_mode="border", align_corners=False)
        return samples[0, :, 0].T


class LabelledImage(NamedTuple):
    """`allowed` is an (N, classes) mask: a label may allow several classes, as a tree is trunk or crown."""

    view: ImageFeatures
    pixels: np.ndarray
    allowed: np.ndarray


class Backbone:
    def __init__(self, name: str) -> None:
        try:
            from transformers import AutoModel  # only here, so that the rest is tested without it

            # Not bfloat16, which is a hundred times slower where the processor lacks it.
            self.model = AutoModel.from_pretrained(name, dtype=torch.float32).eval()
        except ImportError as error:
            raise Pc3dError("DINOv2 needs one more package: pip install transformers") from error
        except OSError as error:
            raise Pc3dError(f"{name}: {error} Pass a local copy with --backbone.") from error

    @torch.no_grad()
    def extract_features(self, image: Path) -> ImageFeatures:
        """Extract features from the grey, gamma-corrected image, since KITTI 2012 is grey and dark."""
        full_image = to_grey(load_image(image)) / np.float32(255)
        grey = torch.from_numpy(cv2.resize(full_image[-CROP_ROWS:], (_INPUT_WIDTH, CROP_ROWS)))
        grey **= (np.log(0.45) / grey.median().clamp(0.02, 0.9).log()).clamp(0.5, 1)
        output = self.model(((grey - _MEAN) / _STD)[None], output_hidden_states=True)
        # An earlier layer retains more texture information.
        tokens = torch.cat([output.last_hidden_state, self.model.layernorm(output.hidden_states[-4])], 2)
        return ImageFeatures(tokens[0, 1:].unflatten(0, (CROP_ROWS // _PATCH_SIZE, -1)), *full_image.shape)


class Head(nn.Module):
    """A linear classifier with 2 x 2 outputs for each patch."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm1d(channels, affine=False), nn.Dropout(0.3), classifier := nn.Linear(channels, 4 * class_count)
        )
        nn.init.zeros_(classifier.weight)

    def forward(self, views: Sequence[ImageFeatures]) -> Tensor:
        features = torch.stack([view.features for view in views])
        logits = self.layers(features.flatten(0, 2)).unflatten(0, features.shape[:3])
        return functional.pixel_shuffle(logits.permute(0, 3, 1, 2), 2)

    @torch.no_grad()
    def predict_probabilities(self, view: ImageFeatures, pixels: np.ndarray) -> np.ndarray:
        return view.sample_maps(self([view])[0], pixels).softmax(dim=1).numpy()


def train_head(examples: Sequence[LabelledImage]) -> Head:
    torch.manual_seed(0)
    rng, first_example = np.random.default_rng(0), examples[0]
    head = Head(first_example.view.features.shape[-1], first_example.allowed.shape[1])
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=1)
    for step in range(_STEP_COUNT):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
        batch, losses = [examples[index] for index in rng.choice(len(examples), 5)], []
        for maps, example in zip(head([example.view for example in batch]), batch, strict=True):
            pixel_indices = rng.choice(len(example.pixels), _PIXELS_PER_IMAGE)
            probabilities = example.view.sample_maps(maps, example.pixels[pixel_indices]).softmax(dim=1)
            likelihood = (probabilities * torch.from_numpy(example.allowed[pixel_indices])).sum(dim=1)
            losses.append(-(likelihood + 1e-6).log().mean())
        torch.stack(losses).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return head.eval()
