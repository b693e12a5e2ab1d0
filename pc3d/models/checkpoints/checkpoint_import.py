"""RandLA-Net checkpoints of Open3D-ML, torch-pointcloud and tsunghan-wu's port, as pc3d models."""

import re
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from pc3d.core import serialization
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath, check_input_file
from pc3d.models.checkpoints.checkpoint_layouts import Implementation, SourceCheckpoint
from pc3d.models.checkpoints.published_settings import BENCHMARKS, PublishedSettings, select_settings
from pc3d.models.config import Architecture, Preprocessing
from pc3d.models.features.definitions import FeatureName
from pc3d.models.model import Model, ModelMetadata

CONVERTER_VERSION = 1  # incremented when the result of a conversion changes, to invalidate cached ones
_FEATURES: dict[int, tuple[FeatureName, ...]] = {3: ("xyz",), 4: ("xyz", "remission"), 6: ("xyz", "rgb")}


def import_checkpoint(path: AnyPath, dataset: str | None = None) -> Model:
    """Convert a torch or safetensors checkpoint, with the preprocessing that it was trained with.

    Args:
        dataset: one of `BENCHMARKS`; by default inferred from the class count and from `path`.
    """
    path = check_input_file(path)
    source_state = serialization.read_checkpoint(path)
    try:
        return _convert_checkpoint(path, SourceCheckpoint(source_state), dataset)
    except InputError:
        raise
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: not a RandLA-Net of Open3D-ML (2022 or later), torch-pointcloud or tsunghan-wu's port "
            f"({str(error).splitlines()[0]} is missing or has the wrong shape); use a checkpoint of one of them"
        ) from error


def _convert_checkpoint(path: Path, source: SourceCheckpoint, dataset: str | None) -> Model:
    stem, head = source.get_tensor("stem.weight"), source.get_tensor("class_weight")
    if stem is None or head is None or not source.widths:
        raise KeyError("the stem, the encoder or the head")
    channel_count, stem_width = stem.shape
    dataset = _select_dataset(path, dataset, head.shape[1])
    settings = select_settings(source, dataset)
    if channel_count not in _FEATURES:
        raise InputError(
            f"{path}: the network has {channel_count} input channels; pc3d imports xyz, with remission or rgb"
        )
    card = ModelMetadata(
        architecture=Architecture(
            widths=tuple(source.widths),
            ratios=tuple(4 if stage < 4 else 2 for stage in range(len(source.widths))),
            stem_width=stem_width,
            residual_slope=settings.residual_slope,
        ),
        preprocessing=Preprocessing(
            grid_size=settings.grid_size,
            features=_FEATURES[channel_count],
            centre=settings.centre,
            crop_points=settings.crop_points,
        ),
        classes=settings.classes.members,
        domain=settings.domain,
        trained_on=f"{dataset}; imported from {path.name}",
        licence=f"that of {path.name} and of {dataset}",
    )
    build_network = partial(card.build_network, len(card.classes))
    state_dict = serialization.build_bounded_network(build_network, source.state, path).state_dict()
    for key in state_dict:
        if (tensor := source.get_tensor(key)) is not None:
            state_dict[key] = tensor
        elif not re.search(r"(?<!norm)\.bias$|num_batches_tracked$", key):  # the port has no biases
            raise KeyError(key)
    # torch-pointcloud's module is configurable, and an unread layer would change the logits.
    if source.implementation == Implementation.TORCH_POINTCLOUD and source.unread_keys:
        raise InputError(
            f"{path}: {min(source.unread_keys)} is not a tensor of the paper's RandLA-Net; "
            "use one of torch-pointcloud's published configurations"
        )
    _adapt_inputs_and_outputs(state_dict, settings)
    return Model(card, serialization.restore_network(build_network, state_dict, path))


def _adapt_inputs_and_outputs(state_dict: dict[str, Tensor], settings: PublishedSettings) -> None:
    """Make the network take pc3d's colours of 0-1, and output logits in pc3d's class order."""
    if len(stem := state_dict["stem.weight"]) == 6:
        state_dict["stem.weight"] = torch.cat([stem[:3].float(), stem[3:].float() * settings.colour_scale])
    if settings.output_names:
        columns = [settings.output_names.index(name) for name in settings.classes.names]
        for key in ("class_weight", "class_bias"):
            state_dict[key] = state_dict[key][..., columns]


def _select_dataset(path: Path, dataset: str | None, class_count: int) -> str:
    candidates = [name for name, benchmark in BENCHMARKS.items() if len(benchmark.classes) == class_count]
    if not candidates or dataset not in (None, *candidates):
        sizes = ", ".join(f"{name} ({len(benchmark.classes)})" for name, benchmark in BENCHMARKS.items())
        raise InputError(
            f"{path}: the network has {class_count} classes; the data set must match, and be one of {sizes}"
        )
    if dataset is not None or len(candidates) == 1:
        return dataset or candidates[0]
    # The networks of Semantic3D and Toronto-3D have the same tensor shapes.
    for part in reversed(path.absolute().parts):
        if len(matches := [name for name in candidates if name in re.sub(r"[-_ ]", "", part.lower())]) == 1:
            return matches[0]
    options = " or ".join(f"--dataset {name}" for name in candidates)
    raise InputError(
        f"{path}: several data sets have {class_count} classes; convert it with `pc3d import` and {options}"
    )
