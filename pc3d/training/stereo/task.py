"""The stereo `Task`. Building it validates the data, before training starts."""

import hashlib
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pc3d.core.errors import InputError, TooLargeError
from pc3d.core.memory import format_size, get_default_budget
from pc3d.datasets.stereo.benchmarks import StereoSample, get_stereo_dataset
from pc3d.evaluation.stereo_networks import compute_score, measure_sample
from pc3d.ops.backend import has_bfloat16
from pc3d.stereo.matcher import find_matcher
from pc3d.stereo.nets.base import EndToEndNetwork, StereoBatch, StereoNetwork, StereoNetworkConfig
from pc3d.stereo.nets.model import StereoModel, StereoModelMetadata, StereoScore
from pc3d.training.licences import inherit_licence
from pc3d.training.recipes.recipe import StereoRecipe
from pc3d.training.recipes.stereo import StereoData
from pc3d.training.run import RunDirectory
from pc3d.training.stereo.crops import StereoCropDataset, load_ground_truth
from pc3d.training.task import CacheOptions, Validation, warn_if_trained_on

# The settings of a network that do not change the meaning of its weights.
_OVERRIDABLE_KEYS = {"name", "levels", "iterations", "slack", "offsets", "reach", "targets", "threshold"}
_OVERRIDABLE_KEYS |= {"supervised", "smoothness", "regularity", "frozen"}
_CHECKED_PAIR_COUNT = 8
_BATCH_PIXEL_BYTES = 56  # seven float32 channels, before and after stacking


