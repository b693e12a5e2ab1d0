"""`pc3d evaluate` and `pc3d predict`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import pc3d
from pc3d.cli import options, stereo_options
from pc3d.cli.console import format_percent, print_result, print_table, show_progress_bar
from pc3d.cli.repeated_warnings import limit_repeated_warnings
from pc3d.core.errors import InputError

if TYPE_CHECKING:
    from pc3d.evaluation import DisparityReport, SegmentationReport

DatasetArgument = Annotated[
    str,
    Argument(
        metavar="DATASET",
        help="semantickitti, s3dis, semantic3d, nuscenes, nuscenes-groups, toronto3d, dales, folder, "
        "kitti2015-semantics, semantickitti-stereo, semantickitti-maps, or a data set of an installed package. "
        "To score disparities: kitti2012, kitti2015, middlebury, eth3d, sceneflow or pairs.",
    ),
]
SplitOption = Annotated[str | None, Option(metavar="S", help="By default the validation split.")]


def run_evaluate(
    dataset: DatasetArgument,
    data: options.Data,
    model: Annotated[list[str] | None, Option(metavar="NAME|PATH", help="The model; six for S3DIS's 6-fold.")] = None,
    predictions: Annotated[Path | None, Option(metavar="DIR", help="Score prediction files instead.")] = None,
    matcher: stereo_options.MatcherOption = None,
    max_disparity: stereo_options.MaxDisparity = None,
    confidence: stereo_options.Confidence = None,
    split: SplitOption = None,
    votes: options.Votes = 1,
    ignore: Annotated[list[int] | None, Option(metavar="CODE", help="A class code to ignore; repeatable.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print only JSON, with fractions.")] = False,
    confusion: Annotated[Path | None, Option(metavar="PNG", help="Save an image of the confusion matrix.")] = None,
    device: options.Device = "auto",
    units: options.Units = None,
    columns: options.Columns = None,
    memory: options.Memory = None,
) -> None:
    """Score a model, a matcher or prediction files on a data set."""
    from pc3d.datasets.stereo.benchmarks import STEREO_DATASETS

    report: DisparityReport | SegmentationReport
    if dataset in STEREO_DATASETS:
        matchers = [*filter(None, [matcher]), *(model or ())]  # a stereo model is a matcher too
        if len(matchers) > 1 or confusion or ignore or votes > 1 or units or columns or memory:
            raise InputError(f"{dataset} scores disparities; pass only --matcher or --predictions")
        with show_progress_bar() as progress:
            report = pc3d.evaluation.evaluate_stereo(
                dataset, data, matcher=matchers[0] if matchers else None, predictions=predictions, split=split,
                max_disparity=max_disparity, confidence=confidence, device=device, progress=progress,
            )  # fmt: skip
        _print_disparity_report(report, as_json)
        return
    if matcher or max_disparity or confidence:
        raise InputError(f"{dataset} has no disparities to score a matcher on; use {', '.join(STEREO_DATASETS)}")
    if confusion is not None:
        pc3d.view.check_image_path(confusion)
    with limit_repeated_warnings(), show_progress_bar() as progress:
        report = pc3d.evaluation.evaluate(
            dataset, data, model=model or (), predictions=predictions, split=split, votes=votes,
            ignore=ignore or (), device=device, units=units, columns=columns, memory=memory,
            progress=partial(progress, "Scoring"),
        )  # fmt: skip
    _print_segmentation_report(report, as_json)
    if confusion is not None:
        image = pc3d.view.render_confusion(list(report.iou), report.confusion, report.protocol)
        pc3d.view.save_picture(confusion, [image])


def run_predict(
    dataset: DatasetArgument,
    data: options.Data,
    model: options.Model,
    output_path: Annotated[Path, Option("-o", "--out", metavar="OUT", help="A directory, or a .zip to submit.")],
    split: SplitOption = None,
    votes: options.Votes = 1,
    device: options.Device = "auto",
    units: options.Units = None,
    columns: options.Columns = None,
    overwrite: options.Overwrite = False,
    memory: options.Memory = None,
) -> None:
    """Write a data set's prediction files, or its submission archive."""
    with limit_repeated_warnings(), show_progress_bar() as progress:
        cloud_count = pc3d.evaluation.write_predictions(
            dataset, data, model, output_path, split=split, votes=votes, device=device, memory=memory,
            units=units, columns=columns, overwrite=overwrite, progress=partial(progress, "Labelling"),
        )  # fmt: skip
    print_result(f"{output_path}: predictions for {cloud_count:,} cloud{'s' * (cloud_count != 1)}")


def _print_disparity_report(report: DisparityReport, as_json: bool) -> None:
    if as_json:
        return typer.echo(report.model_dump_json(indent=2))
    print_result(f"{report.predictor} on {report.protocol}.", "")
    rows = [("", "pairs", "D1", *(f"bad-{threshold}" for threshold in report.bad), "EPE", "density")]
    for region, metrics in report.regions.items():
        error_rates = (f"{100 * fraction:.2f}" for fraction in (metrics.d1, *metrics.bad.values()))
        rows.append((region, f"{metrics.pairs:,}", *error_rates, f"{metrics.epe:.3f}", format_percent(metrics.density)))
    print_table(rows)
    if report.auc is not None:
        print_result("", f"Confidence AUC {report.auc:.4f}; the optimum is {report.optimal_auc:.4f}.")


def _print_segmentation_report(report: SegmentationReport, as_json: bool) -> None:
    if as_json:
        return typer.echo(report.model_dump_json(indent=2))
    print_result(f"{report.predictor} on {report.protocol}.", "")
    point_counts = [f"{sum(row):,}" for row in report.confusion]
    class_rows = zip(report.iou, point_counts, map(format_percent, report.iou.values()), strict=True)
    print_table([("class", "points", "IoU"), *class_rows])
    print_result()
    group_names = [name.replace("miou_", "mIoU-") for name in report.groups]
    rows = [("", "points", "accuracy", "class accuracy", "mIoU", *group_names, "fwIoU")]
    for range_name, metrics in {"all": report, **report.by_range}.items():
        fractions = metrics.accuracy, metrics.mean_class_accuracy, metrics.miou, *metrics.groups.values()
        rows.append(
            (range_name, f"{metrics.points:,}", *map(format_percent, (*fractions, metrics.frequency_weighted_iou)))
        )
    print_table(rows)
    if report.pixels_kept is not None:
        print_result("", f"{format_percent(report.pixels_kept)}% of the images' pixels became points.")
