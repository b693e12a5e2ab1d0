"""`pc3d export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pc3d.cli.console import print_result
from pc3d.core.errors import InputError


def run_export(
    model_name: Annotated[str, Argument(metavar="MODEL", help="A model's name, file or run directory.")],
    output_path: Annotated[Path, Option("-o", "--out", metavar="FILE", help="The .onnx file to write.")],
) -> None:
    """Export a segmentation model to ONNX, for any number of points."""
    from pc3d.core.files import check_output_path
    from pc3d.models import Model, export_onnx

    if check_output_path(output_path, [model_name]).suffix.lower() != ".onnx":
        raise InputError(f"{output_path}: models are exported as ONNX; use the extension .onnx")
    export_onnx(model := Model.load(model_name), output_path)
    print_result(f"{output_path}: {len(model.card.classes)} classes; pc3d.models.onnx_inputs builds its inputs")