@dataclass(frozen=True)
class StereoTask:
    """The `Task` of training a stereo network.

    Attributes:
        initial_model: the model to fine-tune.
        meta_network: the network on torch's meta device, without weights.
    """

    recipe: StereoRecipe
    card: StereoModelMetadata
    sources: dict[str, list[StereoSample]]
    held_out: list[StereoSample]
    initial_model: StereoModel | None
    meta_network: StereoNetwork

    @classmethod
    def from_recipe(
        cls, recipe: StereoRecipe, data: Path, run: RunDirectory, cache: CacheOptions | None = None
    ) -> StereoTask:
        """Split the pairs and validate the settings. `cache` is unused, since pairs are read directly."""
        _check_batch_size(recipe)
        parent = _load_parent(recipe, run)
        recipe, licence = inherit_licence(recipe, parent and parent.card, run)
        recipe = recipe.model_copy(update={"network": _resolve_network_config(recipe, parent)})
        with torch.device("meta"):
            meta_network = StereoModelMetadata(network=recipe.network).build_network()
        if parent and not _get_tensor_shapes(parent.network).items() <= _get_tensor_shapes(meta_network).items():
            raise InputError(
                f"{recipe.start_from}: its layers are not those of {recipe.network.name}; start "
                "from another model, or use the recipe that made this one"
            )
        splits = dict.fromkeys(recipe.data.sources, recipe.data.split) | recipe.data.splits
        sources, held_out = _split_samples(recipe.data, splits, data, meta_network.supervised)
        samples = list(chain(*sources.values()))
        if (training := recipe.training).steps is None:
            step_count = math.ceil((training.epochs or 0) * len(samples) / training.crops)
            training = training.model_copy(update={"steps": step_count, "epochs": None})
            recipe = recipe.model_copy(update={"training": training})

        for matcher in recipe.data.matchers:
            find_matcher(matcher)
        if meta_network.supervised:
            _check_ground_truth(samples[:: len(samples) // _CHECKED_PAIR_COUNT + 1], meta_network)
            _check_ground_truth(held_out, meta_network)
        # A fingerprint reads each file, which for all of Scene Flow would take too long.
        fingerprints = {pair.compute_fingerprint() for pairs in sources.values() if len(pairs) < 5000 for pair in pairs}
        card = StereoModelMetadata(
            network=recipe.network,
            trained_on="; ".join(
                f"{name}, split {splits[name]}, {len(pairs):,} pairs" for name, pairs in sources.items()
            ),
            seen=tuple(sorted(fingerprints.union(parent.card.seen if parent else ()))),
            licence=licence,
        )
        if parent and not run.is_started:
            warn_if_trained_on(recipe.start_from, parent.card.seen, held_out)
        return cls(recipe, card, sources, held_out, parent, meta_network)

    @property
    def digest(self) -> str:
        names = [[sample.name for sample in samples] for samples in (*self.sources.values(), self.held_out)]
        return hashlib.sha256(repr((names, self.card.seen)).encode()).hexdigest()

    def build_network(self) -> StereoNetwork:
        network = self.card.build_network()
        if self.initial_model:  # EMCUA starts from MCUA, which lacks its last layers
            network.load_state_dict(self.initial_model.network.state_dict(), strict=False)
        return network

    def build_dataset(self) -> StereoCropDataset:
        return StereoCropDataset(self.sources, self.meta_network, self.recipe)

    def echo_batch(self, batch: StereoBatch, echo_index: int) -> StereoBatch:
        return batch

    def compute_loss(self, network: StereoNetwork, batch: StereoBatch, device: torch.device) -> Tensor:
        if not (self.recipe.training.bfloat16 and has_bfloat16(device)):
            return network.compute_loss(batch.to(device))
        with torch.autocast(device.type, torch.bfloat16):
            return network.compute_loss(batch.to(device))

    def accumulate_metrics(
        self, network: StereoNetwork, samples: list[StereoSample], device: torch.device
    ) -> np.ndarray:
        model = StereoModel(self.card, network)
        return sum((measure_sample(model, sample, str(device)) for sample in samples), np.zeros(2))

    def compute_metrics(self, totals: np.ndarray) -> Validation:
        score = compute_score(self.meta_network, totals, f"{len(self.held_out)} held-out training pairs")
        return Validation(score, max(score.selection_score, -0.999), {score.measure: score.value})

    def format_score(self, score: StereoScore) -> str:
        return str(score)

    def iterate_summary(self) -> Iterator[str]:
        if self.recipe.start_from:
            yield f"Fine-tuning {self.recipe.start_from}."
        parameter_count = sum(parameter.numel() for parameter in self.meta_network.parameters())
        yield f"{self.card.network.name}: {parameter_count:,} parameters, {self.recipe.training.steps:,} steps."

    def save_model(self, network: StereoNetwork, score: StereoScore | None, path: Path) -> None:
        scores = (score,) if score else ()
        StereoModel(self.card.model_copy(update={"scores": scores}), network).save(path)


def _check_batch_size(recipe: StereoRecipe) -> None:
    crop_count, (width, height) = recipe.training.crops, recipe.training.crop
    if (byte_count := crop_count * width * height * _BATCH_PIXEL_BYTES) > get_default_budget():
        raise TooLargeError(
            f"a batch of {crop_count} crops of {width} x {height} takes over "
            f"{format_size(byte_count)} of memory; reduce training.crops or training.crop"
        )


def _load_parent(recipe: StereoRecipe, run: RunDirectory) -> StereoModel | None:
    """Return the model to fine-tune, or the run's own, since `start_from` may have been replaced."""
    if recipe.start_from is None:
        return None
    is_resumed = run.last.exists() and run.load_recipe().start_from == recipe.start_from
    return StereoModel.load(run.last if is_resumed else recipe.start_from)


def _split_samples(
    settings: StereoData, splits: dict[str, str], data: Path, needs_ground_truth: bool
) -> tuple[dict[str, list[StereoSample]], list[StereoSample]]:
    """Return the training samples of each source, and the held-out samples. Generated ones are never held out."""
    sources, held_out = {}, []
    for name, source in settings.resolve_sources(get_stereo_dataset).items():
        samples = source.list_samples(data, splits[name])[1]
        if needs_ground_truth and (unlabelled := [sample for sample in samples if not sample.read_ground_truth]):
            raise InputError(
                f"{unlabelled[0].files[0]}: it has no ground-truth disparity; add that under disparity/, "
                "or train pasmnet, which needs none"
            )
        held_out_count = min(math.ceil(settings.hold_out * len(samples)), settings.most_held)
        train_count = max(len(samples) - held_out_count * bool(samples[0].files), 1)
        sources[name] = samples[:train_count]
        held_out += samples[train_count:]
    return sources, held_out


def _get_tensor_shapes(network: StereoNetwork) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in network.state_dict().items()}


def _resolve_network_config(recipe: StereoRecipe, parent: StereoModel | None) -> StereoNetworkConfig:
    """Return `recipe.network`, with its unset values taken from `parent`."""
    config = recipe.network
    if parent is None:
        if getattr(config, "frozen", False):
            raise InputError("network.frozen needs trained costs; add start_from=accurate")
        return config
    values, parent_values = dict(config), dict(parent.card.network)
    if not isinstance(config, type(parent.card.network)):
        return config
    extension_keys = {"residual"} if config.name == "mcua" else set()
    for key in sorted(config.model_fields_set & parent_values.keys() - _OVERRIDABLE_KEYS - extension_keys):
        if values[key] != parent_values[key]:
            raise InputError(
                f"{recipe.start_from}: it has network.{key} {parent_values[key]}, not {values[key]}; leave "
                "that key out of the recipe"
            )
    return config.model_copy(update={key: parent_values[key] for key in parent_values.keys() - config.model_fields_set})


def _check_ground_truth(samples: list[StereoSample], network: StereoNetwork) -> None:
    """Check that `samples` have known disparities, within the range of `network`."""
    if not samples:
        return
    disparities = np.concatenate(
        [load_ground_truth(sample, sample.read_pair(), network)[::4, ::4].ravel() for sample in samples]
    )
    disparities = disparities[np.isfinite(disparities)]
    name = samples[0].files[0] if samples[0].files else "the data"
    if not len(disparities):
        raise InputError(f"{name}: no disparity is known in this or the other pairs; check the ground truth")
    if isinstance(network, EndToEndNetwork):
        fraction = np.mean((disparities < 0) | (disparities >= network.disparity_count))
        message = (
            f"{name} and others: {fraction:.0%} of the ground-truth disparities lie outside 0 to "
            f"{network.disparity_count}, and add no loss; raise network.levels, or downscale the pairs"
        )
        if fraction > 0.5:
            raise InputError(message)
        if fraction > 0.05:
            warnings.warn(message, stacklevel=2)
