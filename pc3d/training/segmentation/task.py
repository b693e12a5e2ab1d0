"""The segmentation `Task`. Building it validates the data, before training starts."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, filterfalse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pc3d.core.classes import ClassSet
from pc3d.core.errors import InputError, OutputError
from pc3d.core.label_schema import NOISE_CLASSES
from pc3d.core.progress import ProgressCallback
from pc3d.datasets import Sample
from pc3d.datasets.base import clear_class_noise_flags
from pc3d.datasets.segmentation import custom_classes
from pc3d.inference import Segmenter
from pc3d.metrics import Confusion
from pc3d.models import Model, ModelMetadata, Preprocessing, RandLANet
from pc3d.models.domain import TrainingDomain
from pc3d.models.point_batch import PointBatch
from pc3d.training.licences import combine_licences, inherit_licence
from pc3d.training.recipes.recipe import Recipe
from pc3d.training.run import RunDirectory
from pc3d.training.segmentation.cache import CachedCloud, CloudCache
from pc3d.training.segmentation.class_mapping import ClassMapping, check_file_codes, resolve_mapping
from pc3d.training.segmentation.crops import CropDataset
from pc3d.training.segmentation.defaults import resolve_defaults, select_held_out_names
from pc3d.training.segmentation.label_sets import HeldOutConfusion, LabelSpace
from pc3d.training.segmentation.losses import Targets, compute_class_weights, compute_segmentation_loss
from pc3d.training.segmentation.sources import Source, list_sources, match_held_out_names
from pc3d.training.task import CacheOptions, Table, Validation, log, warn_if_trained_on


@dataclass(frozen=True)
class SegmentationTask:
    """The `Task` of training a segmentation model.

    Attributes:
        recipe: with all defaults resolved.
        sources: the cached training clouds of each source.
        mappings: the class mapping of each source. The first source defines the model's classes.
        held_out_by_source: the samples that select the best model.
        held_out_names: those that enter the digest, which include a model-labelled first source's.
        label_counts: training points of each label of `label_space`, after voxelization.
        initial_model: the model to fine-tune, unless the run is resumed.
    """

    recipe: Recipe
    card: ModelMetadata
    sources: dict[str, list[CachedCloud]]
    mappings: dict[Source, ClassMapping]
    held_out_by_source: dict[Source, list[Sample]]
    held_out_names: list[str]
    label_space: LabelSpace
    label_counts: np.ndarray
    initial_model: Model | None

    @classmethod
    def from_recipe(cls, recipe: Recipe, data: Path, run: RunDirectory, cache: CacheOptions) -> SegmentationTask:
        build_task = partial(
            build_segmentation_task, recipe, data, progress=cache.progress, workers=cache.worker_count, run=run
        )
        default_directory = run.directory / "cache"
        if cache.directory:
            try:
                return build_task(Path(cache.directory))
            except OutputError:
                log.warning("%s is not writable, so the cache is %s.", cache.directory, default_directory)
        return build_task(default_directory)

    @property
    def digest(self) -> str:
        clouds = [(cloud.size, cloud.class_counts) for cloud in chain(*self.sources.values())]
        return hashlib.sha256(repr((clouds, self.held_out_names)).encode()).hexdigest()

    @property
    def held_out(self) -> list[Sample]:
        return list(chain(*self.held_out_by_source.values()))

    @cached_property
    def label_weights(self) -> np.ndarray:
        """The loss weight of each label. A set's is the mean over its points' estimated classes."""
        fractions = self.label_space.estimate_class_fractions(self.label_counts)
        return fractions @ compute_class_weights(self.label_counts @ fractions, self.recipe.training.class_weights)

    @property
    def class_counts(self) -> np.ndarray:
        return self.label_counts[: len(self.card.classes)]

    @property
    def class_weights(self) -> np.ndarray:
        return self.label_weights[: len(self.card.classes)]

    def build_network(self) -> RandLANet:
        """Return a new network, or the model to fine-tune with a head for the new classes."""
        names = self.card.class_set.names
        network = self.card.build_network(len(names))
        if self.initial_model is None:
            return network
        weights, parent_names = (self.initial_model.network.state_dict(), self.initial_model.card.class_set.names)
        for key in ("class_weight", "class_bias"):
            head = network.get_parameter(key).detach() * 0.1  # new classes start with small logits
            for name in set(names) & set(parent_names):
                head[..., names.index(name)] = weights[key][..., parent_names.index(name)]
            weights[key] = head
        # Batch norm's running statistics are reset for the new data.
        weights |= {key: torch.tensor(0) for key in weights if key.endswith("num_batches_tracked")}
        network.load_state_dict(weights)
        return network

    def build_dataset(self) -> CropDataset:
        return CropDataset(self.sources, self.card, self.recipe)

    def echo_batch(self, batch: tuple[PointBatch, Targets], echo_index: int) -> tuple[PointBatch, Targets]:
        if not self.recipe.augmentation.rotate or "xyz" in self.card.preprocessing.features:
            return batch
        return batch[0].rotate_90_degrees(echo_index), batch[1]

    def compute_loss(self, network: RandLANet, batch: tuple[PointBatch, Targets], device: torch.device) -> Tensor:
        weights, space = torch.tensor(self.label_weights, dtype=torch.float32, device=device), self.label_space
        membership = torch.tensor(space.membership, device=device) if space.label_sets else None
        logits = network(*batch[0].to(device))
        with torch.autocast(device.type, enabled=False):
            return compute_segmentation_loss(logits.float(), batch[1], weights, self.recipe.training.lovasz, membership)

    def accumulate_metrics(self, network: RandLANet, samples: list[Sample], device: torch.device) -> np.ndarray:
        """Return the stacked confusion matrices of the sources in `held_out_by_source`."""
        segmenter, space = Segmenter(Model(self.card, network), device), self.label_space
        sample_ids, matrices = set(map(id, samples)), []
        for source, held_out in self.held_out_by_source.items():
            mapping, dataset, confusion = self.mappings[source], source.dataset, Confusion.empty(space.names)
            label_table = np.array([*space.get_label_table(mapping.label_sets), -1])
            for sample in (sample for sample in held_out if id(sample) in sample_ids):
                cloud = clear_class_noise_flags(sample.read_cloud(), mapping.labels, dataset.scheme)
                labels = dataset.map_codes_to_labels(
                    cloud.labels, mapping.labels, sample.label_source, mapping.ignore, cloud.noise
                )
                ground_truth, predicted = label_table[labels], segmenter(cloud, force=True).labels
                confusion.add(ground_truth, space.match_predictions(ground_truth, predicted))
            matrices.append(confusion.counts)
        return np.stack(matrices)

    def compute_metrics(self, totals: np.ndarray) -> Validation:
        names, class_count = self.label_space.names, len(self.card.classes)
        by_source = {
            source.name: HeldOutConfusion(names, counts, class_count)
            for source, counts in zip(self.held_out_by_source, totals, strict=True)
            if len(totals) > 1
        }
        confusion = HeldOutConfusion(names, totals.sum(axis=0), class_count, by_source)
        metrics = {"accuracy": confusion.accuracy, "miou": confusion.miou()}
        metrics |= {f"miou/{name}": source_confusion.miou() for name, source_confusion in by_source.items()}
        return Validation(confusion, confusion.miou(), metrics)

    def format_score(self, score: HeldOutConfusion) -> str:
        by_source = ", ".join(f"{name} {100 * confusion.miou():.1f}" for name, confusion in score.by_source.items())
        return f"accuracy {100 * score.accuracy:.1f}, mIoU {100 * score.miou():.1f}" + (by_source and f" ({by_source})")

    def iterate_summary(self) -> Iterator[str | Table]:
        card, (first_source, mapping) = self.card, next(iter(self.mappings.items()))
        dataset, scheme = first_source.dataset, first_source.dataset.scheme
        if self.recipe.start_from:
            yield f"Fine-tuning {self.recipe.start_from}, with its architecture and features."
        if self.initial_model:
            parent_names = self.initial_model.card.class_set.names
            if new_names := [name for name in card.class_set.names if name not in parent_names]:
                yield f"Classes that it lacks, which start afresh: {', '.join(new_names)}."
                if not dataset.classes:
                    yield f"data.names can give your codes its names ({', '.join(parent_names[:3])}...)."
        yield f"Grid size {card.preprocessing.grid_size:g} m; features: {', '.join(card.preprocessing.features)}."
        codes = {member.name: member.codes.get(scheme, ()) for member in mapping.labels.members}
        yield [("class", "codes", "points", "weight")] + [
            (name, _format_codes(codes.get(name, ())), f"{count:,}", f"{weight:.2f}")
            for name, count, weight in zip(self.label_space.names, self.label_counts, self.label_weights, strict=True)
        ]
        class_codes = set(chain(*codes.values()))
        yield f"Ignored codes: {_format_codes({*dataset.ignored_codes - class_codes, *mapping.ignore}) or 'none'}."
        for source, source_mapping in list(self.mappings.items())[1:]:
            if source_mapping.is_resolved:
                yield f"Codes of {source.name}: {_format_mapping(source_mapping, source.dataset.scheme)}."
        if any(file.is_las for file in first_source.label_files):
            noise_codes = _format_codes({*map(int, NOISE_CLASSES)} - class_codes)
            suffix = f" Noise codes, unless data.names names them: {noise_codes}." if noise_codes else ""
            yield f"In LAS, code 0 is unlabelled and withheld points are left out.{suffix}"

    def save_model(self, network: RandLANet, score: HeldOutConfusion | None, path: Path) -> None:
        protocol = "held-out training clouds, 1 vote, absent classes skipped"
        scores = []
        if score is not None:
            if score.points[score.class_count :].any():
                protocol += ", any class of a label set is correct in the accuracy and enters no IoU"
            scores.append(score.build_score(f"{len(self.held_out)} {protocol}"))
            for (name, confusion), samples in zip(
                score.by_source.items(), self.held_out_by_source.values(), strict=False
            ):
                scores.append(confusion.build_score(f"{name}: {len(samples)} {protocol}"))
        Model(self.card.model_copy(update={"scores": tuple(scores)}), network).save(path)


def build_segmentation_task(
    recipe: Recipe,
    data: Path,
    cache: Path,
    progress: ProgressCallback,
    workers: int = 0,
    run: RunDirectory | None = None,
) -> SegmentationTask:
    """List the samples in `data`, resolve the recipe's defaults, and update the entries in `cache`."""
    sources = list_sources(recipe.data, data)
    first_source = sources[0]
    if first_source.settings.mapping and not (first_source.dataset.classes or recipe.data.names):
        raise InputError(
            f"{first_source.recipe_key} has a mapping, so its codes do not define the model's classes; "
            "give those with their output codes, as in data.names={2: ground, 5: vegetation}"
        )
    initial_model, parent = _load_parent(recipe, run)
    recipe, licence = inherit_licence(recipe, parent, run)
    for teacher in chain(*(source.teachers for source in sources)):
        licence = combine_licences(licence, teacher.licence)
    recipe = _resolve_hold_out(recipe, first_source, run)
    recipe = resolve_defaults(recipe, first_source.samples, first_source.label_files, parent, progress)
    classes = _get_model_classes(recipe, first_source)
    mappings = {source: resolve_mapping(source, first_source, classes, recipe.data.ignore) for source in sources}
    label_sets = {label_set for mapping in mappings.values() for label_set in mapping.label_sets}
    space = LabelSpace(classes.names, tuple(sorted(label_sets)))
    training_samples, held_out = _split_samples(sources, recipe, data)

    preprocessing = Preprocessing.model_validate(recipe.preprocessing.model_dump())
    is_resumed = bool(run and run.is_started)
    caches = {
        source: CloudCache(cache, source.dataset_name, mapping.labels, mapping.ignore, preprocessing, is_resumed)
        for source, mapping in mappings.items()
    }
    for source, mapping in mappings.items():
        if mapping.is_resolved and source.label_files:
            progress(f"Checking the codes of {source.name}", 0, 1)
            check_file_codes(source, mapping, filterfalse(caches[source].is_cached, source.samples))
    clouds: dict[Source, list[CachedCloud]] = {}
    label_counts = np.zeros(len(space.names), int)
    for source, mapping in mappings.items():
        label_table = space.get_label_table(mapping.label_sets)
        training_names = {sample.name for sample in training_samples[source]}
        # Held-out samples are cached too, which validates them before training starts.
        entries = caches[source].load_clouds(source.samples, workers, progress)
        for sample, cloud in zip(source.samples, entries, strict=True):
            if sample.name in training_names:
                clouds.setdefault(source, []).append(
                    replace(cloud, label_table=label_table) if mapping.label_sets else cloud
                )
                label_counts[list(label_table)] += cloud.class_counts
    if not label_counts.any():
        raise InputError(f"{data}: no labelled point is left to train on; ignore or hold out less")

    fingerprints = {sample.compute_fingerprint() for sample in chain(*training_samples.values())}
    card = ModelMetadata(
        architecture=recipe.architecture,
        preprocessing=preprocessing,
        classes=classes.members,
        ignored=recipe.data.ignore,
        domain=_compute_domain(recipe.data.kind, clouds, parent),
        trained_on="; ".join(_describe_source(source, len(entries)) for source, entries in clouds.items()),
        seen=tuple(sorted(fingerprints.union(parent.seen if parent else ()))),
        licence=licence,
    )
    task = SegmentationTask(
        recipe,
        card,
        {source.name: entries for source, entries in clouds.items()},
        mappings,
        _select_ground_truth(held_out),
        [sample.name for sample in chain(*held_out.values())],
        space,
        label_counts,
        initial_model,
    )
    if initial_model:
        warn_if_trained_on(recipe.start_from, initial_model.card.seen, task.held_out)
    return task


