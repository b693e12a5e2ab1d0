"""`pc3d import`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pc3d.cli.console import print_result


def run_import(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A .pth, .tar or .safetensors file.")],
    output_path: Annotated[Path, Option("-o", "--out", metavar="MODEL", help="The model file to write.")],
    dataset: Annotated[
        str | None,
        Option(metavar="NAME", help="semantickitti, s3dis, semantic3d, toronto3d or parislille3d; usually detected."),
    ] = None,
    align_corners: Annotated[
        bool | None, Option(help="For PSMNet; by default that of the torch version that saved it.")
    ] = None,
    scale: Annotated[float, Option(metavar="X", help="Multiplies PSMNet's disparities.")] = 1,
) -> None:
    """Convert a checkpoint of RandLA-Net (Open3D-ML, torch-pointcloud, tsunghan-wu) or of PSMNet."""
    from pc3d.core.files import check_output_path
    from pc3d.core.serialization import read_checkpoint
    from pc3d.models import import_checkpoint
    from pc3d.stereo.nets.checkpoint_import import import_psmnet, is_psmnet

    check_output_path(output_path, [checkpoint])
    if is_psmnet(read_checkpoint(checkpoint)):
        import_psmnet(checkpoint, align_corners, scale).save(output_path)
        print_result(f"{output_path}: PSMNet; use it with --matcher")
        return
    model = import_checkpoint(checkpoint, dataset)
    model.save(output_path)
    preprocessing = model.card.preprocessing
    crop_points = preprocessing.crop_points
    inference = f"votes over crops of {crop_points:,} points" if crop_points else "labels a cloud in one pass"
    print_result(
        f"{output_path}: {len(model.card.classes)} classes of {model.card.trained_on}; features "
        f"{', '.join(preprocessing.features)}; grid {preprocessing.grid_size:g} m; {inference}"
    )
