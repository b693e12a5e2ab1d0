"""Evaluation of a matcher, or of disparity files, on a stereo benchmark."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter

import cv2
import numpy as np
from pydantic import BaseModel

from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.core.progress import ProgressCallback, ignore_progress
from pc3d.core.settings import Text
from pc3d.datasets.stereo.benchmarks import (
    DisparityGroundTruth,
    StereoSample,
    find_disparity_file,
    get_stereo_dataset,
    read_disparity,
)
from pc3d.metrics.disparity import DisparityScore, compute_sparsification_auc
from pc3d.stereo.matcher import Matcher, find_matcher, match

THRESHOLDS = (0.5, 1, 2, 3, 4, 5)  # pixels
_ThresholdScores = list[DisparityScore]  # of one region of one pair, in the order of THRESHOLDS


class DisparityMetrics(BaseModel):
    """Metrics with holes filled. `epe` and the keys of `bad` are in pixels; `d1`, `bad` and `density` are fractions."""

    pairs: int
    pixels: int
    d1: float
    bad: dict[str, float]
    epe: float
    density: float

    @classmethod
    def from_scores(cls, pair_scores: Sequence[_ThresholdScores], pooled: bool) -> DisparityMetrics:
        """Pool the pixels of all pairs if `pooled`, and otherwise average over the pairs."""
        totals = [sum(column, DisparityScore()) for column in zip(*pair_scores, strict=True)]
        rows = [totals] if pooled else pair_scores
        return cls(
            pairs=len(pair_scores),
            pixels=totals[0].pixel_count,
            d1=fmean(row[0].d1 for row in rows),
            bad={f"{threshold:g}": fmean(row[i].bad for row in rows) for i, threshold in enumerate(THRESHOLDS)},
            epe=fmean(row[0].epe for row in rows),
            density=fmean(row[0].density for row in rows),
        )


class DisparityReport(DisparityMetrics):
    """The metrics of every region. The top-level metrics are those of `region`, the first of `regions`.

    Attributes:
        auc, optimal_auc: The sparsification AUC of the confidence in non-occluded pixels, and its lower bound.
        seconds: The mean matching time of a pair.
    """

    predictor: Text
    protocol: Text
    region: str
    regions: dict[str, DisparityMetrics]
    auc: float | None
    optimal_auc: float | None
    seconds: float | None


def evaluate_stereo(
    name: str,
    data: AnyPath,
    *,
    matcher: AnyPath | Matcher | None = None,
    confidence: AnyPath | None = None,
    predictions: AnyPath | None = None,
    split: str | None = None,
    max_disparity: float | None = None,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
) -> DisparityReport:
    """Score a matcher, by default `sgm`, or a directory of disparity files, on the data set `name` in `data`."""
    if (matcher or confidence or max_disparity) and predictions is not None:
        raise InputError("pass either a matcher with its options, or a directory of predictions")
    dataset, resolved_matcher = get_stereo_dataset(name), find_matcher(matcher or "sgm")
    split, samples = dataset.list_samples(Path(data), split)
    ground_truth_readers = [_get_ground_truth_reader(sample) for sample in samples]
    prediction_paths = [_find_prediction(Path(predictions), sample) for sample in samples] if predictions else []

    scores, aucs, durations = defaultdict[str, list[_ThresholdScores]](list), [], []
    for index, sample in enumerate(samples):
        progress("Scoring", index, len(samples))
        ground_truth = ground_truth_readers[index]()
        if prediction_paths:
            estimate = _resize_estimate(read_disparity(prediction_paths[index]), ground_truth, prediction_paths[index])
        else:
            pair, start_time = sample.read_pair(), perf_counter()
            result = match(pair, None, resolved_matcher, max_disparity, confidence=confidence, device=device)
            durations.append(perf_counter() - start_time)
            estimate = _resize_estimate(result.disparity, ground_truth, sample.files[0])
            if (valid_mask := np.isfinite(ground_truth.non_occluded)).any():
                error_mask = DisparityScore.compute_errors(estimate, ground_truth.non_occluded) > dataset.threshold
                aucs.append(compute_sparsification_auc(result.ranking_score[valid_mask], error_mask))
        for region, disparity in _split_regions(ground_truth).items():
            if np.isfinite(disparity).any():
                scores[region].append([DisparityScore.of(estimate, disparity, threshold) for threshold in THRESHOLDS])
    if not scores:
        raise InputError(f"{data}: no pixel has a ground truth disparity; check the files")

    regions = {region: DisparityMetrics.from_scores(scores[region], dataset.pooled) for region in scores}
    averaging = "pixels pooled" if dataset.pooled else "mean over pairs"
    training_fingerprints = set(resolved_matcher.model.card.seen) if hasattr(resolved_matcher, "model") else set()
    trained_on_count = sum(sample.compute_fingerprint() in training_fingerprints for sample in samples)
    warning = f"; the matcher was TRAINED ON {trained_on_count} of them" if trained_on_count else ""
    auc, optimal_auc = np.mean(aucs, axis=0) if aucs else (None, None)
    return DisparityReport(
        **dict(next(iter(regions.values()))),
        predictor=str(predictions or matcher or "sgm"),
        protocol=f"{name}, split {split}, {len(samples):,} pairs, holes filled, {averaging}{warning}",
        region=next(iter(regions)),
        regions=regions,
        auc=auc,
        optimal_auc=optimal_auc,
        seconds=fmean(durations) if durations else None,
    )


def _get_ground_truth_reader(sample: StereoSample) -> Callable[[], DisparityGroundTruth]:
    if sample.read_ground_truth is None:
        raise InputError(f"{sample.files[0]}: no ground truth disparity; add it under disparity/")
    return sample.read_ground_truth


def _find_prediction(directory: Path, sample: StereoSample) -> Path:
    if (path := find_disparity_file(directory, sample.name)) is None:
        raise InputError(f"{directory}: {sample.name}.png, .pfm or .npy is missing; predict every pair")
    return path


def _resize_estimate(estimate: np.ndarray, ground_truth: DisparityGroundTruth, path: Path) -> np.ndarray:
    """Apply Middlebury's rule: upsample an estimate of half or quarter size, and clip it to the disparity range."""
    (height, width), max_disparity = ground_truth.disparity.shape, ground_truth.max_disparity
    factor = round(height / len(estimate))
    if max_disparity and factor in (2, 4) and abs(width - factor * estimate.shape[1]) < factor:
        estimate = factor * cv2.resize(estimate, (width, height), interpolation=cv2.INTER_NEAREST)
    if estimate.shape != (height, width):
        raise InputError(f"{path}: the size differs from the ground truth's {width} x {height}; check both files")
    return estimate.clip(0, max_disparity) if max_disparity else estimate


def _split_regions(ground_truth: DisparityGroundTruth) -> dict[str, np.ndarray]:
    """Return the (H, W) ground truth of each region, with NaN outside the region."""
    regions = dict(ground_truth.regions)
    if (foreground_mask := ground_truth.foreground) is not None:
        for name, disparity in ground_truth.regions.items():
            regions[f"{name} background"] = np.where(foreground_mask, np.nan, disparity)
            regions[f"{name} foreground"] = np.where(foreground_mask, disparity, np.nan)
    return regions
