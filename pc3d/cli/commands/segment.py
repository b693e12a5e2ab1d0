"""`pc3d segment`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import pc3d
from pc3d.cli import options
from pc3d.cli.console import (
    format_error,
    print_class_counts,
    print_result,
    print_table,
    print_warning,
    show_progress_bar,
)
from pc3d.cli.process_group import ProcessGroup
from pc3d.core.errors import InputError, Pc3dError

if TYPE_CHECKING:
    from pc3d.io.output_paths import OutputPlan
    from pc3d.pipeline.file_job import FileOutcome

_UNIT_NAMES = {
    1: "metres",
    0.01: "centimetres",
    0.001: "millimetres",
    0.3048: "feet",
    0.30480061: "US survey feet",
    0.0254: "inches",
}


def run_segment(
    input_paths: Annotated[list[Path], Argument(metavar="INPUT...", help="Cloud files, directories or glob patterns.")],
    output: Annotated[
        str,
        Option(
            "-o",
            "--out",
            metavar="OUT",
            help="A file, whose extension selects the format; or a directory, for one file per input.",
        ),
    ],
    model: options.Model = "lidar-street",
    votes: options.Votes = 1,
    device: options.Device = "auto",
    force: options.Force = False,
    extension: Annotated[
        str | None, Option("--format", metavar="EXT", help="Output format in a directory; by default the input's.")
    ] = None,
    units: options.Units = None,
    columns: options.Columns = None,
    memory: options.Memory = None,
    reclassify: Annotated[
        bool, Option("--reclassify", help="Write ASPRS codes even over a LAS classification.")
    ] = False,
    keep_classes: Annotated[
        str | None, Option(metavar="CODES", help="ASPRS codes that --reclassify keeps, such as 2,9,17.")
    ] = None,
    overwrite: options.Overwrite = False,
    timings: Annotated[bool, Option("--timings", help="Show the time of each step.")] = False,
) -> None:
    """Label every point of laser scans or other clouds, of any size."""
    from pc3d.core.memory import get_default_budget, parse_size
    from pc3d.io.formats.text.column_option import parse_columns
    from pc3d.pipeline.manifest import OutputManifest

    # Validate the arguments first, because importing torch takes seconds.
    kept_codes = () if keep_classes is None else _parse_keep_classes(keep_classes, reclassify)
    if columns is not None:
        parse_columns(columns)
    is_directory = Path(output).is_dir() or output.endswith(("/", "\\")) or not Path(output).suffix
    plan = _plan_outputs(input_paths, Path(output), is_directory, extension, columns, model)
    budget = None if memory is None else parse_size(memory)

    from pc3d.pipeline.batch import FileBatch, SegmentOptions

    process_group = ProcessGroup.from_environment()
    if budget is None and process_group.local_world_size > 1:
        budget = get_default_budget() // process_group.local_world_size
    segmenter = pc3d.Segmenter.load(model, process_group.select_device(device), budget)
    job_options = SegmentOptions(votes, force, units, reclassify, kept_codes, columns)
    manifest = OutputManifest(overwrite) if is_directory else None
    batch, outcomes = FileBatch(segmenter, plan, job_options, manifest), []
    with show_progress_bar(enabled=process_group.rank == 0) as progress:
        for outcome in batch.run_jobs(progress, process_group.rank, process_group.world_size):
            _print_outcome(outcome, timings)
            outcomes.append(outcome)
    shards = process_group.gather_objects(outcomes)
    outcomes = [outcome for shard in shards for outcome in shard]
    if process_group.rank == 0 or len(shards) == 1:
        _print_totals(outcomes)
    if any(outcome.error for outcome in outcomes):
        raise typer.Exit(1)


def _parse_keep_classes(text: str, reclassify: bool) -> tuple[int, ...]:
    from pc3d.core.label_schema import EXPECTED_CODES, check_keep_classes

    try:
        codes = tuple(map(int, text.split(",")))
    except ValueError:
        raise InputError(f"--keep-classes is {text!r}; {EXPECTED_CODES}") from None
    check_keep_classes(codes, reclassify)
    return codes


def _plan_outputs(
    input_paths: list[Path],
    output_path: Path,
    is_directory: bool,
    extension: str | None,
    columns: str | None,
    model: str,
) -> OutputPlan:
    from pc3d.core.files import check_input_file, check_output_path
    from pc3d.io.output_paths import OutputPlan, is_single_input_file, map_output_paths
    from pc3d.pipeline.manifest import exclude_recorded_outputs

    is_single_file = len(input_paths) == 1 and is_single_input_file(input_paths[0])
    if is_single_file:
        check_input_file(input_paths[0])
    if is_directory:
        plan = exclude_recorded_outputs(map_output_paths(input_paths, output_path, extension, columns), input_paths)
    elif is_single_file and not extension:
        plan = OutputPlan({input_paths[0]: output_path}, {})
        pc3d.io.check_writable(output_path, input_paths)
    else:
        raise InputError(f"{output_path}: several inputs or --format need an output directory, but this is a file name")
    for path in plan.outputs.values():
        check_output_path(path, [model])
    return plan


def print_file_error(source: Path, error: BaseException) -> None:
    prefix = "" if isinstance(error, Pc3dError) else f"{source}: "
    print_warning(f"pc3d: {prefix}{format_error(error)}")


def _print_outcome(outcome: FileOutcome, timings: bool) -> None:
    if outcome.error:
        print_file_error(outcome.source, outcome.error)
    elif not outcome.skipped:
        print_class_counts(outcome.output, outcome.counts, outcome.unusable, outcome.noise_counts)
        print_result(f"  {_format_unit(outcome.metres_per_unit, outcome.unit_source)}")
        if outcome.classification == "written":
            print_result("  classification: written")
        elif outcome.classification == "kept":
            print_result("  classification: kept as in the input; --reclassify writes the predicted codes")
        if timings:
            print_result("  " + ", ".join(f"{step} {seconds:.2f} s" for step, seconds in outcome.seconds.items()))


def _format_unit(metres_per_unit: tuple[float, float, float], unit_source: str | None) -> str:
    x_unit, y_unit, z_unit = (_UNIT_NAMES.get(round(factor, 8), f"{factor:.8g} m") for factor in metres_per_unit)
    if x_unit != y_unit:
        unit = f"{x_unit} in x, {y_unit} in y, {z_unit} in z"
    else:
        unit = x_unit if x_unit == z_unit else f"{x_unit} in x and y, {z_unit} in z"
    source = f"from {unit_source}" if unit_source else "assumed; --units overrides it"
    return f"unit: {unit}, {source}"


def print_file_counts(outcomes: Sequence[FileOutcome]) -> None:
    from pc3d.pipeline.manifest import ProtectedOutputError

    skipped_count = sum(outcome.skipped for outcome in outcomes)
    errors = [outcome.error for outcome in outcomes if outcome.error]
    protected_count = sum(isinstance(error, ProtectedOutputError) for error in errors)
    parts = [f"{len(outcomes) - skipped_count - len(errors):,} file(s) labelled"]
    if skipped_count:
        parts.append(f"{skipped_count:,} skipped as finished")
    if protected_count:
        parts.append(f"{protected_count:,} kept and not updated")
    hint = " (--overwrite replaces every output, edited ones included)" * (len(parts) > 1)
    print_result(f"{', '.join(parts)}, {len(errors) - protected_count:,} failed{hint}")


def _print_totals(outcomes: list[FileOutcome]) -> None:
    if len(outcomes) == 1 and not outcomes[0].skipped:
        return
    print_file_counts(outcomes)
    totals = Counter[str]()
    for outcome in outcomes:
        totals.update(outcome.counts)
    if rows := [[name, f"{count:,}", f"{count / totals.total():.1%}"] for name, count in (+totals).most_common()]:
        print_table([["class", "points", "fraction"], *rows])
