"""The matching of one scan's predictions to its ground truth."""

from collections.abc import Sequence
from functools import cached_property

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.size_classes import classify_diameter, classify_lesion
from mglia_monai.metrics.matching import DICE_RULE, MatchRule
from mglia_monai.records.point_label import PointLabel


class Comparison[Label: Lesion | PointLabel]:
    """The true positives, false negatives and false positives of one scan.

    Args:
        ground_truth: the labeled lesions, on the grid of `predictions`, or the labeled points.
        predictions: the predicted lesions.
        rule: the definition of a true positive.

    Attributes:
        eligible_pairs: all pairs that `rule` allows, best first.
        ground_truth_matches: the best match of each detected lesion, by index into `ground_truth`.
        prediction_matches: the best match of each true positive, by index into `predictions`.
        false_positives: the indices of the unmatched predictions.
    """

    def __init__(
        self, ground_truth: Sequence[Label], predictions: Sequence[Lesion], rule: MatchRule = DICE_RULE
    ) -> None:
        self.ground_truth = list(ground_truth)
        self.predictions = list(predictions)
        self.rule = rule
        self.eligible_pairs = rule.find_pairs(ground_truth, predictions)
        matches_worst_first = rule.select_matches(self.eligible_pairs)[::-1]
        self.ground_truth_matches = {match.ground_truth_index: match for match in matches_worst_first}
        self.prediction_matches = {match.prediction_index: match for match in matches_worst_first}
        self.false_positives = [index for index in range(len(predictions)) if index not in self.prediction_matches]

    @cached_property
    def ground_truth_size_classes(self) -> list[str | None]:
        """The size class of each ground-truth lesion; None for a point without a diameter."""
        return [_classify_label(label) for label in self.ground_truth]

    def select_size_class(self, size_class: str | None) -> tuple[list[int], list[int]]:
        """Return the indices of the ground-truth lesions and of the predictions in `size_class`; all for None.

        A true positive has the size class of the lesion that it matches, and a false positive has its own.
        """
        ground_truth_indices = range(len(self.ground_truth))
        prediction_indices = range(len(self.predictions))
        if size_class is None:
            return list(ground_truth_indices), list(prediction_indices)
        return (
            [index for index in ground_truth_indices if self.ground_truth_size_classes[index] == size_class],
            [index for index in prediction_indices if self._classify_prediction(index) == size_class],
        )

    def _classify_prediction(self, index: int) -> str | None:
        if match := self.prediction_matches.get(index):
            return self.ground_truth_size_classes[match.ground_truth_index]
        return classify_lesion(self.predictions[index])


def get_diameter_mm(label: Lesion | PointLabel) -> float | None:
    """Return a lesion's maximum diameter, or a point's annotated diameter."""
    return label.max_diameter_mm if isinstance(label, Lesion) else label.diameter_mm


def _classify_label(label: Lesion | PointLabel) -> str | None:
    if isinstance(label, Lesion):
        return classify_lesion(label)
    return None if label.diameter_mm is None else classify_diameter(label.diameter_mm)
