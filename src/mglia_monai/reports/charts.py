"""The charts of `metrics.html`, with coordinates normalized to the unit square."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_TICK_COUNT = 5
_UNIT_TICKS = np.linspace(0, 1, _TICK_COUNT)
_ROC_DECADES = 8
_AGREEMENT_LABELS = {"max_diameter_mm": ("Diameter", "mm"), "volume_mm3": ("Volume", "mm³")}


@dataclass(frozen=True)
class Series:
    """What one prediction set contributes to a chart.

    Attributes:
        line: the (N, 2) vertices of a polyline.
        markers: the (N, 2) points of a scatter plot.
        reference_lines: the heights of horizontal lines. The first is solid, and the others are dashed.
    """

    line: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    markers: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))
    reference_lines: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    """A chart with one series for each prediction set. The ticks are the values at equal steps along each axis."""

    title: str
    x_label: str
    y_label: str
    x_ticks: np.ndarray
    y_ticks: np.ndarray
    series: list[Series]


def build_charts(set_metrics: Sequence[dict[str, Any]]) -> Iterator[Chart]:
    """Yield the charts for which any prediction set's metrics, as `metrics.json` has them, hold data."""
    if any(froc_curves := [metrics["curves"]["froc"] for metrics in set_metrics]):
        yield _build_froc_chart(froc_curves)
    if any(voxel_curves := [metrics["curves"]["voxel"] for metrics in set_metrics]):
        yield from _build_voxel_charts(voxel_curves)
    for quantity in _AGREEMENT_LABELS:
        if any(metrics["curves"]["agreement"][quantity] for metrics in set_metrics):
            yield _build_bland_altman_chart(set_metrics, quantity)


def _build_froc_chart(curves: Sequence[dict[str, list[float]] | None]) -> Chart:
    max_rate = _round_up_axis_limit([rate for curve in curves if curve for rate in curve["false_positives_per_scan"]])
    series = [
        Series(_make_step_line(np.divide(curve["false_positives_per_scan"], max_rate), curve["sensitivity"]))
        if curve
        else Series()
        for curve in curves
    ]
    return Chart("FROC", "False positives per scan", "Lesion sensitivity", max_rate * _UNIT_TICKS, _UNIT_TICKS, series)


def _build_voxel_charts(curves: Sequence[dict[str, list[float]] | None]) -> Iterator[Chart]:
    precision_series = []
    roc_series = []
    for curve in curves:
        values = curve or {"recall": [], "precision": [], "false_positive_rate": []}
        log_rates = np.log10(np.maximum(values["false_positive_rate"], 10.0**-_ROC_DECADES))
        precision_series.append(Series(np.column_stack([values["recall"], values["precision"]])))
        roc_series.append(Series(np.column_stack([1 + log_rates / _ROC_DECADES, values["recall"]])))
    yield Chart("Voxel precision and recall", "Recall", "Precision", _UNIT_TICKS, _UNIT_TICKS, precision_series)
    rate_ticks = np.logspace(-_ROC_DECADES, 0, _TICK_COUNT)
    yield Chart("Voxel ROC", "False-positive rate (logarithmic)", "Recall", rate_ticks, _UNIT_TICKS, roc_series)


def _build_bland_altman_chart(set_metrics: Sequence[dict[str, Any]], quantity: str) -> Chart:
    means = []
    differences = []
    reference_values = []
    for metrics in set_metrics:
        labeled, predicted = np.reshape(metrics["curves"]["agreement"][quantity], (-1, 2)).T
        means.append((labeled + predicted) / 2)
        differences.append(predicted - labeled)
        statistics = [metrics["agreement"][quantity][key] for key in ("bias", "lower_limit", "upper_limit")]
        reference_values.append(np.array([value for value in statistics if value is not None]))
    max_mean = _round_up_axis_limit(np.concatenate(means))
    max_difference = _round_up_axis_limit(np.abs(np.concatenate(differences + reference_values)))
    series = [
        Series(
            markers=np.column_stack([set_means / max_mean, (1 + set_differences / max_difference) / 2]),
            reference_lines=((1 + set_references / max_difference) / 2).tolist(),
        )
        for set_means, set_differences, set_references in zip(means, differences, reference_values, strict=True)
    ]
    name, unit = _AGREEMENT_LABELS[quantity]
    return Chart(
        title=f"{name} (Bland\N{EN DASH}Altman)",
        x_label=f"Mean of prediction and label, {unit}",
        y_label=f"Prediction minus label, {unit}",
        x_ticks=max_mean * _UNIT_TICKS,
        y_ticks=max_difference * (2 * _UNIT_TICKS - 1),
        series=series,
    )


def _round_up_axis_limit(values: Sequence[float] | np.ndarray) -> float:
    """Return the smallest power of two, at least 1, that is not below any of `values`."""
    return float(2 ** np.ceil(np.log2(np.max(values, initial=1))))


def _make_step_line(x: np.ndarray, y: Sequence[float]) -> np.ndarray:
    return np.column_stack([np.repeat(np.r_[0, x], 2)[1:], np.repeat(np.r_[0, y], 2)[:-1]])
