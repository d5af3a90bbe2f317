"""The rules that match predictions to ground-truth lesions or points."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.records.point_label import PointLabel

MIN_DICE = 0.1
MAX_POINT_DISTANCE_MM = 2.0

_DISTANCE_DECIMALS = 6


class Match(NamedTuple):
    """A ground-truth lesion or point, and a prediction that detects it. `dice` is None for a point."""

    ground_truth_index: int
    prediction_index: int
    dice: float | None


@dataclass(frozen=True)
class MatchRule:
    """A definition of a true positive.

    Attributes:
        find_pairs: returns every eligible pair of a ground-truth lesion and a prediction, best first.
        is_one_to_one: whether a lesion or a prediction can be in only one match.
    """

    find_pairs: Callable[[Sequence[Any], Sequence[Lesion]], list[Match]]
    is_one_to_one: bool = True

    def select_matches(self, pairs: Iterable[Match]) -> list[Match]:
        """Return the matches among `pairs`, which are ordered best first, by greedy assignment."""
        if not self.is_one_to_one:
            return list(pairs)
        matches = []
        matched_ground_truth = set()
        matched_predictions = set()
        for pair in pairs:
            if pair.ground_truth_index not in matched_ground_truth and pair.prediction_index not in matched_predictions:
                matches.append(pair)
                matched_ground_truth.add(pair.ground_truth_index)
                matched_predictions.add(pair.prediction_index)
        return matches


def count_overlap_voxels(ground_truth: Sequence[Lesion], predictions: Sequence[Lesion]) -> np.ndarray:
    """Return the intersection sizes, (len(ground_truth), len(predictions)), of lesions on one grid."""
    if not ground_truth or not predictions:
        return np.zeros((len(ground_truth), len(predictions)), int)
    lesions = [*ground_truth, *predictions]
    flat_indices = np.concatenate([np.ravel_multi_index(lesion.array_index, lesion.grid.shape) for lesion in lesions])
    voxel_ids = np.unique(flat_indices, return_inverse=True)[1]
    lesion_ids = np.repeat(np.arange(len(lesions)), _count_voxels(lesions))
    incidence = csr_array((np.ones(len(voxel_ids), int), (lesion_ids, voxel_ids)))
    return (incidence[: len(ground_truth)] @ incidence[len(ground_truth) :].T).toarray()


def find_pairs_by_dice(ground_truth: Sequence[Lesion], predictions: Sequence[Lesion]) -> list[Match]:
    """Return the pairs whose Dice is at least `MIN_DICE`, by descending Dice."""
    dice = _compute_pairwise_dice(ground_truth, predictions)
    return _sort_pairs_by_dice(dice >= MIN_DICE, dice)


def find_pairs_by_centroid(ground_truth: Sequence[Lesion], predictions: Sequence[Lesion]) -> list[Match]:
    """Return the pairs whose equal-volume spheres overlap in voxel space (GLIA-Net's rule), by descending Dice."""
    if not ground_truth or not predictions:
        return []
    distances = cdist(_compute_centroids(ground_truth), _compute_centroids(predictions))
    radius_sums = np.add.outer(_compute_sphere_radii(ground_truth), _compute_sphere_radii(predictions))
    return _sort_pairs_by_dice(distances < radius_sums, _compute_pairwise_dice(ground_truth, predictions))


def find_pairs_by_distance(points: Sequence[PointLabel], predictions: Sequence[Lesion]) -> list[Match]:
    """Return the pairs whose prediction is within `MAX_POINT_DISTANCE_MM` of the point, by ascending distance.

    The distance to the prediction's centroid breaks ties, such as those between points inside one prediction.
    """
    ranked_pairs = []
    for point_index, point in enumerate(points):
        for prediction_index, prediction in enumerate(predictions):
            distance_mm = round(compute_point_distance_mm(point, prediction), _DISTANCE_DECIMALS)
            if distance_mm <= MAX_POINT_DISTANCE_MM:
                centroid_distance_mm = float(np.linalg.norm(prediction.center_mm - point.position_mm))
                ranked_pairs.append((distance_mm, centroid_distance_mm, Match(point_index, prediction_index, None)))
    return [pair for _, _, pair in sorted(ranked_pairs)]


def compute_point_distance_mm(point: PointLabel, lesion: Lesion) -> float:
    """Return the distance from `point` to the nearest voxel face of `lesion`, or 0 if the lesion contains it."""
    offsets_voxels = lesion.grid.world_to_voxel(point.position_mm) - lesion.indices
    gaps_mm = (offsets_voxels - offsets_voxels.clip(-0.5, 0.5)) @ lesion.grid.affine[:3, :3].T
    return float(np.linalg.norm(gaps_mm, axis=1).min())


DICE_RULE = MatchRule(find_pairs_by_dice)
CENTROID_RULE = MatchRule(find_pairs_by_centroid, is_one_to_one=False)
POINT_RULE = MatchRule(find_pairs_by_distance)


def _count_voxels(lesions: Sequence[Lesion]) -> np.ndarray:
    return np.array([len(lesion.indices) for lesion in lesions], int)


def _compute_centroids(lesions: Sequence[Lesion]) -> np.ndarray:
    return np.array([lesion.indices.mean(0) for lesion in lesions])


def _compute_sphere_radii(lesions: Sequence[Lesion]) -> np.ndarray:
    return np.cbrt(3 * _count_voxels(lesions) / (4 * np.pi))


def _compute_pairwise_dice(ground_truth: Sequence[Lesion], predictions: Sequence[Lesion]) -> np.ndarray:
    size_sums = np.add.outer(_count_voxels(ground_truth), _count_voxels(predictions))
    return 2 * count_overlap_voxels(ground_truth, predictions) / size_sums


def _sort_pairs_by_dice(is_eligible: np.ndarray, dice: np.ndarray) -> list[Match]:
    index_pairs = sorted(np.argwhere(is_eligible).tolist(), key=lambda index_pair: -dice[*index_pair])
    return [Match(row, column, float(dice[row, column])) for row, column in index_pairs]
