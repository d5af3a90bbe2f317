"""The result for one scan, as the data that the writers need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import nibabel as nib
import numpy as np

from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.global_to_local import ARTERY_VALUE
from mglia_monai.io.scan import Scan
from mglia_monai.io.writer import to_nifti
from mglia_monai.morphometry.measurements import measure_sac
from mglia_monai.morphometry.parent_vessel import LesionSurfaces, ParentVessel
from mglia_monai.morphometry.sac import Sac
from mglia_monai.records.candidates import SCORE_DECIMALS, Candidate, encode_candidates, transfer_scores
from mglia_monai.records.case import Case
from mglia_monai.records.findings import Finding
from mglia_monai.records.findings_file import FindingsFile, ModelInfo, Provenance, ScanInfo, get_model_info
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.transforms.lesion_mask import MIN_CANDIDATE_SCORE
from mglia_monai.utils.errors import InputError

MAX_FINDING_COUNT = 500
"""Bounds the time to measure a mask. A mask with more lesions is noise or another structure."""
MAX_MESH_COUNT = 20
"""The number of findings whose surface meshes are kept in memory and written."""

_NIFTI_DESCRIPTION_BYTES = 79


@dataclass(frozen=True, kw_only=True, eq=False)
class CaseResult(FindingsFile):
    """The content of `findings.json`, with the images and meshes that it describes.

    Attributes:
        mask: uint8, 0 or 1, on the scan's grid.
        probability: float32 on the scan's grid; None if the model did not make the mask.
        vessels: uint8 on the scan's grid: 0 background, 1 artery or finding, 2 vein; None unless requested.
        source: where the scan was read from.
        image: the scan in HU, reoriented to RAS.
        lesions: the voxels of each finding, on the grid of `image`.
        surfaces: the meshes of the first `MAX_MESH_COUNT` findings.
    """

    mask: nib.Nifti1Image = field(repr=False)
    probability: nib.Nifti1Image | None = field(default=None, repr=False)
    vessels: nib.Nifti1Image | None = field(default=None, repr=False)
    source: Case = field(repr=False)
    image: Volume = field(repr=False)
    lesions: list[Lesion] = field(repr=False)
    surfaces: list[LesionSurfaces] = field(repr=False)

    # Results compare by identity, because the inherited comparison would ignore the images.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def from_prediction(
        cls,
        source: Case,
        prediction: Mapping[str, Any],
        metadata: Mapping[str, Any],
        provenance: Provenance,
        threshold: float | None,
    ) -> Self:
        """Measure the model's mask.

        Args:
            source: the case.
            prediction: the output of postprocessing: `image`, and the keys that `LesionMaskd` writes for `pred`.
            metadata: the bundle's metadata.
            provenance: the hashes of the input and the settings.
            threshold: the threshold that postprocessing applied.

        Raises:
            InputError: if the mask has more than `MAX_FINDING_COUNT` lesions.
        """
        scan = Scan.from_tensor(prediction["image"])
        probability = Volume.from_tensor(prediction["pred_probability"])
        grid = scan.reorient().grid
        fingerprint = scan.compute_fingerprint()
        known_fingerprints = metadata.get("fingerprints", {})
        description = FindingsFile(
            case=source["case"],
            model=get_model_info(metadata),
            scan=ScanInfo(
                fingerprint=fingerprint,
                searched_boxes=prediction["pred_probability"].meta.get("searched"),
                is_training_scan=fingerprint in known_fingerprints.get("training", []),
                is_validation_scan=fingerprint in known_fingerprints.get("validation", []),
            ),
            provenance=provenance,
            mask_origin=MaskOrigin.MODEL,
            threshold=threshold,
            candidates=encode_candidates(prediction["pred_subthreshold"], grid),
        )
        candidates = [candidate.reorient(grid) for candidate in prediction["pred_candidates"]]
        result = cls.from_mask(source, scan, Volume.from_tensor(prediction["pred"]), description, candidates)
        return replace(
            result,
            probability=_create_image(probability, scan, result.model),
            case_score=_compute_case_score(result, probability),
        )

    @classmethod
    def from_mask(
        cls, source: Case, scan: Scan, mask: Volume, description: FindingsFile, scored_lesions: Sequence[Candidate] = ()
    ) -> Self:
        """Measure each lesion of a mask.

        Args:
            source: the case.
            scan: the validated scan, in its storage order.
            mask: uint8, 0 or 1, on the grid of `scan`.
            description: the values that neither `scan` nor `mask` determines, such as the model.
            scored_lesions: on the reoriented grid. A finding takes the highest score of those that it overlaps.

        Raises:
            InputError: if `mask` has more than `MAX_FINDING_COUNT` lesions.
        """
        image = scan.reorient()
        ranked_lesions = _rank_lesions(mask.reorient(), scored_lesions)
        findings = []
        surfaces: list[LesionSurfaces] = []
        for lesion, score in ranked_lesions:
            parent = ParentVessel.from_sac(Sac.from_lesion(lesion, image), image)
            findings.append(Finding(score=score, **vars(measure_sac(parent, image))))
            if len(surfaces) < MAX_MESH_COUNT:
                surfaces.append(LesionSurfaces(lesion, parent.sac.mesh, parent.mesh))
        description = replace(
            description,
            case=source["case"],
            scan=replace(description.scan, series=scan.diagnostics.series, is_forced=scan.diagnostics.forced),
            warnings=[*scan.diagnostics.warnings, *_list_finding_warnings(findings)],
            findings=findings,
        )
        return cls(
            **{entry.name: getattr(description, entry.name) for entry in fields(FindingsFile)},
            mask=_create_image(mask, scan, description.model),
            source=source,
            image=image,
            lesions=[lesion for lesion, _ in ranked_lesions],
            surfaces=surfaces,
        )

    def add_vessels(self, vessel_map: Volume) -> Self:
        """Return a copy with `vessels`.

        Args:
            vessel_map: uint8 on the grid of `mask`. The findings' voxels are set to `ARTERY_VALUE` in place.
        """
        reoriented_voxels = vessel_map.reorient().voxels
        for lesion in self.lesions:
            reoriented_voxels[lesion.array_index] = ARTERY_VALUE
        vessels = nib.Nifti1Image(vessel_map.voxels, self.mask.affine, self.mask.header)
        vessels.header["descrip"] = b"0 background, 1 artery, 2 vein"
        return replace(self, vessels=vessels)

    def add_warning(self, warning: str) -> Self:
        """Return a copy with one more warning."""
        return replace(self, warnings=[*self.warnings, warning])

    def format_summary(self) -> str:
        """Return one line for the terminal."""
        name = f"{self.case}, {self.scan.series}" if self.scan.series else self.case
        count = len(self.findings)
        line = f"{name}: 1 finding" if count == 1 else f"{name}: {count or 'no'} findings"
        if self.findings:
            line += f", the first {self.findings[0].max_diameter_mm:.1f} mm"
            if self.findings[0].score is not None:
                line += f" (score {self.findings[0].score:.2f})"
        return " ".join([f"{line}.", *self.warnings])


def _rank_lesions(mask: Volume, scored_lesions: Sequence[Candidate]) -> list[tuple[Lesion, float | None]]:
    """Return the lesions of `mask` with their scores: unscored ones first, then by descending score and volume."""
    lesions = find_lesions(mask)
    if len(lesions) > MAX_FINDING_COUNT:
        raise InputError(
            f"the mask has {len(lesions)} separate lesions, and the limit is {MAX_FINDING_COUNT}; "
            "remove the noise from it, or segment with a higher --threshold"
        )
    pairs = zip(lesions, transfer_scores(scored_lesions, lesions), strict=True)
    return sorted(pairs, key=lambda pair: (-(np.inf if pair[1] is None else pair[1]), -len(pair[0].indices)))


def _list_finding_warnings(findings: Sequence[Finding]) -> list[str]:
    warnings = []
    if numbers := ", ".join(str(number) for number, finding in enumerate(findings, 1) if finding.cut_by_edge):
        warnings.append(f"A finding that the field of view truncates may be larger than measured: finding {numbers}.")
    if len(findings) > MAX_MESH_COUNT:
        warnings.append(f"Of the {len(findings)} findings, only the first {MAX_MESH_COUNT} have meshes.")
    return warnings


def _compute_case_score(result: FindingsFile, probability: Volume) -> float:
    """Return the highest score of the findings and candidates, or else the maximum probability below their range."""
    scores = [finding.score or 0.0 for finding in result.findings]
    scores += [candidate.score for candidate in result.candidates]
    if scores:
        return max(scores)
    # A higher probability belongs to a component below `min_volume_mm3`, which must not outrank a candidate.
    upper_bound = min(MIN_CANDIDATE_SCORE, result.threshold or MIN_CANDIDATE_SCORE)
    return round(min(float(probability.voxels.max()), upper_bound), SCORE_DECIMALS)


def _create_image(volume: Volume, scan: Scan, model: ModelInfo) -> nib.Nifti1Image:
    """Return `volume` with the geometry fields of `scan`, and with the weights named in its header."""
    image = to_nifti(volume, reference=scan)
    if model["weights_sha256"]:
        description = f"Weights {model['weights_sha256'][:12]}, trained on {model['trained_on']}"
        image.header["descrip"] = description.encode("ascii", "replace")[:_NIFTI_DESCRIPTION_BYTES]
    return image
