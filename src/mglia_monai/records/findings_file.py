"""The content of `findings.json`, and its file format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypedDict, cast

import numpy as np

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.records.candidates import StoredCandidate
from mglia_monai.records.findings import Finding
from mglia_monai.records.json_values import parse_boolean, parse_list, parse_number, parse_optional, parse_text
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import read_json

FORMAT_VERSION = 1
"""Incremented when a key changes its meaning. Added keys do not change it."""


class ModelInfo(TypedDict):
    """The entries of a bundle's metadata that identify its weights. All are None for a mask that the user supplied."""

    name: str | None
    version: str | None
    trained_on: str | None
    weights_sha256: str | None


def get_model_info(metadata: Mapping[str, Any]) -> ModelInfo:
    """Return the identifying entries of a bundle's `metadata`, with None for those that it lacks."""
    # A user's metadata may give the version as a number.
    values = {key: parse_optional(metadata.get(key), str) for key in ModelInfo.__annotations__}
    return cast(ModelInfo, values)


@dataclass(frozen=True)
class Provenance:
    """The hashes that, with those of the weights, decide whether a stored result is up to date.

    Attributes:
        input_sha256: of the bytes of the scan's files; None for an image in memory.
        settings_sha256: of the inference settings; None for a mask that the user supplied.
    """

    input_sha256: str | None = None
    settings_sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class ScanInfo:
    """What a result records about its scan.

    Attributes:
        fingerprint: `Volume.compute_fingerprint` of the scan.
        series: the DICOM series, such as "series 4"; None for other formats.
        is_forced: whether `force` overrode a rejection.
        searched_boxes: the voxel ranges that inference covered on the reoriented grid, as `format_box` writes them and
            separated by spaces; None for the full scan.
        is_training_scan: whether the weights were trained on this scan.
        is_validation_scan: whether the weights were validated on this scan.
    """

    fingerprint: str
    series: str | None = None
    is_forced: bool = False
    searched_boxes: str | None = None
    is_training_scan: bool = False
    is_validation_scan: bool = False

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Parse the value of `scan`."""
        return cls(
            fingerprint=parse_text(content["fingerprint"]),
            series=parse_optional(content["series"], parse_text),
            is_forced=parse_boolean(content["forced"]),
            searched_boxes=parse_optional(content.get("searched"), parse_text),
            is_training_scan=parse_boolean(content.get("used_in_training", False)),
            is_validation_scan=parse_boolean(content.get("used_in_validation", False)),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the value of `scan`."""
        return {
            "fingerprint": self.fingerprint,
            "forced": self.is_forced,
            "searched": self.searched_boxes,
            "series": self.series,
            "used_in_training": self.is_training_scan,
            "used_in_validation": self.is_validation_scan,
        }


@dataclass(frozen=True, kw_only=True)
class FindingsFile:
    """The content of one case's `findings.json`.

    Attributes:
        case: the case name.
        model: the weights that segmented the scan.
        scan: the scan's identity and diagnostics.
        provenance: the hashes of the input and the settings.
        mask_origin: who made the mask.
        threshold: the score that a finding had to exceed; None without a model, and in files of release 0.4.0.
        case_score: the model's score for the complete scan, from 0 to 1; None as for `threshold`.
        warnings: sentences about this scan and its outputs.
        findings: the lesions of the mask, by descending score, after those without a score.
        candidates: the sub-threshold candidates, by descending score.
        mask_sha256: the hash of the mask file when it was measured; None before the result is saved.
        review_hashes: the hashes of the corrected mask files that have been measured.
    """

    case: str
    model: ModelInfo
    scan: ScanInfo
    provenance: Provenance = field(default=Provenance(), repr=False)
    mask_origin: MaskOrigin
    threshold: float | None = None
    case_score: float | None = None
    warnings: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    candidates: list[StoredCandidate] = field(default_factory=list, repr=False)
    mask_sha256: str | None = field(default=None, repr=False)
    review_hashes: list[str] = field(default_factory=list, repr=False)

    @staticmethod
    def read(path: Path) -> FindingsFile:
        """Read a `findings.json`.

        Raises:
            InputError: if the file is damaged, or a later release wrote it in another format.
        """
        content = read_json(path)
        try:
            if content["format_version"] <= FORMAT_VERSION:
                return FindingsFile.from_json(content)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error!r}); segment its scan again with --overwrite") from error
        raise InputError(
            f"{path} has format_version {content['format_version']}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade mglia-monai"
        )

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> FindingsFile:
        """Parse the decoded file."""
        return FindingsFile(
            case=parse_text(content["case"]),
            model=get_model_info(content["model"]),
            scan=ScanInfo.from_json(content["scan"]),
            provenance=Provenance(
                input_sha256=parse_optional(content["made_from"]["input_sha256"], parse_text),
                settings_sha256=parse_optional(content["made_from"]["settings_sha256"], parse_text),
            ),
            mask_origin=MaskOrigin(content["mask_origin"]),
            threshold=parse_optional(content.get("threshold"), parse_number),
            case_score=parse_optional(content.get("case_score"), parse_number),
            warnings=parse_list(content["warnings"], parse_text),
            findings=parse_list(content["findings"], Finding.from_json),
            candidates=parse_list(content.get("candidates", []), StoredCandidate.from_json),
            mask_sha256=parse_optional(content.get("mask_sha256"), parse_text),
            review_hashes=parse_list(content.get("reviews", []), parse_text),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the content to encode as `findings.json`."""
        content = {
            "format_version": FORMAT_VERSION,
            "case": self.case,
            "model": dict(self.model),
            "scan": self.scan.to_json(),
            "made_from": {
                "input_sha256": self.provenance.input_sha256,
                "settings_sha256": self.provenance.settings_sha256,
            },
            "mask_origin": self.mask_origin.value,
            "threshold": self.threshold,
            "case_score": self.case_score,
            "warnings": list(self.warnings),
            "findings": [finding.to_json() for finding in self.findings],
            "candidates": [candidate.to_json() for candidate in self.candidates],
            "mask_sha256": self.mask_sha256,
        }
        if self.review_hashes:
            content["reviews"] = list(self.review_hashes)
        return content

    def score_lesions(self, lesions: Iterable[Lesion]) -> list[float | None]:
        """Return the stored score of each lesion of the mask that this file describes, identified by its centroid."""
        if not self.findings:
            return [None for _ in lesions]
        centers_mm = np.array([finding.center_ras_mm for finding in self.findings])
        return [
            self.findings[np.linalg.norm(centers_mm - lesion.center_mm, axis=1).argmin()].score for lesion in lesions
        ]
