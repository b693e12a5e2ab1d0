"""Scores of disparity images, by the rules of the KITTI benchmark."""

from dataclasses import astuple, dataclass

import numpy as np

from pc3d.core.errors import InputError
from pc3d.stereo.disparity import fill_holes


@dataclass(frozen=True)
class DisparityScore:
    """Counts over the pixels that have ground truth. Adding scores pools their images.

    Attributes:
        pixel_count: The number of pixels with ground truth.
        estimated_count: The number that had an estimate before holes were filled.
        outlier_count: The number whose error exceeds both 3 px and 5%.
        bad_count: The number whose error exceeds the `threshold` passed to `of`.
        error_sum: The sum of errors in pixels. An estimate that is missing after filling counts as 0.
    """

    pixel_count: int = 0
    estimated_count: int = 0
    outlier_count: int = 0
    bad_count: int = 0
    error_sum: float = 0.0

    @classmethod
    def of(cls, estimate: np.ndarray, truth: np.ndarray, threshold: float = 1) -> DisparityScore:
        """Score (H, W) disparities in pixels, with holes filled. NaN or infinity in `truth` is ignored."""
        if estimate.ndim != 2 or estimate.shape != truth.shape:
            raise InputError(
                f"`estimate` has shape {estimate.shape} and `truth` has shape {truth.shape}; "
                "expected two (H, W) images of the same size"
            )
        valid_mask, errors = np.isfinite(truth), cls.compute_errors(estimate, truth)
        return cls(
            pixel_count=len(errors),
            estimated_count=int(np.isfinite(estimate[valid_mask]).sum()),
            outlier_count=int(np.sum((errors > 3) & (errors > 0.05 * np.abs(truth[valid_mask])))),
            bad_count=int(np.sum(errors > threshold)),
            error_sum=float(np.where(np.isinf(errors), truth[valid_mask], errors).sum(dtype=float)),
        )

    @staticmethod
    def compute_errors(estimate: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
        """Return the (N,) absolute errors in pixels where the (H, W) `ground_truth` is finite.

        Holes are filled first. The error is infinite where the estimate is still missing.
        """
        valid_mask = np.isfinite(ground_truth)
        errors = np.abs(fill_holes(estimate)[valid_mask] - ground_truth[valid_mask])
        return np.where(np.isnan(errors), np.inf, errors)

    def __add__(self, other: DisparityScore) -> DisparityScore:
        return DisparityScore(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def d1(self) -> float:
        """The fraction of pixels that are outliers."""
        return self._divide_by_pixel_count(self.outlier_count)

    @property
    def bad(self) -> float:
        """The fraction of pixels whose error exceeds the threshold: bad-1 by default."""
        return self._divide_by_pixel_count(self.bad_count)

    @property
    def epe(self) -> float:
        """The mean end-point error in pixels."""
        return self._divide_by_pixel_count(self.error_sum)

    @property
    def density(self) -> float:
        """The fraction of pixels that had an estimate before holes were filled."""
        return self._divide_by_pixel_count(self.estimated_count)

    def _divide_by_pixel_count(self, total: float) -> float:
        return total / self.pixel_count if self.pixel_count else float("nan")


def compute_sparsification_auc(confidence: np.ndarray, error_mask: np.ndarray) -> tuple[float, float]:
    """Return the area under the error rate of the most confident 5, 10, ... 100% of pixels, and its optimum.

    Both arguments have shape (N,). Pixels of equal confidence are included together, and NaN ranks last.
    """
    uncertainty = -np.nan_to_num(confidence, nan=-1)
    order = uncertainty.argsort()
    uncertainty, error_counts = uncertainty[order], np.cumsum(error_mask[order])
    quantile_indices = np.ceil(np.arange(1, 21) / 20 * len(uncertainty)).astype(int) - 1
    pixel_counts = np.searchsorted(uncertainty, uncertainty[quantile_indices], side="right")
    error_rate = error_counts[-1] / len(error_counts)
    optimum = error_rate + (1 - error_rate) * np.log(1 - error_rate) if error_rate < 1 else 1
    return float(np.trapezoid(error_counts[pixel_counts - 1] / pixel_counts, dx=0.05)), float(optimum)
