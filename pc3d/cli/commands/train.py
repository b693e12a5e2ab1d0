"""`pc3d train`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pc3d.cli import options
from pc3d.cli.console import print_result, show_progress_bar


def run_train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A name or YAML file, as in psmnet:own.")],
    data: options.Data,
    out: Annotated[Path, Option("-o", "--out", metavar="RUN", help="The run's directory.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as training.minutes=30.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in RUN.")] = False,
    device: options.Device = "auto",
    workers: Annotated[
        int | None, Option(min=0, metavar="N", help="Processes that prepare data; by default, idle cores.")
    ] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="For voxelized clouds; by default RUN/cache.")] = None,
) -> None:
    """Train a segmentation model or a stereo network, on a benchmark or on your own files."""
    from torch import distributed

    from pc3d import training
    from pc3d.cli.training_log import TrainingLog

    settings = training.Recipe.load(recipe, overrides or ())
    with show_progress_bar() as progress:
        run = training.train(
            settings,
            data,
            out,
            resume=resume,
            device=device,
            workers=workers,
            cache=cache,
            observer=TrainingLog(progress),
        )
    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
    if os.environ.get("RANK", "0") == "0":
        print_result(f"Best model: {run.best}")
        print_result(f"Last model: {run.last}")