def _resolve_hold_out(recipe: Recipe, first_source: Source, run: RunDirectory | None) -> Recipe:
    """Return `recipe` with `data.hold_out` set. The default is none if `first_source` has a `hold_out` of its own."""
    if recipe.data.hold_out is not None:
        return recipe
    if first_source.is_model_labelled and run and run.is_started:  # 0.9.0 held out model-labelled clouds too
        hold_out = run.load_recipe().data.hold_out
    elif first_source.is_model_labelled or first_source.settings.hold_out:
        hold_out = ()
    else:
        hold_out = tuple(select_held_out_names(first_source.ground_truth_samples))
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"hold_out": hold_out})})


def _get_model_classes(recipe: Recipe, first_source: Source) -> ClassSet:
    names = recipe.data.names
    classes = first_source.dataset.classes or custom_classes.build_named_classes(first_source.label_files, names)
    if unknown_names := set(recipe.augmentation.paste_classes) - set(classes.names):
        raise InputError(f"augmentation.paste_classes names {min(unknown_names)!r}; use {', '.join(classes.names)}")
    return classes


def _split_samples(
    sources: list[Source], recipe: Recipe, data: Path
) -> tuple[dict[Source, list[Sample]], dict[Source, list[Sample]]]:
    """Return the training samples and the validation samples of each source.

    `data.hold_out` removes samples from every source, since sources may derive from the same scans,
    but selects validation samples only in the first.
    """
    all_samples = [sample for source in sources for sample in source.samples]
    shared_names = match_held_out_names(all_samples, recipe.data.hold_out or (), "data.hold_out", data)
    training_samples, held_out = {}, {}
    for source in sources:
        key, samples = f"{source.recipe_key}.hold_out", source.samples
        source_names = match_held_out_names(samples, source.settings.hold_out, key, source.directory)
        excluded_names = source_names | shared_names
        validation_names = excluded_names if source is sources[0] else source_names
        training_samples[source] = [sample for sample in samples if sample.name not in excluded_names]
        held_out[source] = [sample for sample in samples if sample.name in validation_names]
    return training_samples, held_out


