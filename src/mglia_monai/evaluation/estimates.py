"""The metrics of a group of cases, with confidence intervals from a bootstrap over patients.

Each metric is an array: its value for the cases, followed by its value for each resample. The resamples depend only on
the patient identifiers, so the arrays of two prediction sets can be subtracted to give paired differences.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mglia_monai.data.cases import get_patient_id
from mglia_monai.evaluation.case_score import CaseScore
from mglia_monai.geometry.size_classes import SIZE_CLASSES
from mglia_monai.metrics import ranking
from mglia_monai.metrics.agreement import QUANTITIES, compute_agreement
from mglia_monai.metrics.counts import compute_metrics, sum_counts
from mglia_monai.metrics.froc import FALSE_POSITIVE_RATES, Froc

RESAMPLE_COUNT = 2000

type Estimates = dict[str, Any]
"""Nested mappings with the keys of `metrics.json`, whose leaves have shape (1 + resamples,), except under `curves`."""

_COUNT_KEYS = {"count", "found", "false_positives", "positive", "hd95_undefined_scans", "in_skipped_regions"}
_INTERVAL_PERCENTILES = (2.5, 97.5)
_PLOT_DECIMALS = 3


def estimate_cohort(scores: Sequence[CaseScore]) -> Estimates:
    """Return the metrics of all cases, and those of each subset and site under `by_subset` and `by_site`."""
    overall = _estimate_group(scores)
    strata: Estimates = {}
    for key in ("subset", "site"):
        groups = defaultdict(list)
        for score in scores:
            if name := score.case.get(key):
                groups[name].append(score)
        strata[f"by_{key}"] = {
            name: overall if len(group) == len(scores) else _estimate_group(group) for name, group in groups.items()
        }
    return overall | strata


def sample_bootstrap_weights(patient_ids: Sequence[str]) -> np.ndarray:
    """Return the weight of each case, (1 + resamples, cases): 1, and then how often its patient was sampled.

    There are no resamples for a single patient.
    """
    patients, patient_indices = np.unique(patient_ids, return_inverse=True)
    resample_count = RESAMPLE_COUNT if len(patients) > 1 else 0
    probabilities = np.full(len(patients), 1 / len(patients))
    patient_counts = np.random.default_rng(0).multinomial(len(patients), probabilities, resample_count)
    return np.vstack([np.ones(len(patient_ids)), patient_counts[:, patient_indices]])


def subtract_estimates(estimates: Estimates, baseline: Estimates) -> Estimates:
    """Return `estimates` minus `baseline` for every metric, without the curves."""
    return {
        name: subtract_estimates(values, baseline[name]) if isinstance(values, dict) else values - baseline[name]
        for name, values in estimates.items()
        if not _is_curves(name, values)
    }


def summarize_estimates(estimates: Estimates) -> dict[str, Any]:
    """Return each metric as a number, or None if undefined, with its 95% percentile interval as `<name>_ci95`."""
    summary: dict[str, Any] = {}
    for name, values in estimates.items():
        if _is_curves(name, values):
            summary[name] = values
        elif isinstance(values, dict):
            summary[name] = summarize_estimates(values)
        elif name in _COUNT_KEYS:
            summary[name] = round(values[0]) if np.isfinite(values[0]) else None
        else:
            is_defined = np.isfinite(values[0])
            resampled = values[1:][np.isfinite(values[1:])]
            summary[name] = float(values[0]) if is_defined else None
            has_interval = is_defined and len(resampled)
            summary[f"{name}_ci95"] = np.percentile(resampled, _INTERVAL_PERCENTILES).tolist() if has_interval else None
    return summary


def _is_curves(name: str, values: Any) -> bool:
    """Return whether an entry holds curves. A subset or a site may also be named "curves"."""
    return name == "curves" and "lesion" not in values


def _estimate_group(scores: Sequence[CaseScore]) -> Estimates:
    weights = sample_bootstrap_weights([get_patient_id(score.case) for score in scores])
    by_size = {size: _estimate_size_class(scores, size, weights) for size in SIZE_CLASSES}
    return _estimate_size_class(scores, None, weights) | {"by_size": by_size}


def _estimate_size_class(scores: Sequence[CaseScore], size: str | None, weights: np.ndarray) -> Estimates:
    totals = sum_counts([score.counts[size] for score in scores], weights)
    metrics: Estimates = compute_metrics(totals)
    metrics["lesion"]["in_skipped_regions"] = totals["in_skipped_regions"]
    metrics["scan"]["auc"] = _estimate_scan_auc(scores, size, weights)
    voxel_areas, voxel_curve = _estimate_voxel_areas(scores, size, weights)
    metrics["voxel"] |= voxel_areas
    metrics["froc"], froc_curve = _estimate_froc(scores, size, weights)
    pairs = {quantity: [score.measurement_pairs[size][quantity] for score in scores] for quantity in QUANTITIES}
    metrics["agreement"] = {quantity: compute_agreement(pairs[quantity], weights) for quantity in QUANTITIES}
    metrics["curves"] = {"froc": froc_curve, "voxel": None, "agreement": None}
    if size is None:
        plotted_pairs = {name: np.concatenate(pairs[name]).round(_PLOT_DECIMALS).tolist() for name in QUANTITIES}
        metrics["curves"] |= {"voxel": voxel_curve, "agreement": plotted_pairs}
    return metrics


def _estimate_scan_auc(scores: Sequence[CaseScore], size: str | None, weights: np.ndarray) -> np.ndarray:
    """Rank the scans that have a lesion of `size` against those without any lesion."""
    if any(score.scan_score is None for score in scores):
        return np.full(len(weights), np.nan)
    is_positive = np.array([score.counts[size]["positive_scans"] > 0 for score in scores])
    is_negative = np.array([score.counts[None]["positive_scans"] == 0 for score in scores])
    return ranking.compute_weighted_auc(
        np.array([score.scan_score for score in scores]), is_positive, is_negative, weights
    )


def _estimate_voxel_areas(
    scores: Sequence[CaseScore], size: str | None, weights: np.ndarray
) -> tuple[Estimates, dict[str, list[float]] | None]:
    histograms = [score.histograms for score in scores if score.histograms is not None]
    bin_indices = [scan_histograms.lesion_bin_indices[size] for scan_histograms in histograms]
    if len(histograms) < len(scores) or not any(map(len, bin_indices)):
        return dict.fromkeys(("auc", "ap"), np.full(len(weights), np.nan)), None
    background = np.zeros(ranking.BIN_COUNT, np.int64)
    for scan_histograms in histograms:
        background[scan_histograms.background.indices] += scan_histograms.background.data
    foreground = np.bincount(np.concatenate(bin_indices), minlength=ranking.BIN_COUNT)
    exact_areas = ranking.compute_auc_and_ap(foreground, background)
    # The resamples use each scan's coarse histograms, and are then centered on the value from the fine histograms.
    positives = weights @ np.array([ranking.compute_coarse_histogram(indices) for indices in bin_indices])
    negatives = weights @ np.array([scan_histograms.coarse_background for scan_histograms in histograms])
    areas = {
        name: (coarse - coarse[0] + exact).clip(0, 1)
        for name, exact, coarse in zip(
            ("auc", "ap"), exact_areas, ranking.compute_auc_and_ap(positives, negatives), strict=True
        )
    }
    return areas, ranking.compute_curves(positives[0], negatives[0])


def _estimate_froc(
    scores: Sequence[CaseScore], size: str | None, weights: np.ndarray
) -> tuple[Estimates, dict[str, list[float]] | None]:
    steps = [score.froc_steps[size] for score in scores if score.froc_steps is not None]
    lesion_counts = [score.counts[size]["lesions"] for score in scores]
    is_localized = [score.counts[size]["localized_scans"] > 0 for score in scores]
    sensitivities = np.full((len(weights), len(FALSE_POSITIVE_RATES)), np.nan)
    curve = None
    if len(steps) == len(scores) and any(lesion_counts) and any(is_localized):
        froc = Froc(steps, lesion_counts, is_localized)
        sensitivities = np.array([froc.compute_sensitivities(resample_weights) for resample_weights in weights])
        curve_rates, curve_sensitivities = froc.compute_points(weights[0])
        curve = {
            "score": froc.thresholds.tolist(),
            "false_positives_per_scan": curve_rates.tolist(),
            "sensitivity": curve_sensitivities.tolist(),
        }
    keys = [f"sensitivity_at_{rate:g}" for rate in FALSE_POSITIVE_RATES]
    return dict(zip(keys, sensitivities.T, strict=True)), curve
