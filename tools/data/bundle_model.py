"""Score a trained model on validation data, and store it in half precision as a bundled one.

    python -m tools.data.bundle_model RUN/last.safetensors lidar-street --data DIR semantickitti

Prints the scores for docs/models.md.
"""

import argparse
from pathlib import Path

import pc3d
from pc3d.core import serialization
from pc3d.evaluation import evaluate, evaluate_stereo
from pc3d.models import Model
from pc3d.models.config import ModelConfig
from pc3d.models.model import SegmentationScore
from pc3d.stereo.nets import StereoModel
from pc3d.stereo.nets.model import StereoScore


def bundle_stereo_model(path: Path, target: Path, datasets: list[str], data: str) -> None:
    model, scores = StereoModel.load(path), []
    model.save(target, half=True)
    for dataset in datasets:
        if model.network.role == "matcher":
            report = evaluate_stereo(dataset, data, matcher=target)
            scores.append(StereoScore(protocol=report.protocol, measure="D1", value=report.d1))
        else:
            report = evaluate_stereo(dataset, data, confidence=target)
            protocol, auc = f"sgm on {report.protocol}", report.auc or 0
            scores.append(StereoScore(protocol=protocol, measure="AUC", value=auc))
        print(report.model_dump_json(exclude={"regions"}))
    card = model.card.model_copy(update={"scores": tuple(scores)})
    StereoModel(card, model.network).save(target, half=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("name")
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--data", required=True)
    parser.add_argument("--mean-with", type=Path, help="The model that it was fine-tuned from.")
    args = parser.parse_args()
    target = Path(pc3d.__file__).parent / "weights" / f"{args.name}.safetensors"
    if serialization.read_file_kind(args.model) == "stereo model":
        bundle_stereo_model(args.model, target, args.datasets, args.data)
        return
    model, scores = Model.load(args.model), []
    if args.mean_with:
        base_model = Model.load(args.mean_with)
        if any(getattr(base_model.card, key) != getattr(model.card, key) for key in ModelConfig.model_fields):
            parser.error(f"{args.mean_with} has another architecture or other features")
        base_state = base_model.network.state_dict()
        for name, weights in model.network.state_dict().items():
            weights.copy_((weights + base_state[name]) / 2)
    model.save(target, half=True)  # first, so that the scores are those of the rounded weights
    for dataset in args.datasets:
        report = evaluate(dataset, args.data, model=target)
        metrics = report.model_dump(include={"accuracy", "miou", "iou"})
        scores.append(SegmentationScore(protocol=report.protocol, **metrics))
        print(report.model_dump_json(exclude={"confusion", "by_range"}))
    card = model.card.model_copy(update={"scores": tuple(scores)})
    Model(card, model.network).save(target, half=True)


if __name__ == "__main__":
    main()
