"""`pc3d calibrate`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import pc3d
from pc3d.cli.console import print_result, print_warning, show_progress_bar
from pc3d.core.errors import InputError


def run_calibrate(
    left: Annotated[Path, Argument(metavar="LEFT", help="A directory of left images, or of both cameras' images.")],
    square: Annotated[float, Option(metavar="M", help="The side of a square, in metres.")],
    out: Annotated[Path, Option("-o", "--out", metavar="FILE", help="A .yml or .xml file.")],
    right: Annotated[Path | None, Argument(metavar="[RIGHT]", help="A directory of right images.")] = None,
    board: Annotated[str | None, Option(metavar="9x6", help="Inner corners; by default they are detected.")] = None,
    fisheye: Annotated[bool, Option("--fisheye", help="For very wide lenses.")] = False,
) -> None:
    """Calibrate a stereo camera from pairs of images of a chessboard."""
    from pc3d.core.files import check_output_path

    pairs = pc3d.stereo.find_pairs(left, right)
    check_output_path(out, [path for pair in pairs for path in pair if path])
    board_match = re.fullmatch(r"(\d{1,9})\D+(\d{1,9})", board or "")
    if board and not board_match:
        raise InputError(f"--board is {board!r}; give the inner corners as columns and rows, like 9x6")
    with show_progress_bar() as progress:
        board_size = (int(board_match[1]), int(board_match[2])) if board_match else None
        calibration = pc3d.stereo.calibrate(pairs, square, board_size, fisheye, progress)
    for name, reason in calibration.rejected_pairs.items():
        print_warning(f"{name} are excluded: {reason}.")
    rig = calibration.rig
    calibration.save(out)
    print_result(
        f"{out}: {calibration.pair_count} pairs of a {calibration.board[0]} x {calibration.board[1]} board reproject "
        f"within {calibration.error:.2f} px; baseline {rig.baseline:.4g} m, focal length "
        f"{calibration.left.matrix[0, 0]:.1f} px"
    )
