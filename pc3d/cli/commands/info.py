"""`pc3d info`."""

import platform
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import pc3d
from pc3d.cli import options, stereo_options
from pc3d.cli.console import format_percent, print_result
from pc3d.core.errors import InputError, NoCloudError

if TYPE_CHECKING:
    from pc3d.io.streaming.sampling import FileSample

InfoRows = Iterator[tuple[str, object]]  # names and values

_EXTRA_PACKAGES = {
    "train": ["accelerate"],
    "view": ["open3d", "open3d-cpu"],
    "onnx": ["onnxscript"],
    "e57": ["pye57"],
    "cuda": ["pykeops"],
    "scatter": ["torch-scatter"],
}


def run_info(
    paths: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="A cloud, a model, or one calibration's files.")
    ] = None,
    cameras: stereo_options.Cameras = None,
    calib_units: stereo_options.CalibUnits = None,
    lens: stereo_options.Lens = None,
    units: options.Units = None,
    columns: options.Columns = None,
) -> None:
    """Describe a cloud, a calibration or a model; with no file, this installation."""
    sections = (
        _describe_files(paths, units, columns, {"cameras": cameras, "units": calib_units, "lens": lens})
        if paths
        else [_describe_installation()]
    )
    for index, section in enumerate(sections):
        rows = list(section)
        width = max(len(name) for name, _ in rows)
        if index:
            print_result()
        print_result(*(f"{name:{width}}  {value}".rstrip() for name, value in rows))


def _describe_files(
    paths: list[Path], units: str | None, columns: str | None, rig_options: dict[str, Any]
) -> Iterator[InfoRows]:
    from pc3d.stereo.cameras.formats import is_calibration_file

    if calibration_paths := list(filter(is_calibration_file, paths)):
        yield _describe_calibration(calibration_paths, pc3d.stereo.Rig.load(*calibration_paths, **rig_options))
    for path in (path for path in paths if path not in calibration_paths):
        yield _describe_model(path) if _is_model(path) else _describe_cloud(path, units, columns)


def _is_model(path: Path) -> bool:
    from pc3d.core import model_paths
    from pc3d.core.hub import HubFile

    if path.is_dir():
        if model_paths.find_directory_model(path) is None:
            raise InputError(
                f"{path}: this is a directory, and it has no best.safetensors; "
                "specify a file in it, or a run that has saved a model"
            )
        return True
    if path.suffix.lower() in model_paths.MODEL_SUFFIXES or HubFile.parse_address(path):
        return True
    return not path.exists() and (not path.suffix or str(path) in model_paths.list_installed_models())


def _describe_cloud(path: Path, units: str | None, columns: str | None) -> InfoRows:
    from pc3d.core.attributes import ATTRIBUTES
    from pc3d.io.streaming.sampling import read_sample

    try:
        sample = read_sample(path, 0, units, columns)
    except NoCloudError as error:
        raise InputError(f"{path}: no cloud, calibration or model; check its type") from error
    yield "cloud", path
    yield "points", f"{sample.point_count:,}"
    for axis, low, high in zip("xyz", sample.min_xyz, sample.max_xyz, strict=True):
        yield axis, f"{low:,.3f} to {high:,.3f} m" if low <= high else "none finite"
    unit = " and ".join(dict.fromkeys(f"{metres:.6g} m" for metres in sample.reader.metres_per_unit))
    unit_source = sample.reader.unit_source
    yield "stored unit", f"{unit}, from {unit_source}" if unit_source else f"{unit}, assumed"
    if (footprint := sample.reader.get_footprint()) and footprint.crs_name:
        yield "system", footprint.crs_name
    names = [name for name, attribute in ATTRIBUTES.items() if name != "xyz" and attribute.column_aliases]
    fields = [name for name in names if getattr(sample.cloud, name) is not None]
    yield "has", ", ".join(fields + ["confidence"] * (sample.confidence is not None)) or "xyz alone"
    yield from _describe_labels(sample)


def _describe_labels(sample: FileSample) -> InfoRows:
    """Yield a row for each class present, keyed by its class index in a result, or else by its code."""
    from pc3d.view.labels import build_display_classes

    schema, labels = sample.reader.label_schema, sample.distinct_labels
    if sample.cloud.labels is None and not labels.noise.any():
        return
    corrections = " and ".join(sample.corrected_fields)
    yield "labels", schema.describe_labels() + f", corrected in {corrections}" * bool(corrections)
    classes, row_counts = build_display_classes(sample), Counter[tuple[int, int, str]]()
    for row, class_index in enumerate(classes.get_class_indices(labels).tolist()):
        name = classes.class_set.names[class_index] if class_index >= 0 else "no class"
        if labels.noise[row]:
            key = 2, int(labels.noise[row]), name
        elif labels.indices is not None and labels.indices[row] >= 0:
            key = 0, int(labels.indices[row]), name
        else:
            key = 1, -1 if labels.codes is None else int(labels.codes[row]), name
        row_counts[key] += int(sample.label_counts[row])
    for (kind, number, name), count in sorted(row_counts.items()):
        code = "unlabelled" if number == -1 else f"{'code ' * bool(schema.class_names)}{number}"
        title = (number, code, "noise")[kind]
        yield f"  {title}", f"{name}: {count:,} ({format_percent(count / sample.point_count)}%)"


