"""Per-scan counts that are additive over scans, and the metrics that are computed from their sums."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.metrics.comparison import Comparison
from mglia_monai.metrics.distance import compute_hd95_mm
from mglia_monai.metrics.matching import count_overlap_voxels

type Counts = dict[str, float]


def compute_counts(comparison: Comparison[Lesion], size_class: str | None = None) -> Counts:
    """Return one scan's voxel, lesion and scan counts in `size_class`, or for all sizes."""
    return compute_voxel_counts(comparison, size_class) | compute_lesion_counts(comparison, size_class)


def compute_voxel_counts(
    comparison: Comparison[Lesion], size_class: str | None = None, assumed_spacing_mm: float | None = None
) -> Counts:
    """Return one scan's counts for the voxel metrics.

    Args:
        comparison: the scan's lesions.
        size_class: restricts the counts to one of `SIZE_CLASSES`.
        assumed_spacing_mm: an isotropic spacing that replaces the grid's in HD95.
    """
    ground_truth_indices, prediction_indices = comparison.select_size_class(size_class)
    labeled = [comparison.ground_truth[index] for index in ground_truth_indices]
    predicted = [comparison.predictions[index] for index in prediction_indices]
    labeled_count = sum(len(lesion.indices) for lesion in labeled)
    predicted_count = sum(len(lesion.indices) for lesion in predicted)
    overlap_counts = count_overlap_voxels(comparison.ground_truth, comparison.predictions)
    labeled_overlap = int(overlap_counts[ground_truth_indices].sum())
    predicted_overlap = int(overlap_counts[:, prediction_indices].sum())
    counts = {
        "labeled_voxels": labeled_count,
        "labeled_overlap_voxels": labeled_overlap,
        "predicted_voxels": predicted_count,
        "predicted_overlap_voxels": predicted_overlap,
        "hd95_sum": compute_hd95_mm(labeled, predicted, assumed_spacing_mm) if labeled and predicted else 0,
        "hd95_scans": bool(labeled and predicted),
        "hd95_undefined_scans": bool(labeled) != bool(predicted),
        # The per-scan means include every scan with a lesion, so that a false negative lowers them.
        "labeled_scans": bool(labeled),
        "precision_sum": predicted_overlap / max(predicted_count, 1) if labeled else 0,
        "recall_sum": labeled_overlap / max(labeled_count, 1),
        "dice_sum": (labeled_overlap + predicted_overlap) / (labeled_count + predicted_count) if labeled else 0,
    }
    return {name: float(count) for name, count in counts.items()}


def compute_lesion_counts(
    comparison: Comparison[Any], size_class: str | None = None, has_unlocalized_lesion: bool = False
) -> Counts:
    """Return one scan's counts for the lesion and scan metrics.

    Args:
        comparison: the scan's lesions.
        size_class: restricts the counts to one of `SIZE_CLASSES`.
        has_unlocalized_lesion: the scan is positive at an unknown position. Any prediction may then be correct, so
            the scan counts only in the scan metrics, and in no size class.
    """
    ground_truth_indices, prediction_indices = comparison.select_size_class(size_class)
    matches = [match for index in ground_truth_indices if (match := comparison.ground_truth_matches.get(index))]
    dice_values = [match.dice for match in matches if match.dice is not None]
    is_counted = size_class is None or not has_unlocalized_lesion
    is_positive = is_counted and (has_unlocalized_lesion or bool(ground_truth_indices))
    false_positive_count = len(set(comparison.false_positives) & set(prediction_indices))
    counts = {
        "scans": is_counted,
        "localized_scans": not has_unlocalized_lesion,
        "positive_scans": is_positive,
        "true_positive_scans": is_positive and bool(prediction_indices),
        "true_negative_scans": is_counted and not is_positive and not prediction_indices,
        "lesions": len(ground_truth_indices),
        "found": len(matches),
        "lesion_dice_count": len(dice_values),
        "lesion_dice_sum": sum(dice_values),
        "false_positives": 0 if has_unlocalized_lesion else false_positive_count,
    }
    return {name: float(count) for name, count in counts.items()}


def sum_counts(scan_counts: Sequence[Counts], weights: np.ndarray | None = None) -> dict[str, Any]:
    """Sum the counts over scans. With `weights` of shape (resamples, scans), each sum has shape (resamples,)."""
    if weights is None:
        weights = np.ones(len(scan_counts))
    return {name: weights @ np.array([counts[name] for counts in scan_counts]) for name in scan_counts[0]}


def compute_metrics(totals: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the `voxel`, `lesion` and `scan` metrics of the result of `sum_counts`; NaN where undefined."""
    overlap_sum = totals["labeled_overlap_voxels"] + totals["predicted_overlap_voxels"]
    return {
        "voxel": {
            "precision": divide_or_nan(totals["predicted_overlap_voxels"], totals["predicted_voxels"]),
            "recall": divide_or_nan(totals["labeled_overlap_voxels"], totals["labeled_voxels"]),
            "dice": divide_or_nan(overlap_sum, totals["labeled_voxels"] + totals["predicted_voxels"]),
            "precision_per_scan": divide_or_nan(totals["precision_sum"], totals["labeled_scans"]),
            "recall_per_scan": divide_or_nan(totals["recall_sum"], totals["labeled_scans"]),
            "dice_per_scan": divide_or_nan(totals["dice_sum"], totals["labeled_scans"]),
            "hd95_mm": divide_or_nan(totals["hd95_sum"], totals["hd95_scans"]),
            "hd95_undefined_scans": totals["hd95_undefined_scans"],
        },
        "lesion": {
            "count": totals["lesions"],
            "found": totals["found"],
            "sensitivity": divide_or_nan(totals["found"], totals["lesions"]),
            "false_positives": totals["false_positives"],
            "false_positives_per_scan": divide_or_nan(totals["false_positives"], totals["localized_scans"]),
            "dice": divide_or_nan(totals["lesion_dice_sum"], totals["lesion_dice_count"]),
        },
        "scan": {
            "count": totals["scans"],
            "positive": totals["positive_scans"],
            "sensitivity": divide_or_nan(totals["true_positive_scans"], totals["positive_scans"]),
            "specificity": divide_or_nan(totals["true_negative_scans"], totals["scans"] - totals["positive_scans"]),
        },
    }


def divide_or_nan(numerator: Any, denominator: Any) -> Any:
    """Return `numerator / denominator` elementwise, with NaN where `denominator` is 0."""
    return np.divide(numerator, np.where(np.equal(denominator, 0), np.nan, denominator))
