"""Postprocessing: from probabilities to scored candidates and a mask."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import find_lesions, rasterize_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.candidates import Candidate
from mglia_monai.utils.errors import InputError

MIN_CANDIDATE_SCORE = 0.1

_DEFAULT_CONTOUR_FRACTION = 0.5


class LesionMask(Transform):
    """Convert probabilities to a uint8 mask of the candidates that pass `threshold` and `min_volume_mm3`.

    Args:
        threshold: a candidate's score, which is its maximum probability, must exceed it.
        min_volume_mm3: the minimum volume of a candidate.
        outline: a candidate's contour lies at this fraction of its score, so that `threshold` selects lesions and
            does not change their sizes. With None or False, the contour lies at `threshold`.

    Raises:
        InputError: if `threshold` or `outline` is not between 0 and 1.
    """

    def __init__(self, threshold: float = 0.5, min_volume_mm3: float = 0.0, outline: float | None = None) -> None:
        for name, value in (("threshold", threshold), ("outline", outline or _DEFAULT_CONTOUR_FRACTION)):
            if not isinstance(value, int | float) or not 0 < value < 1:
                raise InputError(f"{name} must lie between 0 and 1; got {value}")
        self.threshold = threshold
        self.min_volume_mm3 = min_volume_mm3
        self.contour_fraction = outline or None

    def __call__(self, data: MetaTensor) -> MetaTensor:
        probability = Volume.from_tensor(data)
        return self.rasterize_candidates(self.find_candidates(probability), probability.grid).as_tensor(data.ndim)

    def find_candidates(self, probability: Volume) -> list[Candidate]:
        """Return the candidates whose score exceeds `MIN_CANDIDATE_SCORE`, or `threshold` if that is lower."""
        min_score = min(MIN_CANDIDATE_SCORE, self.threshold)
        contour_fraction = self.contour_fraction or _DEFAULT_CONTOUR_FRACTION
        lesions = []
        for region in find_lesions(probability, threshold=contour_fraction * min_score):
            values = probability.voxels[region.array_index]
            if (score := values.max()) > min_score:
                is_contour_at_threshold = self.contour_fraction is None and score > self.threshold
                contour_level = self.threshold if is_contour_at_threshold else contour_fraction * score
                lesions += region.split_components(values > contour_level)
        candidates = (Candidate(lesion, float(probability.voxels[lesion.array_index].max())) for lesion in lesions)
        return [candidate for candidate in candidates if candidate.score > min_score]

    def rasterize_candidates(self, candidates: list[Candidate], grid: Grid) -> Volume:
        """Return the uint8 mask, on `grid`, of the `candidates` that are reported."""
        mask = Volume.zeros(grid, np.uint8)
        reported = (candidate for candidate in candidates if candidate.is_reported(self.threshold, self.min_volume_mm3))
        rasterize_lesions((candidate.lesion for candidate in reported), mask.voxels)
        return mask

    def select_subthreshold(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return the `candidates` that only `threshold` excludes from the mask."""
        return [
            candidate
            for candidate in candidates
            if candidate.score <= self.threshold and candidate.is_reported(0, self.min_volume_mm3)
        ]


class LesionMaskd(MapTransform):
    """Dictionary form of `LesionMask`, which describes the arguments other than `keys`.

    For each key it adds `<key>_probability` (the input), `<key>_candidates` (every `Candidate`, with its score) and
    `<key>_subthreshold` (those that only `threshold` excludes from the mask).
    """

    def __init__(
        self, keys: KeysCollection, threshold: float = 0.5, min_volume_mm3: float = 0.0, outline: float | None = None
    ) -> None:
        super().__init__(keys)
        self.transform = LesionMask(threshold, min_volume_mm3, outline)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            probability = Volume.from_tensor(data[key])
            candidates = self.transform.find_candidates(probability)
            result[key] = self.transform.rasterize_candidates(candidates, probability.grid).as_tensor(data[key].ndim)
            result[f"{key}_probability"] = data[key]
            result[f"{key}_candidates"] = candidates
            result[f"{key}_subthreshold"] = self.transform.select_subthreshold(candidates)
        return result
