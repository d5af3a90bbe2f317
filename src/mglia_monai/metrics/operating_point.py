"""Selection of the score threshold and the minimum lesion volume on validation scans."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from mglia_monai.metrics.counts import Counts, sum_counts

THRESHOLDS = (0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.96, 0.98)
MIN_VOLUMES_MM3 = (0.5, 1.0, 2.0, 4.0)
MIN_LESION_COUNT = 5
"""The number of validation lesions below which no operating point is selected."""

_THRESHOLD_SMOOTHING_KERNEL = (0.2, 0.6, 0.2)
_TIE_TOLERANCE = 1e-9


class OperatingPoint(NamedTuple):
    """A lesion is reported if its score exceeds `threshold` and its volume is at least `min_volume_mm3`."""

    threshold: float
    min_volume_mm3: float


OPERATING_POINTS = [OperatingPoint(*values) for values in itertools.product(THRESHOLDS, MIN_VOLUMES_MM3)]

_DEFAULT_POINT = OperatingPoint(threshold=0.5, min_volume_mm3=1.0)


def compute_f2_score(counts: Mapping[str, Any]) -> float:
    """Return the lesion-level F2 score of summed `counts`, normalized to a prevalence of one aneurysm per scan.

    Training sets often have more aneurysms per scan than clinical cohorts, which would underweight false positives.
    """
    sensitivity = counts["found"] / max(counts["lesions"], 1)
    return float(5 * sensitivity / (4 + sensitivity + counts["false_positives"] / counts["scans"]))


def select_operating_point(scans: Sequence[Mapping[Any, Counts]]) -> OperatingPoint:
    """Return the operating point with the highest F2 score, and among ties the one nearest to the default.

    The scores are smoothed over adjacent thresholds, so that an isolated maximum is not selected.

    Args:
        scans: each scan's counts at each of `OPERATING_POINTS`.
    """
    f2_scores = [compute_f2_score(sum_counts([scan[point] for scan in scans])) for point in OPERATING_POINTS]
    score_table = np.reshape(f2_scores, (len(THRESHOLDS), len(MIN_VOLUMES_MM3)))
    scores = ndimage.convolve1d(score_table, _THRESHOLD_SMOOTHING_KERNEL, axis=0, mode="nearest").ravel()
    best_points = itertools.compress(OPERATING_POINTS, scores > scores.max() - _TIE_TOLERANCE)
    return min(best_points, key=lambda point: np.abs(np.subtract(point, _DEFAULT_POINT)).tolist())
