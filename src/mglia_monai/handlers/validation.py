"""The validation schedule and the validation metrics."""

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.handlers import ValidationHandler

from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.metrics.comparison import Comparison
from mglia_monai.metrics.counts import Counts, compute_counts, compute_metrics, sum_counts
from mglia_monai.metrics.operating_point import (
    MIN_LESION_COUNT,
    OPERATING_POINTS,
    OperatingPoint,
    compute_f2_score,
    select_operating_point,
)
from mglia_monai.runtime import distributed

_COMPARED_FALSE_POSITIVE_RATES = (0.25, 1)  # Per scan.
_VOXEL_METRICS = ("dice", "precision", "recall", "hd95_mm", "hd95_undefined_scans")

type _ScanCounts = dict[OperatingPoint | None, Counts]
"""One scan's counts at each operating point, and at None for the configured postprocessing."""


class PeriodicValidationHandler(ValidationHandler):
    """Validates every `interval` epochs and after the last epoch, if there are validation scans."""

    def attach(self, engine: Engine) -> None:
        if self.validator is not None and self.validator.state.epoch_length:
            engine.add_event_handler(Events.EPOCH_COMPLETED(self._is_due), self)

    def _is_due(self, engine: Engine, epoch: int) -> bool:
        return epoch % self.interval == 0 or epoch == engine.state.max_epochs


def get_comparison(output: dict[str, Any]) -> Comparison:
    """Return the comparison of an evaluator output's `label` and `pred`, which is cached in it for all handlers."""
    if "comparison" not in output:
        ground_truth = find_lesions(Volume.from_tensor(output["label"]))
        output["comparison"] = Comparison(ground_truth, find_lesions(Volume.from_tensor(output["pred"])))
    return output["comparison"]


def get_scalar_metrics(evaluator: Engine) -> dict[str, float]:
    """Return the finite scalars among the evaluator's latest metrics."""
    metrics = evaluator.state.metrics
    return {name: float(value) for name, value in metrics.items() if isinstance(value, Real) and math.isfinite(value)}


def _remove_ignored_voxels(lesions: Sequence[Lesion], ignored: np.ndarray) -> list[Lesion]:
    components = []
    for lesion in lesions:
        if (is_scored := ignored[lesion.array_index] == 0).any():
            components += lesion.split_components(is_scored)
    return components


class DetectionMetric(Metric):
    """Voxel and lesion metrics of complete scans. Attach it as `val_score`; it adds the other `val_*` metrics.

    `val_score` selects the best weights. It is the mean of the pooled Dice and of `compute_f2_score`. Predictions in
    the batch's `ignored` voxels are not counted.

    Args:
        tune: score at the best operating point, reported as `val_threshold` and `val_min_volume_mm3`, and report the
            lesions found within fixed false positive rates. If False, or with fewer than `MIN_LESION_COUNT` lesions,
            the configured postprocessing is scored.
    """

    def __init__(self, tune: bool = False) -> None:
        self.operating_points = OPERATING_POINTS if tune else []
        self._metric_names: list[str] = []
        super().__init__()

    def reset(self) -> None:
        self._counts_by_scan: dict[int, _ScanCounts] = {}

    def iteration_completed(self, engine: Engine) -> None:
        self.update((engine.state.batch, engine.state.output))

    def update(self, output: Any) -> None:
        batch, prediction = output
        comparison = get_comparison(prediction)
        ignored = Volume.from_tensor(batch["ignored"]).voxels if "ignored" in batch else None

        @functools.cache
        def count_matches(lesions: Sequence[Lesion]) -> Counts:
            scored = list(lesions) if ignored is None else _remove_ignored_voxels(lesions, ignored)
            return compute_counts(Comparison(comparison.ground_truth, scored))

        counts: _ScanCounts = {None: count_matches(tuple(comparison.predictions))}
        for point in self.operating_points:
            reported = (candidate for candidate in prediction["pred_candidates"] if candidate.is_reported(*point))
            counts[point] = count_matches(tuple(candidate.lesion for candidate in reported))
        self._counts_by_scan[batch["index"]] = counts

    def compute(self) -> dict[str, float]:
        # By index, since two ranks may have scored the same scan.
        counts_by_scan = dict(distributed.all_gather(list(self._counts_by_scan.items())))
        scans = [counts_by_scan[index] for index in sorted(counts_by_scan)]
        is_tuned = self.operating_points and sum(scan[None]["lesions"] for scan in scans) >= MIN_LESION_COUNT
        point = select_operating_point(scans) if is_tuned else None
        counts = sum_counts([scan[point] for scan in scans])
        metrics = compute_metrics(counts)
        voxel = metrics["voxel"]
        lesion = metrics["lesion"]
        if lesion["count"]:
            score = (compute_f2_score(counts) + voxel["dice"]) / 2
        else:
            score = 1 / (1 + lesion["false_positives_per_scan"])
        values = {
            "score": score,
            **{name: voxel[name] for name in _VOXEL_METRICS},
            "lesions": lesion["count"],
            "lesions_found": lesion["found"],
            "false_positives_per_scan": lesion["false_positives_per_scan"],
            **(point._asdict() if point else {}),
            **self._count_found_within_rates(scans),
        }
        return {f"val_{name}": float(value) for name, value in values.items() if not math.isnan(value)}

    def completed(self, engine: Engine, name: str) -> None:
        for stale_name in self._metric_names:  # A metric that is now undefined must not keep its previous value.
            engine.state.metrics.pop(stale_name, None)
        metrics = self.compute()
        self._metric_names = list(metrics)
        engine.state.metrics.update(metrics)

    def _count_found_within_rates(self, scans: list[_ScanCounts]) -> dict[str, int]:
        """Return the most lesions that any operating point finds within each of the compared false positive rates."""
        totals = [sum_counts([scan[point] for scan in scans]) for point in self.operating_points]
        return {
            f"lesions_found_within_{rate:g}_fp": max(
                (total["found"] for total in totals if total["false_positives"] <= rate * len(scans)), default=0
            )
            for rate in (_COMPARED_FALSE_POSITIVE_RATES if totals else ())
        }
