"""The free-response ROC (FROC) curve: lesion sensitivity against false positives per scan, by score threshold."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mglia_monai.geometry.size_classes import SIZE_CLASSES, classify_lesion
from mglia_monai.metrics.comparison import Comparison
from mglia_monai.metrics.counts import divide_or_nan
from mglia_monai.metrics.matching import Match

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)
"""The false positives per scan at which sensitivity is reported."""

_SIZE_KEYS = (None, *SIZE_CLASSES)


def compute_froc_steps(comparison: Comparison[Any], scores: Sequence[float]) -> dict[str | None, np.ndarray]:
    """Return how each prediction changes one scan's counts when the threshold falls to its score.

    A prediction with a lower score can displace another from its match, so the matching is repeated at each step.

    Args:
        comparison: the scan's ground truth and predictions.
        scores: the score of each of `comparison.predictions`.

    Returns:
        For each size class, and None for all sizes, an array of shape (predictions, 3) whose columns are the score, the
        change in detected lesions and the change in false positives.
    """
    steps = np.zeros((len(_SIZE_KEYS), len(scores), 3))
    steps[:, :, 0] = scores
    for prediction_indices, pairs in _group_competing_predictions(comparison):
        included_indices = set()
        previous_counts = np.zeros((len(_SIZE_KEYS), 2))
        for index in sorted(prediction_indices, key=lambda index: (scores[index], index), reverse=True):
            included_indices.add(index)
            counts = _count_outcomes(comparison, included_indices, pairs)
            steps[:, index, 1:] = counts - previous_counts
            previous_counts = counts
    return dict(zip(_SIZE_KEYS, steps, strict=True))


class Froc:
    """The FROC curve of a cohort.

    Args:
        scan_steps: each scan's array from `compute_froc_steps`.
        lesion_counts: each scan's number of ground-truth lesions.
        is_localized: for each scan, whether all its lesions are labeled. Only those scans count for false positives.

    Attributes:
        thresholds: the distinct scores, in descending order.
    """

    def __init__(
        self, scan_steps: Sequence[np.ndarray], lesion_counts: Sequence[float], is_localized: Sequence[bool]
    ) -> None:
        steps = np.concatenate(scan_steps)
        order = np.argsort(-steps[:, 0])
        self._steps = steps[order]
        self._scan_indices = np.repeat(np.arange(len(scan_steps)), [len(rows) for rows in scan_steps])[order]
        self._lesion_counts = np.array(lesion_counts)
        self._is_localized = np.array(is_localized)
        self._steps[:, 2] *= self._is_localized[self._scan_indices]
        self._is_last_of_score = np.diff(self._steps[:, 0], append=-np.inf) < 0
        self.thresholds = self._steps[self._is_last_of_score, 0]

    def compute_points(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return false positives per scan and sensitivity at each threshold, for scan `weights` of shape (scans,)."""
        weighted_steps = self._steps[:, 1:] * weights[self._scan_indices, None]
        true_positives, false_positives = weighted_steps.cumsum(0)[self._is_last_of_score].T
        sensitivities = divide_or_nan(true_positives, weights @ self._lesion_counts)
        return divide_or_nan(false_positives, weights @ self._is_localized), sensitivities

    def compute_sensitivities(self, weights: np.ndarray) -> np.ndarray:
        """Return the maximum sensitivity within each of `FALSE_POSITIVE_RATES`; NaN where undefined."""
        rates, sensitivities = self.compute_points(weights)
        initial = divide_or_nan(0, (weights @ self._lesion_counts) * (weights @ self._is_localized))
        return np.array([sensitivities[rates <= rate].max(initial=initial) for rate in FALSE_POSITIVE_RATES])


def _group_competing_predictions(comparison: Comparison[Any]) -> Iterator[tuple[set[int], list[Match]]]:
    """Yield the prediction indices and the eligible pairs of each connected component of the pair graph."""
    groups = DisjointSet(range(len(comparison.predictions)))
    first_prediction_indices: dict[int, int] = {}
    for pair in comparison.eligible_pairs:
        first_index = first_prediction_indices.setdefault(pair.ground_truth_index, pair.prediction_index)
        groups.merge(first_index, pair.prediction_index)
    for group in groups.subsets():
        yield group, [pair for pair in comparison.eligible_pairs if pair.prediction_index in group]


def _count_outcomes(comparison: Comparison[Any], prediction_indices: set[int], pairs: list[Match]) -> np.ndarray:
    """Return (detected lesions, false positives) for each of `_SIZE_KEYS`, with only `prediction_indices` included."""
    matches = comparison.rule.select_matches(pair for pair in pairs if pair.prediction_index in prediction_indices)
    detected_indices = {match.ground_truth_index for match in matches}
    unmatched_indices = prediction_indices - {match.prediction_index for match in matches}
    detected_classes = [comparison.ground_truth_size_classes[index] for index in detected_indices]
    unmatched_classes = [classify_lesion(comparison.predictions[index]) for index in unmatched_indices]
    class_counts = [(detected_classes.count(name), unmatched_classes.count(name)) for name in SIZE_CLASSES]
    return np.array([(len(detected_indices), len(unmatched_indices)), *class_counts])
