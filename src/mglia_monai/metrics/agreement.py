"""Bland-Altman agreement between the predicted and the labeled size of the detected lesions."""

from typing import Any

import numpy as np

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.metrics.comparison import Comparison, get_diameter_mm
from mglia_monai.metrics.counts import divide_or_nan

QUANTITIES = ("max_diameter_mm", "volume_mm3")

_LIMIT_STANDARD_DEVIATIONS = 1.96


def collect_measurement_pairs(comparison: Comparison[Any], size_class: str | None = None) -> dict[str, np.ndarray]:
    """Return, for each of `QUANTITIES`, the (labeled, predicted) values of the detected lesions, (N, 2).

    A point has no volume, and has a diameter only if that was annotated.
    """
    diameter_pairs = []
    volume_pairs = []
    for index in comparison.select_size_class(size_class)[0]:
        if match := comparison.ground_truth_matches.get(index):
            label = comparison.ground_truth[index]
            prediction = comparison.predictions[match.prediction_index]
            if (diameter_mm := get_diameter_mm(label)) is not None:
                diameter_pairs.append((diameter_mm, prediction.max_diameter_mm))
            if isinstance(label, Lesion):
                volume_pairs.append((label.volume_mm3, prediction.volume_mm3))
    return {"max_diameter_mm": np.reshape(diameter_pairs, (-1, 2)), "volume_mm3": np.reshape(volume_pairs, (-1, 2))}


def compute_agreement(scan_pairs: list[np.ndarray], weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the statistics of the predicted minus the labeled values.

    Args:
        scan_pairs: each scan's (labeled, predicted) values, (N, 2).
        weights: how often each resample contains each scan, (resamples, scans).

    Returns:
        `count`, `bias` (the mean difference), `mean_absolute_error`, and the 95% limits of agreement `lower_limit` and
        `upper_limit`, each of shape (resamples,) and NaN where undefined.
    """
    differences = [pairs[:, 1] - pairs[:, 0] for pairs in scan_pairs]
    scan_sums = [(len(values), values.sum(), np.abs(values).sum(), np.square(values).sum()) for values in differences]
    count, total, absolute_total, square_total = (weights @ np.array(scan_sums)).T
    bias = divide_or_nan(total, count)
    variance = divide_or_nan((square_total - total * bias).clip(min=0), count - 1)
    half_width = _LIMIT_STANDARD_DEVIATIONS * np.sqrt(variance)
    return {
        "count": count,
        "bias": bias,
        "mean_absolute_error": divide_or_nan(absolute_total, count),
        "lower_limit": bias - half_width,
        "upper_limit": bias + half_width,
    }