def _select_ground_truth(held_out: dict[Source, list[Sample]]) -> dict[Source, list[Sample]]:
    """Return `held_out` without the model-labelled samples, and without the sources that then have none."""
    selection = {}
    for source, samples in held_out.items():
        names = {sample.name for sample in samples}
        selection[source] = [sample for sample in source.ground_truth_samples if sample.name in names]
    return {source: samples for source, samples in selection.items() if samples}


def _describe_source(source: Source, cloud_count: int) -> str:
    description = f"{source.name}, split {source.split}, {cloud_count} cloud{'s' * (cloud_count != 1)}"
    if teacher_names := ", ".join(teacher.name for teacher in source.teachers):
        return f"{description}, {'partly ' * (not source.is_model_labelled)}model-labelled by {teacher_names}"
    return f"{description}, model-labelled" if source.settings.model_labelled else description


def _compute_domain(kind: str, clouds: dict[Source, list[CachedCloud]], parent: ModelMetadata | None) -> TrainingDomain:
    # Model-labelled clouds may be small parts of a scene, which would make the domain too permissive.
    sources = [source for source in clouds if not source.is_model_labelled] or clouds
    domain = TrainingDomain.from_statistics(kind, [cloud.survey for source in sources for cloud in clouds[source]])
    if not (parent and parent.domain) or parent.domain.sensor_height is None:
        return domain
    # Fine-tuning keeps the parent's centring, and so its sensor frame, unless the training clouds are in another.
    if all(_is_in_sensor_frame(clouds[source], parent.domain) for source in sources):
        return domain.model_copy(update={"sensor_height": parent.domain.sensor_height})
    return domain