def _describe_calibration(paths: list[Path], rig: pc3d.stereo.Rig) -> InfoRows:
    yield "calibration", " and ".join(map(str, paths))
    sizes = [mode.size for mode in (rig, *rig.other_modes) if mode.size]
    yield "images", ", ".join(f"{width} x {height}" for width, height in sizes) or "size not stated"
    yield "baseline", f"{rig.baseline:.5g} m"
    yield "focal length", f"{rig.focal:.2f} px, rectified"
    yield "centre", f"{rig.cx:.2f}, {rig.cy:.2f} px; the right one is {rig.offset:+.2f} px off"
    camera_model = rig.camera_pair and ("fisheye" if rig.camera_pair.left.fisheye else "pinhole")
    yield "lenses", camera_model or "none, so images must be rectified already"
    for depth in (10 * rig.baseline, 100 * rig.baseline):
        depth_error = depth**2 / (4 * rig.focal * rig.baseline)
        yield f"at {depth:.3g} m", f"a quarter pixel is {depth_error:.2g} m of depth"


def _is_stereo_model(model: str | Path) -> bool:
    from pc3d.core import serialization
    from pc3d.core.model_header import is_checkpoint
    from pc3d.models.registry import PRETRAINED_MODELS
    from pc3d.stereo.nets.checkpoint_import import is_psmnet

    if model in PRETRAINED_MODELS:
        return False
    path = serialization.resolve_model_path(model, PRETRAINED_MODELS)
    if is_checkpoint(path):
        return is_psmnet(serialization.read_checkpoint(path))
    return serialization.read_file_kind(path) == "stereo model"


def _describe_model(path: Path) -> InfoRows:
    from pc3d.stereo.nets import StereoModel

    model: StereoModel | pc3d.models.Model
    name_or_path = path if path.exists() else str(path)
    title = str(path).replace("hf:/", "hf://", 1) if str(path).startswith("hf:/") else path
    if _is_stereo_model(name_or_path):
        model = StereoModel.load(name_or_path)
        yield f"stereo {model.network.role}", title
        settings = model.card.network.model_dump()
        scores = [f"{score} on {score.protocol}" for score in model.card.scores]
    else:
        model = pc3d.models.Model.load(name_or_path)
        yield "segmentation model", title
        yield "classes", ", ".join(model.card.class_set.names)
        settings = model.card.preprocessing.model_dump() | model.card.architecture.model_dump()
        scores = [
            f"accuracy {format_percent(score.accuracy)}, mIoU {format_percent(score.miou)} on {score.protocol}"
            for score in model.card.scores
        ]
    yield "parameters", f"{sum(parameter.numel() for parameter in model.network.parameters()):,}"
    for key, value in settings.items():
        if value is not None:
            yield key, ", ".join(map(str, value)) if isinstance(value, tuple) else value
    yield "trained on", model.card.trained_on
    yield "licence", model.card.licence
    yield from (("score", score) for score in scores)


def _describe_installation() -> InfoRows:
    import torch

    from pc3d.core import serialization
    from pc3d.core.memory import format_size, get_default_budget
    from pc3d.core.model_cache import get_cache_directory
    from pc3d.ops.backend import count_gpus, select_device
    from pc3d.ops.neighbour_index import select_index_type
    from pc3d_kernels.cpu import runtime, simd

    yield "pc3d", f"{pc3d.__version__} on Python {platform.python_version()}"
    yield (
        "libraries",
        ", ".join(f"{package} {_get_package_version(package)}" for package in ("torch", "numpy", "numba")),
    )
    yield "CPU", f"{runtime.get_thread_count()} threads, kernels with {8 * simd.BYTE_LANES}-bit vectors"
    yield "memory budget", format_size(get_default_budget())
    yield "GPUs", ", ".join(map(torch.cuda.get_device_name, range(count_gpus()))) or "none"
    yield "neighbours", select_index_type(torch.zeros(1, 3, device=select_device("auto")), 16).name
    yield "models", ", ".join(serialization.list_bundled_models())
    yield "model cache", get_cache_directory()
    for extra, packages in _EXTRA_PACKAGES.items():
        installed = [f"{package} {version}" for package in packages if (version := _get_package_version(package))]
        yield f"extra {extra}", installed[0] if installed else f"missing: pip install '.[{extra}]'"


def _get_package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
