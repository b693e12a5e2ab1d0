"""`pc3d view`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pc3d
from pc3d.cli import options
from pc3d.cli.console import print_result, print_table
from pc3d.core.errors import InputError


def run_view(
    cloud_path: Annotated[Path, Argument(metavar="CLOUD", help="A cloud of any size, labelled or not.")],
    output_path: Annotated[
        Path | None, Option("-o", "--out", metavar="OUT", help="A .png or .html file, instead of a window.")
    ] = None,
    colour: Annotated[
        str | None,
        Option("--colour", "--color", metavar="BY", help="label, rgb, confidence, error, height or intensity."),
    ] = None,
    ground_truth_path: Annotated[
        Path | None, Option("--truth", metavar="FILE", help="Ground truth labels of the same points.")
    ] = None,
    max_points: Annotated[
        int, Option("--points", min=1, metavar="N", help="Maximum number of points to show.")
    ] = 1_000_000,
    units: options.Units = None,
    columns: options.Columns = None,
) -> None:
    """Show a cloud in a window, or save it as an image or an HTML file."""
    from pc3d.core.files import check_output_path

    input_paths = filter(None, (cloud_path, ground_truth_path))
    if output_path and check_output_path(output_path, input_paths).suffix.lower() not in (".png", ".html", ".htm"):
        raise InputError(f"{output_path}: unsupported extension for a view; use .png or .html")
    display = pc3d.view.Display.read(cloud_path, ground_truth_path, max_points, units, columns)
    if not len(display.cloud):
        raise InputError(f"{cloud_path}: no finite points; there is nothing to show")
    if output_path is None:
        if rows := [(name, f"{count:,}") for name, count in display.counts.items() if count]:
            print_table(rows)
        print_result(f"In the window, C cycles through {', '.join(display.compute_colour_modes())}, and Q closes it.")
        pc3d.view.show(display, colour)
        return
    if output_path.suffix.lower() == ".png":
        pc3d.view.save_picture(output_path, [display.render(colour)])
    else:
        pc3d.view.save_page(output_path, display, colour)
    print_result(f"{output_path}: {len(display.cloud):,} of {display.point_count:,} points")
