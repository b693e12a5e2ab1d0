"""`pc3d stereo`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import pc3d
from pc3d.cli import options, stereo_options
from pc3d.cli.console import print_error, show_progress_bar
from pc3d.cli.stereo_outputs import print_map_outcome, print_pair_outcome
from pc3d.core.errors import InputError


def run_stereo(
    left: Annotated[Path, Argument(metavar="LEFT", help="The left image, both side by side, or a directory.")],
    out: stereo_options.OutputPath,
    right: Annotated[Path | None, Argument(metavar="[RIGHT]", help="The right image, or a directory of them.")] = None,
    calib: stereo_options.Calib = None,
    focal: stereo_options.Focal = None,
    baseline: stereo_options.Baseline = None,
    cx: stereo_options.PrincipalPoint = None,
    cy: stereo_options.PrincipalPoint = None,
    cameras: stereo_options.Cameras = None,
    calib_units: stereo_options.CalibUnits = None,
    lens: stereo_options.Lens = None,
    scale_calib: stereo_options.ScaleCalib = False,
    rectified: Annotated[
        bool | None, Option("--rectified/--raw", help="By default it is detected from the images.")
    ] = None,
    matcher: stereo_options.MatcherOption = None,
    max_disparity: stereo_options.MaxDisparity = None,
    confidence: stereo_options.Confidence = None,
    up: stereo_options.UpOption = None,
    mask: stereo_options.Mask = None,
    no_filter: stereo_options.NoFilter = False,
    disparity: Annotated[
        Path | None, Option(metavar="FILE", help="Save the disparity as .pfm, .npy or KITTI's .png.")
    ] = None,
    preview: Annotated[Path | None, Option(metavar="PNG", help="Save a colour image of the disparity.")] = None,
    label_image: stereo_options.LabelImage = None,
    poses: Annotated[
        Path | None, Option(metavar="FILE", help="A sequence's poses, in KITTI's or TUM's format.")
    ] = None,
    times: Annotated[
        Path | None, Option(metavar="FILE", help="With TUM poses: the time of each frame, one per line.")
    ] = None,
    voxel_size: Annotated[
        float | None, Option("--cell", metavar="M", help="A map's voxel size; by default a tenth of the baseline.")
    ] = None,
    model: options.Model = "stereo-street",
    no_labels: stereo_options.NoLabels = False,
    votes: options.Votes = 1,
    device: options.Device = "auto",
    force: options.Force = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Turn a stereo pair into a labelled, coloured cloud in metres.

    Directories of pairs are fused into one map, or give one cloud per pair if OUT is a directory.
    """
    from pc3d.pipeline.stereo_sequence import (
        CloudLabeller,
        Reconstruct,
        StereoOutputs,
        write_fused_map,
        write_pair_clouds,
    )
    from pc3d.stereo.io.images import StereoPair

    is_sequence = left.is_dir()
    is_map = is_sequence and bool(out.suffix) and not out.is_dir()
    pairs = pc3d.stereo.find_pairs(left, right) if is_sequence else [(left, right)]
    outputs = StereoOutputs(out, label_image, disparity, preview)
    pair_outputs = outputs.expand_directories(pairs) if is_sequence and not is_map else [outputs]
    if is_map and (label_image or disparity or preview):
        raise InputError(f"{out}: a map has no per-pair images; give an output directory")
    if not is_map and (poses or voxel_size):
        raise InputError("--poses and --cell are for maps; give directories of pairs, and one OUT file")
    if times and not poses:
        raise InputError("--times needs --poses; give the TUM pose file, or omit --times")
    common_inputs = *(calib or ()), model, matcher, confidence, mask, poses, times
    for paths, images in zip(pair_outputs, [sum(pairs, ())] if is_map else pairs, strict=True):
        paths.check_paths([*images, *common_inputs], not no_labels)

    rig = stereo_options.build_rig(
        calib,
        focal,
        baseline,
        (cx, cy),
        scale_calib,
        lambda: StereoPair.from_images(*pairs[0]).size,
        cameras=cameras,
        units=calib_units,
        lens=lens,
    )
    is_torch_free = no_labels and not confidence and (matcher or "sgm") in pc3d.stereo.MATCHERS
    reconstruct: Reconstruct = partial(
        pc3d.stereo.reconstruct,
        rig=rig,
        matcher=matcher or "sgm",
        max_disparity=max_disparity,
        rectified=rectified,
        confidence=confidence,
        # Importing torch only to detect a GPU would take longer than matching on the CPU.
        device="cpu" if is_torch_free and device == "auto" else device,
        **stereo_options.build_filter_options(up, mask, no_filter),
    )
    labeller = CloudLabeller(None if no_labels else model, device, votes, force, print_error)
    if not is_sequence:
        print_pair_outcome(outputs.write_files(reconstruct(left, right), labeller, left))
    elif is_map:
        frame_poses = pc3d.stereo.read_poses(poses, [pair[0] for pair in pairs], rig, times) if poses else None
        with show_progress_bar() as progress:
            map_outcome = write_fused_map(pairs, out, reconstruct, labeller, frame_poses, voxel_size, progress)
        print_map_outcome(out, map_outcome, poses or "visual odometry")
    else:
        exit_status = 0
        with show_progress_bar() as progress:
            for outcome in write_pair_clouds(pairs, pair_outputs, reconstruct, labeller, overwrite, progress):
                if isinstance(outcome, InputError):
                    print_error(outcome)
                    exit_status = 1
                else:
                    print_pair_outcome(outcome)
        raise typer.Exit(exit_status)
