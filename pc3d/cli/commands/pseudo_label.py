"""`pc3d pseudo-label`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pc3d.cli import options
from pc3d.cli.commands.segment import print_file_counts, print_file_error
from pc3d.cli.console import print_result, print_table, print_warning, show_progress_bar
from pc3d.core.errors import InputError

if TYPE_CHECKING:
    from pc3d.pipeline.file_job import FileOutcome


def run_pseudo_label(
    input_paths: Annotated[list[Path], Argument(metavar="INPUT...", help="Cloud files, directories or glob patterns.")],
    output_directory: Annotated[
        Path, Option("-o", "--out", metavar="DIR", help="The directory for one PLY file per input.")
    ],
    model: Annotated[
        list[str],
        Option(metavar="NAME|PATH", help="Repeatable. The first supplies the classes; the others must agree with it."),
    ],
    min_confidence: Annotated[
        float, Option(min=0, max=1, metavar="P", help="The probability that every model must reach.")
    ] = 0.8,
    votes: options.Votes = 1,
    device: options.Device = "auto",
    force: options.Force = False,
    units: options.Units = None,
    columns: options.Columns = None,
    memory: options.Memory = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write model-labelled training clouds, with uncertain points left unlabelled."""
    from pc3d.io.formats.registry import WRITABLE_EXTENSIONS

    if output_directory.suffix.lower() in WRITABLE_EXTENSIONS and not output_directory.is_dir():
        raise InputError(f"{output_directory}: expected an output directory, got a file name; omit the extension")

    from pc3d.pipeline.pseudo_label import PseudoLabelBatch, PseudoLabelOptions

    job_options = PseudoLabelOptions(votes, force, units, columns=columns, min_confidence=min_confidence)
    batch, outcomes = PseudoLabelBatch(model, input_paths, output_directory, job_options, overwrite, device, memory), []
    with show_progress_bar() as progress:
        for outcome in batch.run_jobs(progress):
            _print_outcome(outcome)
            outcomes.append(outcome)
    print_file_counts(outcomes)
    _print_class_table([outcome for outcome in outcomes if not outcome.error])
    if any(outcome.error for outcome in outcomes):
        raise typer.Exit(1)


def _print_outcome(outcome: FileOutcome) -> None:
    if outcome.error:
        print_file_error(outcome.source, outcome.error)
    elif not outcome.skipped:
        kept_count = sum(outcome.counts.values())
        point_count = kept_count + sum(sum(counts.values()) for counts in outcome.rejected_counts.values())
        fraction = kept_count / max(point_count, 1)
        print_result(f"{outcome.output}: {kept_count:,} of {point_count:,} points model-labelled ({fraction:.1%})")
        if point_count and not kept_count:
            print_warning(f"{outcome.output}: no label was kept; lower --min-confidence, or use other models")


def _print_class_table(outcomes: list[FileOutcome]) -> None:
    """Print the fraction of each predicted class that was kept, and rejected for each cause."""
    columns = {"kept": Counter[str]()}
    for outcome in outcomes:
        columns["kept"].update(outcome.counts)
        for cause, counts in outcome.rejected_counts.items():
            columns.setdefault(cause, Counter()).update(counts)
    totals = sum(columns.values(), Counter[str]())
    rows = [
        [name, f"{total:,}", *(f"{counts[name] / total:.1%}" for counts in columns.values())]
        for name, total in totals.most_common()
    ]
    if rows:
        fractions = (f"{counts.total() / totals.total():.1%}" for counts in columns.values())
        print_table([["class", "predicted", *columns], *rows, ["all", f"{totals.total():,}", *fractions]])
