"""Scored lesions: in memory, and as the `candidates` of `findings.json`."""

import base64
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from mglia_monai.geometry.boxes import format_box, get_box_bounds, make_box, parse_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import Lesion
from mglia_monai.records.json_values import parse_number, parse_text, parse_vector

MAX_CANDIDATE_COUNT = 50
SCORE_DECIMALS = 6


class Candidate(NamedTuple):
    """A connected component of the network's output.

    Attributes:
        lesion: its voxels.
        score: its maximum probability.
    """

    lesion: Lesion
    score: float

    def is_reported(self, threshold: float, min_volume_mm3: float) -> bool:
        """Return whether the candidate is a finding at this operating point."""
        return self.score > threshold and self.lesion.volume_mm3 >= min_volume_mm3

    def reorient(self, grid: Grid) -> Self:
        """Return the candidate on `grid`, which has the same voxels as its own grid in another axis order."""
        indices = grid.world_to_voxel(self.lesion.grid.voxel_to_world(self.lesion.indices))
        return self._replace(lesion=Lesion(np.rint(indices).astype(int), grid))


@dataclass(frozen=True, kw_only=True)
class StoredCandidate:
    """A sub-threshold candidate as `findings.json` stores it.

    Attributes:
        score: the maximum probability.
        center_ras_mm: the centroid.
        max_diameter_mm: defined as for a finding.
        volume_mm3: the volume of its voxels.
        bounding_box: the voxel ranges on the scan's reoriented grid, as `format_box` writes them.
        packed_voxels: one bit per voxel of `bounding_box`, in C order.
    """

    score: float
    center_ras_mm: tuple[float, ...]
    max_diameter_mm: float
    volume_mm3: float
    bounding_box: str
    packed_voxels: bytes = field(repr=False)

    @classmethod
    def from_candidate(cls, candidate: Candidate) -> Self:
        """Encode a candidate whose lesion is on the scan's reoriented grid."""
        lesion = candidate.lesion
        return cls(
            score=round(candidate.score, SCORE_DECIMALS),
            center_ras_mm=tuple(lesion.center_mm.round(2).tolist()),
            max_diameter_mm=round(lesion.max_diameter_mm, 2),
            volume_mm3=round(lesion.volume_mm3, 2),
            bounding_box=format_box(make_box(lesion.indices.min(0), lesion.indices.max(0) + 1)),
            packed_voxels=np.packbits(lesion.to_mask().voxels[1:-1, 1:-1, 1:-1]).tobytes(),
        )

    def to_candidate(self, grid: Grid) -> Candidate:
        """Decode the candidate's voxels. `grid` is the scan's reoriented grid."""
        start, stop = get_box_bounds(parse_box(self.bounding_box))
        bits = np.unpackbits(np.frombuffer(self.packed_voxels, np.uint8), count=np.prod(stop - start))
        return Candidate(Lesion(start + np.argwhere(bits.reshape(stop - start)), grid), self.score)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Parse an entry of `candidates`."""
        start, stop = get_box_bounds(parse_box(parse_text(content["box"])))
        packed_voxels = base64.b64decode(content["voxels"], validate=True)
        if len(packed_voxels) != math.ceil(np.prod(stop - start, dtype=float) / 8):
            raise ValueError(f"`voxels` does not have one bit for each voxel of the box {content['box']}")
        return cls(
            score=parse_number(content["score"]),
            center_ras_mm=parse_vector(content["center_ras_mm"]),
            max_diameter_mm=parse_number(content["max_diameter_mm"]),
            volume_mm3=parse_number(content["volume_mm3"]),
            bounding_box=content["box"],
            packed_voxels=packed_voxels,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `candidates`."""
        return {
            "score": self.score,
            "center_ras_mm": list(self.center_ras_mm),
            "max_diameter_mm": self.max_diameter_mm,
            "volume_mm3": self.volume_mm3,
            "box": self.bounding_box,
            "voxels": base64.b64encode(self.packed_voxels).decode(),
        }


def encode_candidates(candidates: Iterable[Candidate], grid: Grid) -> list[StoredCandidate]:
    """Encode the `MAX_CANDIDATE_COUNT` highest-scoring candidates, by descending score, on the reoriented `grid`."""
    ranked = sorted(candidates, key=lambda candidate: (-candidate.score, -candidate.lesion.volume_mm3))
    return [StoredCandidate.from_candidate(candidate.reorient(grid)) for candidate in ranked[:MAX_CANDIDATE_COUNT]]


def transfer_scores(candidates: Iterable[Candidate], lesions: Iterable[Lesion]) -> list[float | None]:
    """Return for each lesion the highest score of the candidates that share a voxel with it, or None if none does.

    All lesions must be on one grid, and the candidates must not overlap each other.
    """
    voxel_scores: dict[int, float] = {}
    for candidate in candidates:
        voxel_scores |= dict.fromkeys(_list_flat_indices(candidate.lesion), round(candidate.score, SCORE_DECIMALS))
    return [
        max((voxel_scores[index] for index in _list_flat_indices(lesion) if index in voxel_scores), default=None)
        for lesion in lesions
    ]


def _list_flat_indices(lesion: Lesion) -> list[int]:
    return list(np.ravel_multi_index(lesion.array_index, lesion.grid.shape).tolist())
