"""The options of the commands that start from images, and the rig that they describe."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import pc3d
from pc3d.core.errors import InputError

if TYPE_CHECKING:
    from pc3d.stereo import Rig


Calib = Annotated[list[Path] | None, Option(metavar="FILE", help="A calibration file; may repeat.")]
Focal = Annotated[float | None, Option(metavar="PX", help="With --baseline, instead of a calibration.")]
Baseline = Annotated[float | None, Option(metavar="M", help="The distance between the cameras.")]
PrincipalPoint = Annotated[float | None, Option(metavar="PX", help="With --focal; by default the image centre.")]
Cameras = Annotated[str | None, Option(metavar="PAIR", help="KITTI: colour or grey. Kalibr, DepthAI: as 0,1.")]
CalibUnits = Annotated[str | None, Option(metavar="U", help="The calibration's unit: m, cm, mm or in.")]
Lens = Annotated[str | None, Option(metavar="L", help="The lens model, if not stated: pinhole or fisheye.")]
ScaleCalib = Annotated[bool, Option("--scale-calib", help="The images were resized, not cropped.")]
MatcherOption = Annotated[
    str | None, Option(metavar="M", help="sgm (the default), sgm-fast, slanted-plane, accurate, or a model file.")
]
Confidence = Annotated[str | None, Option(metavar="M", help="A confidence network: laf-net, or a model file.")]
MaxDisparity = Annotated[float | None, Option(metavar="PX", help="By default it is estimated from the images.")]
UpOption = Annotated[
    str | None, Option(metavar="DIR", help="For a tilted camera: ground, or forward,left,up such as -1,0,1.")
]
Mask = Annotated[Path | None, Option(metavar="IMAGE", help="Drop the pixels where this image is black.")]
NoFilter = Annotated[bool, Option("--no-filter", help="Keep every pixel that has a depth.")]
NoLabels = Annotated[bool, Option("--no-labels", help="Write the cloud without labels.")]
LabelImage = Annotated[Path | None, Option(metavar="PNG", help="Save the labels as an image.")]
OutputPath = Annotated[Path, Option("-o", "--out", metavar="OUT", help="A .ply, .laz or other cloud.")]


def build_rig(
    calib: list[Path] | None,
    focal: float | None,
    baseline: float | None,
    principal_point: tuple[float | None, float | None],
    scale_to_images: bool,
    read_image_size: Callable[[], tuple[int, int]],
    *,
    cameras: str | None,
    units: str | None,
    lens: str | None,
) -> Rig:
    """Return the rig of the calibration files, or of `focal` and `baseline`.

    `read_image_size` is called only if the images' width and height are needed.
    """
    overrides: dict[str, Any] = {
        name: value for name, value in zip(("cx", "cy"), principal_point, strict=True) if value is not None
    }
    if calib and focal is None and baseline is None and not overrides:
        rig = pc3d.stereo.Rig.load(*calib, cameras=cameras, units=units, lens=lens)
        return rig.resized(*read_image_size()) if scale_to_images else rig
    if calib or focal is None or baseline is None:
        raise InputError("give either --calib FILE, or --focal PX and --baseline M")
    return replace(pc3d.stereo.Rig.from_image_size(focal, baseline, read_image_size()), **overrides)


def build_filter_options(up: str | None, mask: Path | None, no_filter: bool) -> dict[str, Any]:
    direction = up.split(",") if up and "," in up else up
    return {"up": direction, "mask": mask, "filtered": not no_filter}
