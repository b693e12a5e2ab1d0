"""The `pc3d` command. Commands import the library only when they run, so help is instant."""

import os
import signal
import sys
from typing import Annotated

import typer

import pc3d
from pc3d.cli.commands import (
    calibrate,
    demo,
    evaluate,
    export,
    import_checkpoint,
    info,
    lift,
    models,
    pseudo_label,
    segment,
    stereo,
    train,
    upscale,
    view,
)
from pc3d.cli.console import print_error, redirect_log_messages, show_progress_bar
from pc3d.core.download_progress import download_progress
from pc3d.core.errors import Pc3dError

# torch and OpenCV raise their generic exception types, not MemoryError.
_ALLOCATION_FAILURES = ("DefaultCPUAllocator", "std::bad_alloc", "Insufficient memory")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("demo")(demo.run_demo)
app.command("segment")(segment.run_segment)
app.command("stereo")(stereo.run_stereo)
app.command("lift")(lift.run_lift)
app.command("calibrate")(calibrate.run_calibrate)
app.command("upscale")(upscale.run_upscale)
app.command("pseudo-label")(pseudo_label.run_pseudo_label)
app.command("train")(train.run_train)
app.command("evaluate")(evaluate.run_evaluate)
app.command("predict")(evaluate.run_predict)
app.command("models")(models.run_models)
app.command("import")(import_checkpoint.run_import)
app.command("export")(export.run_export)
app.command("view")(view.run_view)
app.command("info")(info.run_info)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"pc3d {pc3d.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Label every point of a laser scan or a stereo pair."""


def main() -> None:
    """Run a command. A user error prints one line and gives exit status 1."""
    # Between operations, torch's idle threads would otherwise busy-wait on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Unwind the stack as on SIGINT, so that partial outputs are removed.
    signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))
    try:
        with redirect_log_messages(), download_progress.set(show_progress_bar):
            app(prog_name="pc3d", windows_expand_args=False)
    except (Pc3dError, OSError, MemoryError) as error:
        print_error(error)
        sys.exit(1)
    except Exception as error:
        if not any(message in str(error) for message in _ALLOCATION_FAILURES):
            raise
        print_error(MemoryError())
        sys.exit(1)
