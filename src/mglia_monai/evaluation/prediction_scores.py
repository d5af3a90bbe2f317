"""The scores of one prediction's lesions and of its scan, from `findings.json` or from a probability map."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mglia_monai.evaluation.predictions import Prediction
from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import require_same_grid
from mglia_monai.io.reader import read_volume
from mglia_monai.records.candidates import Candidate, transfer_scores
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.utils.errors import InputError


class PredictionScores:
    """The scores of a prediction. Those of `findings.json` take precedence, as its candidates are on their scale.

    Args:
        prediction: the prediction.
        mask: its reoriented mask.
        ignored_mask: the voxels on the grid of `mask` that are excluded from scoring.

    Attributes:
        probability: the reoriented probability map, if there is one.
        subthreshold_candidates: the stored candidates, without their ignored voxels.

    Raises:
        InputError: if the probability map is invalid or on another grid.
    """

    def __init__(self, prediction: Prediction, mask: Volume, ignored_mask: Volume | None) -> None:
        self._ignored_mask = ignored_mask
        self._result = prediction.result
        self._findings = None if self._result is None else _decode_findings(self._result, mask)
        self.probability = None
        if prediction.probability_path is not None:
            self.probability = _read_probability(prediction.probability_path, mask)
        self.subthreshold_candidates = list(self._decode_candidates(mask))

    def score_lesions(self, lesions: Sequence[Lesion]) -> list[float] | None:
        """Return the score of each lesion that was derived from the mask, or None if the prediction has no scores."""
        if self._findings is not None:
            return [score or 0.0 for score in transfer_scores(self._findings, lesions)]
        if self.probability is not None:
            return [float(self.probability.voxels[lesion.array_index].max()) for lesion in lesions]
        return None

    def compute_scan_score(self, lesion_scores: Sequence[float]) -> float:
        """Return the scan's highest score outside the ignored voxels, given the result of `score_lesions`."""
        if self._result is not None and self._result.case_score is not None and self._ignored_mask is None:
            return self._result.case_score
        if self._findings is None and self.probability is not None:
            is_scored = True if self._ignored_mask is None else ~self._ignored_mask.voxels
            return float(np.max(self.probability.voxels, where=is_scored, initial=0))
        return max([*lesion_scores, *(candidate.score for candidate in self.subthreshold_candidates)], default=0.0)

    def _decode_candidates(self, mask: Volume) -> Iterator[Candidate]:
        for stored in [] if self._result is None else self._result.candidates:
            lesion = stored.to_candidate(mask.grid).lesion
            if self._ignored_mask is not None:
                lesion = Lesion(lesion.indices[~self._ignored_mask.voxels[lesion.array_index]], lesion.grid)
            if len(lesion.indices) and not mask.voxels[lesion.array_index].any():
                yield Candidate(lesion, stored.score)


def _decode_findings(result: FindingsFile, mask: Volume) -> list[Candidate] | None:
    """Return the components of `mask` with their stored scores, or None if no model scored them."""
    components = find_lesions(mask)
    scores = [score for score in result.score_lesions(components) if score is not None]
    if result.model["name"] is None or len(scores) < len(components):
        return None
    return [Candidate(lesion, score) for lesion, score in zip(components, scores, strict=True)]


def _read_probability(path: Path, mask: Volume) -> Volume:
    probability = read_volume(path).reorient()
    min_value = probability.voxels.min()
    max_value = probability.voxels.max()
    if not (min_value >= 0 and max_value <= 1):
        raise InputError(f"{path} has values from {min_value:g} to {max_value:g}; save probabilities from 0 to 1")
    require_same_grid(mask, probability)
    return probability
