"""Trajectory files in KITTI's and TUM's formats, and the pose that belongs to each frame."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.stereo.cameras.camera_model import is_rigid_transform
from pc3d.stereo.cameras.formats.entries import TextFile
from pc3d.stereo.cameras.rig import CAMERA_TO_CLOUD, Rig

log = logging.getLogger("pc3d")

MAX_TRAJECTORY_BYTES = 100_000_000
_MAX_FRAME_NUMBER = 10**7  # A larger integer is a time.
_UNITS_PER_SECOND = (1.0, 1e3, 1e6, 1e9)
_MIN_EPOCH_TIME = 1e8  # s
_MIN_FRAME_INTERVAL = 1e-3  # s
_MAX_CAMERA_RATE = 65  # Hz; faster poses come from another sensor
_MIN_TOLERANCE, _MAX_TOLERANCE = 0.005, 0.02  # s, within which a pose is used as it is
_MAX_INTERPOLATED_GAP = 0.25  # s
_MIN_SPLIT_TIME_INTERVAL = 4e-3  # s; a field after the seconds that advances by less is a frame counter
_SPLIT_TIME = re.compile(r"(?<![\d.])(\d{9,10})[_-](\d{3}|\d{6}|\d{9})(?!\.?\d)")  # seconds, then ms, us or ns
_TUM_COLUMNS = ("x", "y", "z", "qx", "qy", "qz", "qw")
_SEPARATORS = str.maketrans(',;"', "   ")
_NUMBER = re.compile(r"[-+]?(\.?\d|nan\b|inf\b)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The poses of a file.

    Attributes:
        poses: (N, 4, 4) transforms from the camera to the world.
        timestamps: (N,) in ascending order for TUM's format; None for KITTI's.
    """

    path: Path
    poses: np.ndarray
    timestamps: np.ndarray | None

    @classmethod
    def from_file(cls, path: AnyPath) -> Self:
        """Read lines of KITTI's 12 numbers, a whole 4 x 4 matrix, or TUM's 8 numbers."""
        path = Path(path)
        rows, header = _read_table(path, (8, 12, 16), "KITTI's 12 numbers or TUM's 8")
        poses, timestamps = np.tile(np.eye(4), (len(rows), 1, 1)), None
        if rows.shape[1] == 8:
            if "q_rs_w" in header:
                raise InputError(
                    f"{path}: these are EuRoC poses of another sensor; convert them to TUM poses of the left camera"
                )
            rows = rows[:, _find_tum_columns(header)]
            rows = rows[rows[:, 0].argsort(kind="stable")]
            poses[:, :3, :3], poses[:, :3, 3] = _convert_quaternions(rows[:, 4:]), rows[:, 1:4]
            timestamps = rows[:, 0]
        else:
            poses[:, : rows.shape[1] // 4] = rows.reshape(len(rows), -1, 4)
        return cls(path, poses, timestamps)

    def select_by_index(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the (len(indices), 4, 4) poses at these zero-based line indices."""
        if max(indices) >= len(self.poses):
            raise InputError(f"{self.path}: it has no pose for frame {max(indices)}; copy it again")
        return self._check_poses(self.poses[np.asarray(indices)])

    def select_by_frame(self, frames: list[Path], times_path: AnyPath | None = None) -> np.ndarray:
        """Return the (len(frames), 4, 4) poses of `frames`, or raise if the assignment is ambiguous."""
        numbers, is_counter = _parse_frame_numbers(frames)
        timestamps, has_equal_count = self.timestamps, len(frames) == len(self.poses)
        if timestamps is None or (len(timestamps) > 1 and np.ptp(timestamps) == 0):
            if times_path:
                raise InputError(f"{self.path}: it has no timestamps; omit --times")
            if is_counter and numbers.max() < len(self.poses):
                return self.select_by_index(numbers.astype(int))
            return self._select_in_order(frames)
        has_frame_numbers = _are_frame_numbers(timestamps)
        if times_path is None and is_counter and not (has_frame_numbers or has_equal_count):
            times_path = _find_times_file(frames[0], len(timestamps))
        if times_path:
            times = _read_frame_times(Path(times_path), numbers if is_counter else None, frames)
            return self._select_by_time(timestamps, times, frames)
        if not np.isfinite(numbers).all():
            if not has_frame_numbers and _contain_epoch_times(frames):
                raise InputError(
                    f"{self.path}: the timestamp in the frame name {frames[0].name} is ambiguous; "
                    "give the frames' times with --times"
                )
            return self._select_in_order(frames)
        if not is_counter:
            return self._select_by_time(timestamps, numbers, frames)
        if has_frame_numbers and (np.isin(numbers, timestamps).any() or not has_equal_count):
            return self._interpolate_poses(timestamps, numbers, frames)
        if has_equal_count and not np.array_equal(np.sort(numbers), np.arange(len(frames))):
            return self._select_in_order(frames)
        if has_equal_count:
            return self.select_by_index(numbers.astype(int))
        return self._select_by_line(timestamps, numbers.astype(int))

    def _select_in_order(self, frames: list[Path]) -> np.ndarray:
        if len(frames) != len(self.poses):
            raise InputError(
                f"{self.path}: {len(self.poses):,} poses do not match the {len(frames):,} frames; give one per frame"
            )
        return self._check_poses(self.poses)

    def _select_by_line(self, timestamps: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Use frame numbers as line indices, if the timestamps look like those of every frame."""
        intervals = np.diff(timestamps / _list_units(timestamps)[0])
        if numbers.max() >= len(timestamps) or not (
            (intervals < 1.6 * intervals.min(initial=np.inf)).all()
            and intervals.sum() * _MAX_CAMERA_RATE >= len(intervals)
        ):
            raise InputError(
                f"{self.path}: its {len(timestamps):,} timestamps are not one for each frame, and "
                "the frames' names hold no time; give the frames' times with --times"
            )
        log.warning("%s: frame N takes pose N, counted from 0; --times overrides that.", self.path)
        return self.select_by_index(numbers)

    def _select_by_time(self, timestamps: np.ndarray, times: np.ndarray, frames: list[Path]) -> np.ndarray:
        """Find the units in which the frames' `times` fall within the trajectory."""
        candidates = [
            (timestamps / pose_unit, times / frame_unit)
            for pose_unit in _list_units(timestamps)
            for frame_unit in _list_units(times)
        ]
        for pose_seconds, frame_seconds in candidates:
            start, end = pose_seconds[0] - _MAX_TOLERANCE, pose_seconds[-1] + _MAX_TOLERANCE
            if ((frame_seconds >= start) & (frame_seconds <= end)).any():
                return self._interpolate_poses(pose_seconds, frame_seconds, frames)
        # One pose for each frame: numbered, or timed from the start of the recording.
        for pose_seconds, frame_seconds in candidates if len(frames) == len(timestamps) else ():
            offsets = frame_seconds - pose_seconds
            is_same_recording = abs(offsets[0]) > _MIN_EPOCH_TIME and np.ptp(offsets) < 0.005
            if is_same_recording or np.array_equal(timestamps, np.arange(len(frames))):
                return self._select_in_order(frames)
        raise self._make_missing_pose_error(frames[0])

    def _interpolate_poses(self, timestamps: np.ndarray, times: np.ndarray, frames: list[Path]) -> np.ndarray:
        """Return the pose at each of `times`: the nearest, or an interpolation of two close neighbours."""
        timestamps, indices, inverse = np.unique(timestamps, return_index=True, return_inverse=True)
        if not np.allclose(self.poses[indices][inverse], self.poses):
            raise InputError(f"{self.path}: different poses have the same timestamp; write more decimal places")
        poses = self.poses[indices]
        after = np.searchsorted(timestamps, times).clip(max=len(timestamps) - 1)
        before = (after - 1).clip(min=0)
        nearest = np.where(times - timestamps[before] < timestamps[after] - times, before, after)
        gaps = timestamps[after] - timestamps[before]
        is_inside = (timestamps[before] < times) & (times < timestamps[after])
        can_interpolate = is_inside & (gaps <= _MAX_INTERPOLATED_GAP + 1e-6)
        tolerances = np.where(can_interpolate, np.maximum(gaps / 10, _MIN_TOLERANCE), np.inf)
        is_near = abs(timestamps[nearest] - times) <= tolerances.clip(max=_MAX_TOLERANCE) + 1e-6
        if not (is_near | can_interpolate).all():
            raise self._make_missing_pose_error(frames[(is_near | can_interpolate).argmin()])
        selected = self._check_poses(poses[nearest])
        for index in np.flatnonzero(~is_near):
            start, end = self._check_poses(poses[[before[index], after[index]]])
            fraction = (times[index] - timestamps[before[index]]) / gaps[index]
            rotation_vector = cv2.Rodrigues(start[:3, :3].T @ end[:3, :3])[0]
            selected[index, :3, :3] = start[:3, :3] @ cv2.Rodrigues(fraction * rotation_vector)[0]
            selected[index, :3, 3] = (start + fraction * (end - start))[:3, 3]
        return selected

    def _check_poses(self, poses: np.ndarray) -> np.ndarray:
        if not is_rigid_transform(poses):
            raise InputError(f"{self.path}: a pose is not a rigid transform; check its columns")
        return poses

    def _make_missing_pose_error(self, frame: Path) -> InputError:
        return InputError(
            f"{self.path}: no timestamp matches the frame {frame.name}; "
            "give a pose for each frame, remove the frames without one, or give --times"
        )


def read_poses(path: AnyPath, frames: Sequence[AnyPath], rig: Rig, times: AnyPath | None = None) -> np.ndarray:
    """Return the (N, 4, 4) transforms from each frame's cloud to the map.

    Args:
        path: one pose of the left camera per line. With KITTI's 12 numbers the map's axes are the
            first camera's forward, left, up; with TUM's `time x y z qx qy qz qw` they are kept.
        frames: the left images, whose names hold frame numbers or times.
        times: a file with the time of each frame, one per line, for TUM poses.
    """
    trajectory = Trajectory.from_file(path)
    if not frames:
        return np.empty((0, 4, 4))
    poses = trajectory.select_by_frame([Path(frame) for frame in frames], times)
    if trajectory.timestamps is None:
        poses[:, :3] = CAMERA_TO_CLOUD @ poses[:, :3]
    return poses @ rig.cloud_to_reference_camera


def _read_table(path: Path, column_counts: tuple[int, ...], expected: str) -> tuple[np.ndarray, str]:
    """Return the rows of numbers, and the lower-case text above them."""
    text = TextFile.from_path(path, MAX_TRAJECTORY_BYTES).text.translate(_SEPARATORS)
    header, rows = list[str](), list[list[float]]()
    for line_number, line in enumerate(text.splitlines(), 1):
        tokens = line.partition("#")[0].split()
        if not rows and not (tokens and _NUMBER.match(tokens[0])):
            header.append(line)
        elif tokens:
            try:
                row = list(map(float, tokens))
            except ValueError:
                row = []
            is_valid = len(row) == len(rows[0]) if rows else len(row) in column_counts
            if not (is_valid and abs(sum(row)) < 1e30):
                raise InputError(
                    f"{path}, line {line_number}: expected {expected}, finite and with decimal "
                    "points; correct that line"
                )
            rows.append(row)
    if not rows:
        raise InputError(f"{path}: it has no numbers; give lines of {expected}")
    return np.array(rows), "\n".join(header).lower()


def _find_tum_columns(header: str) -> list[int]:
    """Return the indices of time, x, y, z, qx, qy, qz, qw: as a header names them, or in order."""
    for line in header.replace("#", " ").replace("_", "").splitlines():
        names = [re.sub(r"^[tp](?=[xyz]$)", "", token) for token in line.split()[-8:]]
        if len(names) == 8 and set(names) >= set(_TUM_COLUMNS):
            indices = [names.index(name) for name in _TUM_COLUMNS]
            return [*set(range(8)).difference(indices), *indices]
    return list(range(8))


def _convert_quaternions(quaternions: np.ndarray) -> np.ndarray:
    """Return (N, 3, 3) matrices for x, y, z, w. Only a unit quaternion gives a rotation."""
    lengths = np.linalg.norm(quaternions, axis=1)[:, None, None]
    unit = quaternions[:, None] / np.where(lengths, lengths, 1)
    cross_matrix = np.cross(np.eye(3), unit[..., :3])
    rotations = np.eye(3) + 2 * unit[..., 3:] * cross_matrix + 2 * cross_matrix @ cross_matrix
    return rotations * (abs(lengths - 1) < 0.02)


def _parse_frame_numbers(frames: list[Path]) -> tuple[np.ndarray, bool]:
    """Return the number in each name (NaN if unclear), and whether these count frames."""
    fields = [re.findall(r"\d+(?:\.\d+)?", stem) for stem in _join_split_times([frame.stem for frame in frames])]
    columns = list(zip(*fields, strict=True)) if len(set(map(len, fields))) == 1 else []
    # A constant field, as in cam0_000012, is not the frame's number.
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) > 1:  # Beside a counter, a time with sub-second resolution takes precedence.
        varying = [column for column in varying if "." in column[0] or len(column[0]) >= 12] or varying
    if not columns or len(varying) > 1:
        return np.full(len(frames), np.nan), False
    column = max(varying or columns, key=lambda column: len(column[0]))
    numbers = np.array(column, np.float64)
    return numbers, all(map(str.isdigit, column)) and _are_frame_numbers(numbers)


def _join_split_times(stems: list[str]) -> list[str]:
    """Rewrite 1700000000_400000 as 1700000000.400000, unless the second field is a frame counter."""
    matches = [match for stem in stems if (match := _SPLIT_TIME.search(stem))]
    intervals = np.diff(np.sort([float(match.expand(r"\1.\2")) for match in matches]))
    if len(matches) < len(stems) or (len(intervals) and np.median(intervals) < _MIN_SPLIT_TIME_INTERVAL):
        return stems
    return [_SPLIT_TIME.sub(r"\1.\2", stem) for stem in stems]


def _contain_epoch_times(frames: list[Path]) -> bool:
    """Return whether every name has an integer of nine or more digits, and these differ between frames."""
    fields = {tuple(re.findall(r"\d{9,}", frame.stem)) for frame in frames}
    return len(fields) > 1 and all(fields)


def _are_frame_numbers(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all() and values.max() < _MAX_FRAME_NUMBER)


def _list_units(times: np.ndarray) -> list[float]:
    """Return the plausible units per second. Only large integers are fractions of a second."""
    if (times % 1).any() or times.max() < _MAX_FRAME_NUMBER:
        return [1.0]
    interval = np.median(intervals) if len(intervals := np.diff(np.unique(times))) else np.inf
    units = [unit for unit in _UNITS_PER_SECOND if interval / unit > _MIN_FRAME_INTERVAL / 2]
    return units[::-1] or [1.0]


def _find_times_file(frame: Path, pose_count: int) -> Path | None:
    """Return the times.txt of a KITTI sequence, unless there is a pose for each of its lines."""
    path = frame.parent.parent / "times.txt"
    if frame.is_file() and path.is_file() and len(_read_times(path)) != pose_count:
        return path
    return None


def _read_times(path: Path) -> np.ndarray:
    return _read_table(path, (1,), "one time")[0][:, 0]


def _read_frame_times(path: Path, numbers: np.ndarray | None, frames: list[Path]) -> np.ndarray:
    times = _read_times(path)
    if len(times) == len(frames):
        return times
    if numbers is None or numbers.max() >= len(times):
        raise InputError(f"{path}: {len(times):,} times do not match the {len(frames):,} frames; give one per frame")
    return times[numbers.astype(int)]
