"""`pc3d upscale`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pc3d
from pc3d.cli import options
from pc3d.cli.console import print_result


def run_upscale(
    left: Annotated[Path, Argument(metavar="LEFT", help="The left image, or both side by side.")],
    output_path: Annotated[Path, Option("-o", "--out", metavar="PNG", help="The upscaled left image.")],
    right: Annotated[Path | None, Argument(metavar="[RIGHT]", help="The right image.")] = None,
    model: Annotated[str, Option(metavar="PATH", help="A trained PASSRnet.")] = "passrnet",
    device: options.Device = "auto",
) -> None:
    """Upscale the left image of a rectified pair, with detail from the right one."""
    from pc3d.core.files import check_output_path
    from pc3d.stereo import nets

    pc3d.view.check_image_path(check_output_path(output_path, filter(None, (left, right, model))))
    upscaled_image = nets.upscale_image(left, right, model, device)
    pc3d.view.save_picture(output_path, [upscaled_image])
    print_result(f"{output_path}: {upscaled_image.shape[1]} x {upscaled_image.shape[0]} pixels")
