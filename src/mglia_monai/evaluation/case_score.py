"""Scoring one prediction against one case's ground truth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from mglia_monai.data.case_labels import find_misplaced_label_error, read_case_label
from mglia_monai.evaluation.ground_truth import GroundTruthCase
from mglia_monai.evaluation.prediction_scores import PredictionScores
from mglia_monai.evaluation.predictions import Prediction
from mglia_monai.geometry.boxes import get_box_bounds, parse_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.size_classes import SIZE_CLASSES, classify_lesion
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import LabelMap, LabelValues, require_same_grid
from mglia_monai.metrics import ranking
from mglia_monai.metrics.agreement import collect_measurement_pairs
from mglia_monai.metrics.comparison import Comparison, get_diameter_mm
from mglia_monai.metrics.counts import Counts, compute_lesion_counts, compute_voxel_counts
from mglia_monai.metrics.froc import compute_froc_steps
from mglia_monai.metrics.matching import POINT_RULE
from mglia_monai.metrics.protocols import ScoringProtocol
from mglia_monai.records.candidates import SCORE_DECIMALS
from mglia_monai.records.point_label import PointLabel
from mglia_monai.utils.errors import InputError

SIZE_KEYS = (None, *SIZE_CLASSES)
"""None, which stands for all sizes, and the size classes."""

type BySize[T] = dict[str | None, T]

_DICE_DECIMALS = 4
_MEASUREMENT_DECIMALS = 2


@dataclass(frozen=True)
class VoxelHistograms:
    """The distribution of one scan's voxel probabilities, in the bins of `metrics.ranking`.

    Attributes:
        lesion_bin_indices: the bin of each labeled voxel.
        background: the histogram of the background, a sparse array of shape (1, BIN_COUNT).
        coarse_background: the coarsened histogram of the background.
    """

    lesion_bin_indices: BySize[np.ndarray]
    background: csr_array
    coarse_background: np.ndarray


@dataclass(frozen=True)
class CaseScore:
    """What the cohort's metrics and their confidence intervals need from one prediction.

    Attributes:
        case: the ground truth.
        prediction: the prediction.
        counts: the additive counts. The voxel counts are NaN for points.
        measurement_pairs: the result of `collect_measurement_pairs`.
        lesion_rows: the rows of `lesions.csv`, without the columns that describe the case.
        froc_steps: the result of `compute_froc_steps`; None if the predictions have no scores.
        scan_score: the score of the scan as a whole; None likewise.
        histograms: None for points, and without a probability map.
        label_values: the values in the label file; None for points.
        mask_values: the values in the prediction's mask file.
    """

    case: GroundTruthCase
    prediction: Prediction
    counts: BySize[Counts]
    measurement_pairs: BySize[dict[str, np.ndarray]]
    lesion_rows: list[dict[str, Any]]
    froc_steps: BySize[np.ndarray] | None
    scan_score: float | None
    histograms: VoxelHistograms | None
    label_values: LabelValues | None
    mask_values: LabelValues


def score_case(
    case: GroundTruthCase,
    prediction: Prediction,
    protocol: ScoringProtocol,
    pred_values: Sequence[int] | None = None,
    scan: Volume | None = None,
) -> CaseScore:
    """Score `prediction` against the label or the points of `case`.

    Args:
        case: the ground truth. Voxels that its label marks as ignored are excluded.
        prediction: the prediction for its scan.
        protocol: the rules for a label. Points have one rule.
        pred_values: the values of the prediction's mask that mean aneurysm.
        scan: the case's scan, against which the label is validated.

    Raises:
        InputError: if a file is invalid, the grids differ, or the ground truth cannot belong to the scan.
    """
    mask_file = prediction.read_mask(pred_values)
    mask = mask_file.aneurysm_mask.reorient()
    label = None if "points" in case else _read_label(case, mask, scan)
    ignored_mask = None if label is None else label.ignored_mask
    scores = PredictionScores(prediction, mask, ignored_mask)

    comparison: Comparison[Any]
    histograms = None
    if label is None:
        _require_points_inside(case["points"], mask.grid)
        comparison = Comparison(case["points"], find_lesions(mask), POINT_RULE)
        undefined_counts = dict.fromkeys(compute_voxel_counts(Comparison([], [])), np.nan)
        voxel_counts = dict.fromkeys(SIZE_KEYS, undefined_counts)
    else:
        if ignored_mask is not None:
            mask = Volume(mask.voxels & ~ignored_mask.voxels, mask.affine)
        labeled_components, labeled_lesions = protocol.extract_lesions(Volume(label.aneurysm_mask.voxels, mask.affine))
        predicted_components, predicted_lesions = protocol.extract_lesions(mask)
        voxel_comparison = Comparison(labeled_components, predicted_components)
        comparison = Comparison(labeled_lesions, predicted_lesions, protocol.rule)
        voxel_counts = {
            size: compute_voxel_counts(voxel_comparison, size, protocol.assumed_spacing_mm) for size in SIZE_KEYS
        }
        if scores.probability is not None:
            histograms = _compute_histograms(scores.probability, voxel_comparison, ignored_mask)

    has_unlocalized_lesion = case.get("has_unlocalized_lesion", False)
    is_skipped = [_is_in_skipped_region(lesion, prediction, mask.grid) for lesion in comparison.ground_truth]
    counts = {
        size: voxel_counts[size]
        | compute_lesion_counts(comparison, size, has_unlocalized_lesion)
        | {"in_skipped_regions": float(sum(is_skipped[index] for index in comparison.select_size_class(size)[0]))}
        for size in SIZE_KEYS
    }
    lesion_scores = scores.score_lesions(comparison.predictions)
    return CaseScore(
        case=case,
        prediction=prediction,
        counts=counts,
        measurement_pairs={size: collect_measurement_pairs(comparison, size) for size in SIZE_KEYS},
        lesion_rows=list(_make_lesion_rows(comparison, lesion_scores, is_skipped, has_unlocalized_lesion)),
        froc_steps=None if lesion_scores is None else _compute_steps_with_candidates(comparison, lesion_scores, scores),
        scan_score=None if lesion_scores is None else scores.compute_scan_score(lesion_scores),
        histograms=histograms,
        label_values=None if label is None else label.values,
        mask_values=mask_file.values,
    )


def _read_label(case: GroundTruthCase, mask: Volume, scan: Volume | None) -> LabelMap:
    if scan is None:
        return read_case_label(case, mask)
    label = read_case_label(case, scan)
    require_same_grid(label.classes, mask)
    if error := find_misplaced_label_error(scan.reorient(), label):
        raise InputError(error)
    return label


def _require_points_inside(points: Sequence[PointLabel], grid: Grid) -> None:
    if outside := [str(point.position_mm) for point in points if not grid.contains_points(point.position_mm)]:
        raise InputError(
            f"these points are outside the scan: {', '.join(outside)}; `r`, `a` and `s` must be RAS millimeters, "
            "so negate the first two of DICOM's or ITK's LPS coordinates"
        )


def _compute_histograms(
    probability: Volume, comparison: Comparison[Lesion], ignored_mask: Volume | None
) -> VoxelHistograms:
    bin_indices = [
        ranking.compute_bin_indices(probability.voxels[lesion.array_index]) for lesion in comparison.ground_truth
    ]
    lesion_bin_indices = {
        size: np.concatenate(
            [np.zeros(0, np.int32), *(bin_indices[index] for index in comparison.select_size_class(size)[0])]
        )
        for size in SIZE_KEYS
    }
    scored_probabilities = probability.voxels if ignored_mask is None else probability.voxels[~ignored_mask.voxels]
    background = ranking.compute_histogram(scored_probabilities)
    np.subtract.at(background, lesion_bin_indices[None], 1)
    return VoxelHistograms(lesion_bin_indices, csr_array(background[None]), ranking.coarsen_histogram(background))


def _compute_steps_with_candidates(
    comparison: Comparison[Any], lesion_scores: list[float], scores: PredictionScores
) -> BySize[np.ndarray]:
    """Extend the FROC curve through the sub-threshold candidates, which a lower threshold would report."""
    lesions = comparison.predictions + [candidate.lesion for candidate in scores.subthreshold_candidates]
    all_scores = lesion_scores + [candidate.score for candidate in scores.subthreshold_candidates]
    return compute_froc_steps(Comparison(comparison.ground_truth, lesions, comparison.rule), all_scores)


def _is_in_skipped_region(label: Lesion | PointLabel, prediction: Prediction, grid: Grid) -> bool:
    """Return whether any voxel of `label` is outside the regions that inference covered."""
    if prediction.result is None or prediction.result.scan.searched_boxes is None:
        return False
    indices = label.indices if isinstance(label, Lesion) else np.rint(grid.world_to_voxel([label.position_mm]))
    is_covered = np.zeros(len(indices), bool)
    for box in map(parse_box, prediction.result.scan.searched_boxes.split()):
        start, stop = get_box_bounds(box)
        is_covered |= ((indices >= start) & (indices < stop)).all(1)
    return not is_covered.all()


def _make_lesion_rows(
    comparison: Comparison[Any], scores: list[float] | None, is_skipped: list[bool], has_unlocalized_lesion: bool
) -> Iterator[dict[str, Any]]:
    def get_score(prediction_index: int) -> float | None:
        return None if scores is None else round(scores[prediction_index], SCORE_DECIMALS)

    for index, label in enumerate(comparison.ground_truth):
        row = _describe_geometry(label) | {
            "outcome": "missed",
            "size": comparison.ground_truth_size_classes[index],
            "in_skipped_region": is_skipped[index],
        }
        if match := comparison.ground_truth_matches.get(index):
            prediction = comparison.predictions[match.prediction_index]
            row |= {
                "outcome": "found",
                "dice": None if match.dice is None else round(match.dice, _DICE_DECIMALS),
                "score": get_score(match.prediction_index),
                "predicted_max_diameter_mm": round(prediction.max_diameter_mm, _MEASUREMENT_DECIMALS),
                "predicted_volume_mm3": round(prediction.volume_mm3, _MEASUREMENT_DECIMALS),
            }
        yield row
    for index in comparison.false_positives:
        yield _describe_geometry(comparison.predictions[index]) | {
            "outcome": "not scored" if has_unlocalized_lesion else "false positive",
            "size": classify_lesion(comparison.predictions[index]),
            "score": get_score(index),
        }


def _describe_geometry(label: Lesion | PointLabel) -> dict[str, Any]:
    center_mm = label.center_mm if isinstance(label, Lesion) else label.position_mm
    values = {
        "max_diameter_mm": get_diameter_mm(label),
        "volume_mm3": label.volume_mm3 if isinstance(label, Lesion) else None,
        **{f"center_{axis}_mm": coordinate for axis, coordinate in zip("ras", center_mm, strict=True)},
    }
    return {column: round(float(value), _MEASUREMENT_DECIMALS) for column, value in values.items() if value is not None}
