"""Score and time SemanticKITTI checkpoints in one pass and in crops, beside Open3D-ML's `run_inference`.

python -m tools.benchmarks.pretrained SEMANTICKITTI_DIRECTORY CHECKPOINT... --peer-python PYTHON
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from pc3d.evaluation.segmentation import evaluate
from pc3d.models import Model, import_checkpoint
from tools.benchmarks.timing import measure_seconds

_CROP_POINTS = 45056


def time_peer(python: str, scans: list[Path]) -> np.ndarray:
    """Return Open3D-ML's wall-clock and CPU seconds per scan. It needs an older torch, and so its own process."""
    command = [python, "-m", "tools.benchmarks.open3d_ml", *map(str, scans)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return np.array(output.split()[-2:], float)


def save_with_crop_points(model: Model, crop_points: int | None, path: Path) -> None:
    preprocessing = model.card.preprocessing.model_copy(update={"crop_points": crop_points})
    Model(model.card.model_copy(update={"preprocessing": preprocessing}), model.network).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that has sequences/08")
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has Open3D-ML")
    parser.add_argument("--peer-scans", type=int, default=2, help="the number of scans that Open3D-ML labels")
    parser.add_argument("--no-crops", action="store_true", help="measure only the default, one pass")
    args = parser.parse_args()
    scans = sorted(args.data.glob("sequences/08/velodyne/*.bin"))
    peer_scans = scans[:: max(len(scans) // args.peer_scans, 1)][: args.peer_scans]
    peer_seconds = time_peer(args.peer_python, peer_scans)
    print(f"Open3D-ML run_inference: {peer_seconds[0]:.1f} s a scan ({peer_seconds[1]:.1f} s of CPU)", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "model.safetensors")
        # The time includes loading, reading and scoring, and neither program has a warm-up run.
        run_evaluation = partial(evaluate, "semantickitti", args.data, model=model_path, device="cpu")
        for checkpoint in args.checkpoints:
            for crop_points in [None] if args.no_crops else [None, _CROP_POINTS]:
                save_with_crop_points(import_checkpoint(checkpoint), crop_points, model_path)
                report, total_seconds = measure_seconds(run_evaluation)
                seconds = np.array(total_seconds) / len(scans)
                speedups = peer_seconds / seconds
                print(
                    f"{checkpoint.name}, {'crops' if crop_points else 'one pass'}, {len(scans)} scans: "
                    f"accuracy {report.accuracy:.2%}, mIoU {report.miou:.2%}; {seconds[0]:.2f} s a scan, "
                    f"{speedups[0]:.0f}x ({seconds[1]:.2f} s of CPU, {speedups[1]:.0f}x)",
                    flush=True,
                )


if __name__ == "__main__":
    main()
