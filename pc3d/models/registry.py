"""The models that load by name: bundled, pretrained and installed. This module does not import torch."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pc3d.core import model_paths
from pc3d.core.hub import HubFile
from pc3d.core.model_header import is_checkpoint, read_description


@dataclass(frozen=True)
class PretrainedModel:
    """A checkpoint on the hub, with its published scores as fractions.

    Attributes:
        dataset: The `dataset` argument of `import_checkpoint`.
        size_bytes: The approximate size of the file, from its architecture.
        held_out: Patterns, as for `fnmatch`, of the names of the labelled samples that it was not trained on.
    """

    name: str
    source: HubFile
    dataset: str
    class_count: int
    trained_on: str
    licence: str
    miou: float
    accuracy: float
    protocol: str
    size_bytes: int
    held_out: tuple[str, ...]

    def is_trained_on(self, dataset_name: str, sample_name: str) -> bool:
        """Return whether a labelled sample is training data, or derives from it as in `semantickitti-maps`."""
        is_held_out = any(fnmatchcase(sample_name, pattern) for pattern in self.held_out)
        return dataset_name.partition("-")[0] == self.dataset and not is_held_out

    def find_local_copy(self) -> Path | None:
        """Return the file that the user installed under this name, or else the downloaded one, or None."""
        installed_path = model_paths.get_installed_path(self.name)
        return installed_path if installed_path.is_file() else self.source.find_local_copy()

    def fetch_file(self) -> Path:
        """Return the local copy, and download it first if there is none."""
        return self.find_local_copy() or self.source.fetch_file(model_paths.get_installed_path(self.name))

    def get_metadata(self) -> dict[str, Any]:
        """Return the fields of `ModelMetadata` that the checkpoint does not store."""
        protocol = f"{self.protocol}, as published by torch-pointcloud"
        score = {"protocol": protocol, "accuracy": self.accuracy, "miou": self.miou, "iou": {}}
        return {"trained_on": self.trained_on, "licence": self.licence, "scores": [score]}


def _build_source(repository_name: str, revision: str) -> HubFile:
    return HubFile(f"torch-pointcloud/{repository_name}", revision, "model.safetensors")


# Addresses, revisions, scores and the weights' licence are those of torch-pointcloud 0.0.18.
PRETRAINED_MODELS = {
    model.name: model
    for model in (
        PretrainedModel(
            name="randlanet-semantickitti",
            source=_build_source("randlanet.semantickitti.tsung-han-wu", "dc47307d49653d40e7e5450c1bf4ae2012992b93"),
            dataset="semantickitti",
            class_count=19,
            trained_on="semantickitti, by Tsung-Han Wu",
            licence="MIT; and CC BY-NC-SA 4.0 (non-commercial)",
            miou=0.5539,
            accuracy=0.9005,
            protocol="semantickitti, sequence 08",
            size_bytes=5_000_000,
            held_out=("08/*",),
        ),
        PretrainedModel(
            name="randlanet-s3dis",
            source=_build_source("randlanet.s3dis-area3.open3d", "6a3e8db3f6a37c3dba1febd6b67ceaff1ccf315c"),
            dataset="s3dis",
            class_count=13,
            trained_on="s3dis, all areas but 3, by Open3D-ML",
            licence="MIT; and S3DIS's terms of use",
            miou=0.7043,
            accuracy=0.8790,
            protocol="s3dis, area 3",
            size_bytes=20_000_000,
            held_out=("Area_3/*",),
        ),
        PretrainedModel(
            name="randlanet-semantic3d",
            source=_build_source("randlanet.semantic3d.open3d", "3a3f5f5b869e2860e2607335fb31eaa802be8cb8"),
            dataset="semantic3d",
            class_count=8,
            trained_on="semantic3d, by Open3D-ML",
            licence="MIT; and CC BY-NC-SA 3.0 (non-commercial)",
            miou=0.9034,
            accuracy=0.9856,
            protocol="semantic3d, two validation stations at sites of the training data",
            size_bytes=20_000_000,
            held_out=("bildstein1", "domfountain1"),
        ),
        PretrainedModel(
            name="randlanet-toronto3d",
            source=_build_source("randlanet.toronto3d.open3d", "70bda7400a0944262eff307f946851183e892ec8"),
            dataset="toronto3d",
            class_count=8,
            trained_on="toronto3d, by Open3D-ML",
            licence="MIT; and Toronto-3D's terms of use",
            miou=0.7388,
            accuracy=0.9585,
            protocol="toronto3d, tile L002",
            size_bytes=20_000_000,
            held_out=("L002",),
        ),
        PretrainedModel(
            name="randlanet-parislille3d",
            source=_build_source("randlanet.parislille3d.open3d", "58beb0036070d020696bcb69aeb331d4fe5744fb"),
            dataset="parislille3d",
            class_count=9,
            trained_on="parislille3d, by Open3D-ML",
            licence="MIT; and Paris-Lille-3D's terms of use",
            miou=0.8305,
            accuracy=0.9867,
            protocol="parislille3d, tile Lille2",
            size_bytes=20_000_000,
            held_out=("Lille2",),
        ),
    )
}


@dataclass(frozen=True)
class ModelScore:
    """Metrics by name, and how they were measured. All but PSNR are fractions."""

    protocol: str
    metrics: dict[str, float]


@dataclass(frozen=True)
class ModelSummary:
    """A row of `pc3d models`.

    Attributes:
        kind: "segmentation model", "stereo model", or None for an installed file without pc3d's metadata.
        path: The local file, or None until it is downloaded. Until then, `size_bytes` is approximate.
    """

    name: str
    origin: Literal["bundled", "hub", "installed"]
    kind: str | None
    class_count: int | None
    trained_on: str
    licence: str
    scores: tuple[ModelScore, ...]
    size_bytes: int
    path: Path | None
    address: str | None = None


def list_models() -> list[ModelSummary]:
    """Describe every model that loads by name, without network access."""
    bundled_names = model_paths.list_bundled_models()
    installed_paths = {
        name: path
        for name in model_paths.list_installed_models()
        if name not in (*bundled_names, *PRETRAINED_MODELS) and (path := model_paths.get_installed_path(name)).is_file()
    }
    return [
        *(_summarize_file(name, "bundled", model_paths.resolve_model_path(name)) for name in bundled_names),
        *map(_summarize_pretrained_model, PRETRAINED_MODELS.values()),
        *(_summarize_file(name, "installed", path) for name, path in installed_paths.items()),
    ]


def _summarize_pretrained_model(model: PretrainedModel) -> ModelSummary:
    path = model.find_local_copy()
    if path and not is_checkpoint(path):  # a pc3d model or an invalid file, which loads without `get_metadata`
        return _summarize_file(model.name, "installed", path)
    scores = tuple(map(_parse_score, model.get_metadata()["scores"]))
    size_bytes = path.stat().st_size if path else model.size_bytes
    return ModelSummary(
        model.name, "hub", "segmentation model", model.class_count, model.trained_on, model.licence, scores,
        size_bytes, path, str(model.source),
    )  # fmt: skip


def _summarize_file(name: str, origin: Literal["bundled", "installed"], path: Path) -> ModelSummary:
    description, size_bytes = read_description(path) or {}, path.stat().st_size
    try:
        kind, trained_on, licence = (str(description[key]) for key in ("kind", "trained_on", "licence"))
        class_count = len(description.get("classes", ())) or None
        scores = tuple(map(_parse_score, description["scores"]))
    except KeyError, TypeError, ValueError:  # a checkpoint, or an invalid file, which only loading reports
        return ModelSummary(name, origin, None, None, "", "unspecified", (), size_bytes, path)
    return ModelSummary(name, origin, kind, class_count, trained_on, licence, scores, size_bytes, path)


def _parse_score(score: dict[str, Any]) -> ModelScore:
    if "measure" in score:
        return ModelScore(str(score["protocol"]), {str(score["measure"]): float(score["value"])})
    return ModelScore(str(score["protocol"]), {"mIoU": float(score["miou"]), "accuracy": float(score["accuracy"])})
