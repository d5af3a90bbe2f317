"""Evaluation of one or more prediction sets on a cohort."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.utils import ensure_tuple

from mglia_monai.data.patients import has_patient_ids
from mglia_monai.data.selection import Names, parse_names, parse_path
from mglia_monai.evaluation.case_score import CaseScore
from mglia_monai.evaluation.cohort_scorer import CohortScorer
from mglia_monai.evaluation.estimates import RESAMPLE_COUNT, estimate_cohort, subtract_estimates, summarize_estimates
from mglia_monai.evaluation.ground_truth import list_ground_truth
from mglia_monai.evaluation.outputs import PAGE_FILE, require_replaceable_outputs, write_outputs
from mglia_monai.evaluation.predictions import open_prediction_sets
from mglia_monai.metrics.protocols import POINT_PROTOCOL_DESCRIPTION, get_protocol
from mglia_monai.records.case import Case
from mglia_monai.reports.metrics_page import describe_synthetic_data, format_summary
from mglia_monai.utils.errors import InputError

FORMAT_VERSION = 1

logger = logging.getLogger(__name__)


def evaluate_cohort(
    prediction_directories: str | Path | Sequence[str | Path],
    truth: str | Path,
    output_directory: str | Path,
    subset: Names = None,
    exclude: Names = None,
    label_values: Sequence[int] | None = None,
    pred_values: Sequence[int] | None = None,
    protocol: str = "default",
) -> dict[str, Any]:
    """Score each prediction set on the same cases, and write `metrics.json`, `lesions.csv` and `metrics.html`.

    Args:
        prediction_directories: result directories, or other tools' directories of masks.
        truth: a directory of labels, a dataset, a reviewed result directory or a point table.
        output_directory: the directory for the three files.
        subset: the subsets of `truth` to score; by default its test subsets, or all if it has none.
        exclude: the cases to exclude.
        label_values: the label values that mean aneurysm.
        pred_values: the values of the predicted masks that mean aneurysm.
        protocol: the name of the scoring protocol.

    Returns:
        The content of `metrics.json`. Its top level has the metrics of the first prediction set. The others are under
        `compared`, each with its `difference` from the first.

    Raises:
        InputError: if an argument or any case is invalid. Nothing is written then.
    """
    scoring_protocol = get_protocol(protocol)
    output_path = parse_path(output_directory)
    require_replaceable_outputs(output_path)
    cases = list_ground_truth(truth, subset, exclude, label_values)
    protocol_info = {"name": protocol, "description": scoring_protocol.description}
    if "points" in cases[0]:
        if protocol != "default":
            raise InputError(f"--protocol {protocol} needs masks, and {truth} is a point table; remove the option")
        protocol_info = {"name": "points", "description": POINT_PROTOCOL_DESCRIPTION}
    resampling_unit = "patients" if has_patient_ids(list(cases)) else "scans"

    prediction_sets = open_prediction_sets(ensure_tuple(prediction_directories))
    scorer = CohortScorer(prediction_sets, scoring_protocol, pred_values)
    scores = scorer.score_cases(cases, parse_names(exclude))
    scored_cases = [score.case for score in scores[prediction_sets[0].name]]
    synthetic_types = _list_synthetic_types(scored_cases)
    first_metrics, *other_metrics = _summarize_prediction_sets(scores)
    metrics = {
        "format_version": FORMAT_VERSION,
        "protocol": protocol_info,
        "intervals": {"resamples": RESAMPLE_COUNT, "over": resampling_unit},
        "simulated": bool(synthetic_types),
        "synthetic_types": synthetic_types,
        "left_out": {"trained_on": scorer.training_case_names, "excluded": parse_names(exclude)},
        "used_in_validation": scorer.validation_case_names,
        **first_metrics,
        "compared": other_metrics,
    }
    write_outputs(output_path, metrics, scores)
    for set_metrics in (first_metrics, *other_metrics):
        logger.info("%s", format_summary(set_metrics))
    for sentence in describe_synthetic_data(synthetic_types):
        logger.info("%s", sentence)
    logger.info("The tables and curves are in %s.", output_path / PAGE_FILE)
    return metrics


def _summarize_prediction_sets(scores: dict[str, list[CaseScore]]) -> list[dict[str, Any]]:
    summaries = []
    baseline = None
    for name, case_scores in scores.items():
        estimates = estimate_cohort(case_scores)
        summary = {"name": name, "models": _list_models(case_scores), **summarize_estimates(estimates)}
        if baseline is None:
            baseline = estimates
        else:
            summary["difference"] = summarize_estimates(subtract_estimates(estimates, baseline))
        summaries.append(summary)
    return summaries


def _list_models(scores: Sequence[CaseScore]) -> list[dict[str, Any]]:
    """Return each distinct combination of weights and threshold."""
    models = []
    for score in scores:
        result = score.prediction.result
        if result and result.model["name"] and (model := {**result.model, "threshold": result.threshold}) not in models:
            models.append(model)
    return models


def _list_synthetic_types(cases: Sequence[Case]) -> list[str]:
    values = {case.get("simulated") for case in cases}
    return sorted(value if isinstance(value, str) else "simulated" for value in values if value)
