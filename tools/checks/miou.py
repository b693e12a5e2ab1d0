"""Print one line of scores for each of several models or prediction directories, on one split.

    python -m tools.checks.miou semantickitti --data DIR lidar-street run/best.safetensors predictions/
    python -m tools.checks.miou s3dis --data DIR --split 6-fold predictions/

`pc3d evaluate` gives the full report for one of them.
"""

import argparse
from pathlib import Path

from pc3d import datasets
from pc3d.evaluation import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=datasets.DATASET_NAMES)
    parser.add_argument("sources", nargs="+", metavar="MODEL|PREDICTIONS")
    parser.add_argument("--data", required=True)
    parser.add_argument("--split")
    parser.add_argument("--votes", type=int, default=1)
    args = parser.parse_args()
    for path in args.sources:
        source = {"predictions" if Path(path).is_dir() else "model": path}
        report = evaluate(args.dataset, args.data, split=args.split, votes=args.votes, **source)
        metrics = {"accuracy": report.accuracy, "miou": report.miou, **report.groups}
        scores = ", ".join(f"{name} {100 * value:.1f}" for name, value in metrics.items())
        print(f"{path}: {scores}  [{report.protocol}]")


if __name__ == "__main__":
    main()
