"""`metrics.html`, a self-contained page with an evaluation's tables and charts, and its summary sentences."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mglia_monai.metrics.froc import FALSE_POSITIVE_RATES
from mglia_monai.records.case import COMPOSITE, INSERTED
from mglia_monai.reports.charts import build_charts
from mglia_monai.reports.environment import render_template

PAGE_TITLE = "Aneurysm segmentation scores"

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_SIZE_TITLES = {"small": "Small (up to 3 mm)", "medium": "Medium (3 to 7 mm)", "large": "Large (over 7 mm)"}
_SYNTHETIC_DATA_SENTENCES = {
    "simulated": "The cohort has simulated scans, so these are not clinical results.",
    COMPOSITE: "The cohort has composite scans, simulated on real anatomy, so these are not clinical results.",
    INSERTED: "The cohort has inserted aneurysms in real CTA, so these are not clinical results.",
}
_AGREEMENT_ROWS = {
    "Lesions compared": "count",
    "Bias (prediction minus label)": "bias",
    "Mean absolute error": "mean_absolute_error",
    "Lower 95% limit of agreement": "lower_limit",
    "Upper 95% limit of agreement": "upper_limit",
}


class _Section(NamedTuple):
    """Rows of a table. `path` leads to their metrics in `metrics.json`, and `rows` maps each title to its key."""

    title: str
    path: tuple[str, ...]
    rows: dict[str, str]


_SECTIONS = (
    _Section(
        "Lesions",
        ("lesion",),
        {
            "Labeled": "count",
            "True positives": "found",
            "Sensitivity": "sensitivity",
            "False positives per scan": "false_positives_per_scan",
            "Dice of the true positives": "dice",
            "Labeled in skipped regions": "in_skipped_regions",
        },
    ),
    _Section(
        "Voxels, pooled",
        ("voxel",),
        {"Precision": "precision", "Recall": "recall", "Dice": "dice", "ROC AUC": "auc", "Average precision": "ap"},
    ),
    _Section(
        "Voxels, mean over scans",
        ("voxel",),
        {
            "Precision": "precision_per_scan",
            "Recall": "recall_per_scan",
            "Dice": "dice_per_scan",
            "HD95, mm": "hd95_mm",
            "Scans with undefined HD95": "hd95_undefined_scans",
        },
    ),
    _Section(
        "Scans",
        ("scan",),
        {
            "Scored": "count",
            "Positive": "positive",
            "Sensitivity": "sensitivity",
            "Specificity": "specificity",
            "ROC AUC": "auc",
        },
    ),
    _Section(
        "Sensitivity within",
        ("froc",),
        {f"{rate:g} false positives per scan": f"sensitivity_at_{rate:g}" for rate in FALSE_POSITIVE_RATES},
    ),
    _Section("Agreement of maximum diameter, mm", ("agreement", "max_diameter_mm"), _AGREEMENT_ROWS),
    _Section("Agreement of volume, mm³", ("agreement", "volume_mm3"), _AGREEMENT_ROWS),
)


class _Column(NamedTuple):
    """The metrics of a prediction set, or with the format `sign` "+", their differences from the first set's."""

    title: str
    metrics: dict[str, Any]
    sign: str = ""

    def select(self, *path: str) -> dict[str, Any]:
        return functools.reduce(operator.getitem, path, self.metrics)


def render_metrics_page(metrics: dict[str, Any]) -> str:
    """Return the page for the content of a `metrics.json`."""
    set_metrics = [metrics, *metrics["compared"]]
    return render_template(
        "metrics.html",
        title=PAGE_TITLE,
        metrics=metrics,
        set_metrics=set_metrics,
        summaries=list(map(format_summary, set_metrics)),
        synthetic_data_sentences=describe_synthetic_data(metrics["synthetic_types"]),
        colors=list(itertools.islice(itertools.cycle(_COLORS), len(set_metrics))),
        charts=list(build_charts(set_metrics)),
        tables=list(_build_tables(set_metrics)),
    )


def format_summary(metrics: dict[str, Any]) -> str:
    """Return one sentence with the main metrics of a prediction set."""
    lesion = metrics["lesion"]
    summary = (
        f"{metrics['name']}: found {lesion['found']} of {lesion['count']} aneurysms in {metrics['scan']['count']} scans"
    )
    if lesion["false_positives_per_scan"] is not None:
        summary += f", with {lesion['false_positives_per_scan']:.2f} false positives per scan"
    for title, value in (("pooled Dice", metrics["voxel"]["dice"]), ("scan-level ROC AUC", metrics["scan"]["auc"])):
        if value is not None:
            summary += f"; {title} {value:.3f}"
    return f"{summary}."


def describe_synthetic_data(synthetic_types: Sequence[str]) -> list[str]:
    """Return a sentence for each of the `synthetic_types` of `metrics.json`."""
    return [_SYNTHETIC_DATA_SENTENCES[synthetic_type] for synthetic_type in synthetic_types]


def _build_tables(set_metrics: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield a table for all scans, for each subset and for each site, each followed by its size classes."""
    first, *others = set_metrics
    columns = [_Column(metrics["name"], metrics) for metrics in set_metrics]
    columns += [_Column(f"{metrics['name']} minus {first['name']}", metrics["difference"], "+") for metrics in others]
    groups: list[tuple[str, tuple[str, ...]]] = [("All scans", ())]
    for title, key in (("Subset", "by_subset"), ("Site", "by_site")):
        groups += [
            (f"{title} {name}", (key, name))
            for name, metrics in first[key].items()
            if metrics["scan"]["count"] < first["scan"]["count"]
        ]
    for title, path in groups:
        yield _build_table(title, columns, path) | {"is_collapsed": False}
        for size, size_title in _SIZE_TITLES.items():
            yield _build_table(size_title, columns, (*path, "by_size", size)) | {"is_collapsed": True}


def _build_table(title: str, columns: Sequence[_Column], path: tuple[str, ...]) -> dict[str, Any]:
    sections = {}
    for section in _SECTIONS:
        section_metrics = [column.select(*path, *section.path) for column in columns]
        if any(metrics[key] is not None for metrics in section_metrics for key in section.rows.values()):
            sections[section.title] = {
                row_title: [
                    _format_cell(metrics, key, column.sign)
                    for column, metrics in zip(columns, section_metrics, strict=True)
                ]
                for row_title, key in section.rows.items()
            }
    return {
        "title": title,
        "lesion_count": columns[0].select(*path, "lesion")["count"],
        "column_titles": [column.title for column in columns],
        "sections": sections,
    }


def _format_cell(metrics: dict[str, Any], key: str, sign: str) -> tuple[str, str]:
    interval = metrics.get(f"{key}_ci95") or ()
    return _format_number(metrics[key], sign), " to ".join(_format_number(bound, sign) for bound in interval)


def _format_number(value: float | None, sign: str) -> str:
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return f"{value:{sign}d}"
    return f"{value:{sign}z.{3 if abs(value) < 10 else 1}f}"
