"""`pc3d models`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pc3d.cli.console import format_percent, print_result, print_table

if TYPE_CHECKING:
    from pc3d.models.registry import ModelSummary

_MAX_LISTED_DATASETS = 2


def run_models(
    as_json: Annotated[bool, Option("--json", help="Print every field and score as JSON.")] = False,
) -> None:
    """List the models that load by name."""
    import json
    from dataclasses import asdict

    from pc3d.core.model_cache import get_cache_directory
    from pc3d.models.registry import list_models

    models = list_models()
    if as_json:
        rows = [asdict(model) | {"on_disk": model.path is not None} for model in models]
        return typer.echo(json.dumps(rows, indent=2, default=str))
    header = ["name", "classes", "size", "on disk", "score", "data", "licence"]
    print_table([header, *map(_format_row, models)], left_aligned_columns={3, 4, 5, 6})
    print_result(
        "",
        "Each score has its own test data, which --json names; those of hub models are as published.",
        f"Naming a model that is not on disk downloads it to {get_cache_directory()}.",
    )


def _format_row(model: ModelSummary) -> list[str]:
    classes = "stereo" if model.kind == "stereo model" else str(model.class_count or "-")
    size = f"{model.size_bytes / 1e6:.1f} MB" if model.path else f"~{model.size_bytes / 1e6:.0f} MB"
    location = "bundled" if model.origin == "bundled" else "yes" if model.path else "no"
    datasets = [source.partition(",")[0] for source in model.trained_on.split("; ")]
    if (omitted_count := len(datasets) - _MAX_LISTED_DATASETS) > 0:
        datasets[1:] = [f"{omitted_count + 1} more"]
    licence = model.licence.replace(" (non-commercial)", "").replace("; and ", ", ")
    return [model.name, classes, size, location, _format_score(model), ", ".join(datasets) or "-", licence]


def _format_score(model: ModelSummary) -> str:
    if not model.scores:
        return "-"
    metric, value = next(iter(model.scores[0].metrics.items()))
    return f"{metric} {format_percent(value)}%" if metric in ("mIoU", "D1") else f"{metric} {value:.3g}"