def _is_in_sensor_frame(clouds: list[CachedCloud], domain: TrainingDomain) -> bool:
    """Return whether at least half of a strided sample of `clouds` have the sensor position of `domain`."""
    samples = [cloud.sample_positions(1000) for cloud in clouds[:: len(clouds) // 32 + 1]]
    return 2 * sum(domain.find_sensor_violation(xyz) is None for xyz in samples) >= len(samples)


def _load_parent(recipe: Recipe, run: RunDirectory | None) -> tuple[Model | None, ModelMetadata | None]:
    """Return the model to fine-tune, unless the run has started, and the metadata to inherit from."""
    if recipe.start_from is None:
        return None, None
    if not (run and run.is_started):
        model = Model.load(recipe.start_from)
        return model, model.card
    # `start_from` may have been replaced since the run started, so the run's files take precedence.
    stored = run.load_recipe()
    card = Model.load(run.last if run.last.exists() else recipe.start_from).card
    return None, card.model_copy(update={"architecture": stored.architecture, "preprocessing": stored.preprocessing})


def _format_mapping(mapping: ClassMapping, scheme: str) -> str:
    targets = [(member.codes[scheme], member.name) for member in mapping.labels.members] + [(mapping.ignore, "none")]
    return "; ".join(f"{_format_codes(codes)} -> {name}" for codes, name in targets if codes)


def _format_codes(codes: Iterable[int]) -> str:
    return ",".join(map(str, sorted(codes)))
