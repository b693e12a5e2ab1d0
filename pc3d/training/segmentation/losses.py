"""The segmentation loss: weighted cross-entropy plus Lovász-softmax."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MAX_LOVASZ_POINTS = 4096  # sorting every point's error would cost a fifth of a step


class Targets(NamedTuple):
    labels: Tensor  # (N,) int64 indices of classes or of label sets, or -1
    weights: Tensor  # (N,) float32, at least 1: the weight of each point's cross-entropy

    @staticmethod
    def concatenate(labels: list[np.ndarray], weights: list[np.ndarray]) -> Targets:
        arrays = np.concatenate(labels, dtype=np.int64), np.concatenate(weights, dtype=np.float32)
        return Targets(*map(torch.from_numpy, arrays))


def compute_class_weights(class_counts: np.ndarray, rule: str) -> np.ndarray:
    """Return (C,) weights whose mean over the points is 1. "inverse" is the paper's 1 / (frequency + 0.02)."""
    frequencies = class_counts / class_counts.sum()
    weights = (frequencies + 0.02) ** {"none": 0, "root": -0.5, "inverse": -1}[rule]
    return weights / (weights @ frequencies)


def compute_segmentation_loss(
    logits: Tensor, targets: Targets, label_weights: Tensor, lovasz_weight: float, membership: Tensor | None = None
) -> Tensor:
    """Return the scalar loss of (N, C) `logits`. Label -1 is ignored; with no labelled point the loss is 0.

    Args:
        label_weights: (L,), for the C classes and then for any label sets.
        membership: if there are label sets, the (L, C) bool matrix of the classes that each label allows.
            The cross-entropy is then minus the logarithm of their summed probabilities.
    """
    logits, labels = logits.float(), targets.labels.to(logits.device)
    labelled_indices = torch.nonzero(labels >= 0)[:, 0]
    if membership is None:
        losses = functional.cross_entropy(logits, labels, label_weights, ignore_index=-1, reduction="none")
    else:
        log_likelihoods = logits.log_softmax(dim=1).masked_fill(~membership[labels], -torch.inf).logsumexp(dim=1)
        losses = -log_likelihoods * label_weights[labels] * (labels >= 0)
    weights = targets.weights.to(logits.device)
    loss = losses @ weights / weights[labelled_indices].sum().clamp(min=1)
    if lovasz_weight and len(labelled_indices):
        labelled_indices = labelled_indices[:: len(labelled_indices) // _MAX_LOVASZ_POINTS + 1]
        loss = loss + lovasz_weight * compute_lovasz_loss(
            logits[labelled_indices].softmax(dim=1), labels[labelled_indices], membership
        )
    return loss


def compute_lovasz_loss(probabilities: Tensor, labels: Tensor, membership: Tensor | None = None) -> Tensor:
    """Return a differentiable surrogate of 1 - mIoU over the classes present (Berman et al., CVPR 2018).

    `probabilities` is (N, C) float32 and `labels` is (N,) int64. A point whose label is a set, by `membership`,
    is a negative of the classes outside the set, and is omitted for the classes in it.
    """
    present_labels = labels.unique()
    if membership is not None:
        present_labels = present_labels[present_labels < probabilities.shape[1]]
        if not len(present_labels):
            return probabilities.new_zeros(())
    one_hot = (labels == present_labels[:, None]).float()
    errors = (one_hot - probabilities.T[present_labels]).abs()
    if membership is not None:  # a negative with error 0 sorts last, where it contributes nothing
        errors = errors.masked_fill(membership[labels].T[present_labels] & (one_hot == 0), 0)
    errors, order = errors.sort(dim=1, descending=True)
    one_hot = one_hot.gather(1, order)
    class_counts = one_hot.sum(dim=1, keepdim=True)
    # Element k is 1 - IoU if the k + 1 points with the largest errors were misclassified.
    jaccard = 1 - (class_counts - one_hot.cumsum(dim=1)) / (class_counts + (1 - one_hot).cumsum(dim=1))
    jaccard_increments = jaccard.diff(dim=1, prepend=torch.zeros_like(class_counts))
    return (errors * jaccard_increments).sum(dim=1).mean()
