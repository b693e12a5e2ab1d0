"""The interface of a stereo network to the trainer and the matchers."""

from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from pc3d.core.settings import MAX_WIDTH, Settings


class StereoBatch(NamedTuple):
    """A batch of float32 crops of rectified pairs.

    Attributes:
        left, right: (B, 3, H, W) RGB, 0-1.
        ground_truth: (B, 1, H, W) disparities in pixels, NaN where unknown.
        confidence_features: (B, 8, H, W), a matcher's disparity and its costs, for a confidence network.
    """

    left: Tensor
    right: Tensor
    ground_truth: Tensor
    confidence_features: Tensor

    def to(self, device: torch.device) -> StereoBatch:
        return StereoBatch(*(tensor.to(device) for tensor in self))


class StereoNetworkConfig(Settings):
    """The settings of a network. The defaults are those of its paper."""

    name: str


class StereoNetwork(nn.Module):
    """The base class of all stereo networks.

    Attributes:
        role: "matcher", "confidence network" or "upscaler".
        supervised: whether training needs ground-truth disparities.
        learns_occlusions: whether it is also trained on pixels that are occluded in the right image.
    """

    role: ClassVar[str] = "matcher"
    supervised = True
    learns_occlusions = True

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        raise NotImplementedError

    def estimate_memory(self, height: int, width: int, disparity_count: int) -> float:
        """Return the approximate bytes needed for inference on a pair of this size in pixels."""
        raise NotImplementedError


class CostVolumeConfig(StereoNetworkConfig):
    """`width` is the channel count of the first layers and scales all others. `levels` is the disparity count."""

    width: int = Field(default=32, ge=4, le=MAX_WIDTH, multiple_of=2)
    levels: int = Field(default=192, ge=1, le=4096)


class EndToEndNetwork(StereoNetwork):
    """A network from two (B, 3, H, W) images to the (B, 1, H, W) disparities of its stages, the final one last.

    Attributes:
        size_multiple: the image sides and the disparity count are padded to a multiple of this.
        disparity_count: the number of disparities in training, and the minimum in inference.
        loss_weights: the weight of each stage in the loss.
        pixel_bytes, voxel_bytes: the measured memory per pixel, and per pixel and disparity.
    """

    size_multiple: int
    disparity_count: int
    loss_weights: tuple[float, ...] = (1,)
    pixel_bytes: float
    voxel_bytes: float = 0

    def normalize_image(self, image: Tensor) -> Tensor:
        """Map (B, 3, H, W) RGB in 0-1 to the input range of the network."""
        return 2 * image - 1

    def predict_stages(self, left: Tensor, right: Tensor, disparity_count: int) -> list[Tensor]:
        raise NotImplementedError

    def compute_penalty(self, error: Tensor) -> Tensor:
        return error.abs()

    def forward(self, left: Tensor, right: Tensor, disparity_count: int | None = None) -> list[Tensor]:
        """Return the disparity of each stage. Images of any size are padded at the top and the right."""
        height, width = left.shape[-2:]
        disparity_count = max(disparity_count or 0, self.disparity_count)
        stages = self.predict_stages(
            self.pad_image(left), self.pad_image(right), disparity_count + -disparity_count % self.size_multiple
        )
        return [stage[..., -height:, :width] for stage in stages]

    def pad_image(self, image: Tensor) -> Tensor:
        padding = 0, -image.shape[-1] % self.size_multiple, -image.shape[-2] % self.size_multiple, 0
        padded = functional.pad(self.normalize_image(image), padding)
        return padded.contiguous(memory_format=torch.channels_last)

    def compute_loss(self, batch: StereoBatch) -> Tensor:
        valid_mask = (batch.ground_truth >= 0) & (batch.ground_truth < self.disparity_count)
        errors = ((stage - batch.ground_truth.nan_to_num())[valid_mask] for stage in self(batch.left, batch.right))
        stage_losses = torch.stack([compute_safe_mean(self.compute_penalty(error)) for error in errors])
        return (stage_losses * stage_losses.new_tensor(self.loss_weights[-len(stage_losses) :])).sum()

    def estimate_memory(self, height: int, width: int, disparity_count: int) -> float:
        return height * width * (self.pixel_bytes + self.voxel_bytes * max(disparity_count, self.disparity_count))


def compute_safe_mean(values: Tensor) -> Tensor:
    """Return the float32 mean, or 0 for an empty tensor, as from a crop without ground truth."""
    return values.float().sum() / max(values.numel(), 1)
