"""`pc3d lift`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pc3d
from pc3d.cli import options, stereo_options
from pc3d.cli.console import print_error
from pc3d.cli.stereo_outputs import print_pair_outcome


def run_lift(
    source: Annotated[Path, Argument(metavar="MAP", help="A .pfm, 16-bit .png or .npy file.")],
    out: stereo_options.OutputPath,
    encoding: Annotated[
        str | None, Option(metavar="E", help="disparity, kitti, opencv, depth-m, depth-mm or depth-kitti.")
    ] = None,
    depth_scale: Annotated[
        float | None, Option(metavar="S", help="For a depth image: units per metre (5000) or its inverse.")
    ] = None,
    image: Annotated[Path | None, Option(metavar="FILE", help="The rectified left image, for colours.")] = None,
    calib: stereo_options.Calib = None,
    focal: stereo_options.Focal = None,
    baseline: stereo_options.Baseline = None,
    cx: stereo_options.PrincipalPoint = None,
    cy: stereo_options.PrincipalPoint = None,
    cameras: stereo_options.Cameras = None,
    calib_units: stereo_options.CalibUnits = None,
    lens: stereo_options.Lens = None,
    scale_calib: stereo_options.ScaleCalib = False,
    up: stereo_options.UpOption = None,
    mask: stereo_options.Mask = None,
    no_filter: stereo_options.NoFilter = False,
    label_image: stereo_options.LabelImage = None,
    model: options.Model = "stereo-street",
    no_labels: stereo_options.NoLabels = False,
    votes: options.Votes = 1,
    device: options.Device = "auto",
    force: options.Force = False,
) -> None:
    """Turn a disparity or depth image from another program into a labelled cloud."""
    from pc3d.pipeline.stereo_sequence import CloudLabeller, StereoOutputs
    from pc3d.stereo.io.disparity_io import is_depth

    outputs = StereoOutputs(out, label_image)
    outputs.check_paths([source, image, *(calib or ()), model, mask], not no_labels)
    if is_depth(encoding, depth_scale) and baseline is None and focal is not None:
        baseline = 1.0  # depths do not depend on it
    rig = stereo_options.build_rig(
        calib,
        focal,
        baseline,
        (cx, cy),
        scale_calib,
        lambda: pc3d.stereo.read_map(source, encoding, depth_scale).shape[::-1],
        cameras=cameras,
        units=calib_units,
        lens=lens,
    )
    filter_options = stereo_options.build_filter_options(up, mask, no_filter)
    cloud = pc3d.stereo.lift_map(source, image, rig, encoding, depth_scale=depth_scale, **filter_options)
    labeller = CloudLabeller(None if no_labels else model, device, votes, force, print_error)
    print_pair_outcome(outputs.write_files(cloud, labeller, source))
