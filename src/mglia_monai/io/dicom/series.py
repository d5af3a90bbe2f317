"""The series-level metadata of DICOM files. Names derived from UIDs and patient identifiers are hashes."""

import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mglia_monai.io.dicom.datasets import AttributeReader
from mglia_monai.io.patient_ids import is_placeholder_patient_id
from mglia_monai.utils.hashes import compute_short_hash

MANUFACTURER = "mglia-monai"
"""The `Manufacturer` of the DICOM objects that this package writes."""

# `Modality` is free text in practice, so messages quote only these defined terms.
_KNOWN_MODALITIES = ("CT", "SEG", "MR", "PT", "NM", "US", "XA", "RF", "CR", "DX", "SR", "KO", "PR", "OT", "RTSTRUCT")
_NO_CONTRAST_AGENT = ("", "no", "none")
_PATIENT_HASH_ITERATIONS = 20_000  # Identifiers are often short numbers, which a fast hash would let anyone enumerate.


@dataclass(frozen=True)
class Series:
    """One series of one study.

    Attributes:
        case: the case name. It equals `uid_hash`, with a suffix if several stacks share the UID.
        uid_hash: the hash of `SeriesInstanceUID`.
        study: the study name, from a hash of `StudyInstanceUID`.
        study_uid: `StudyInstanceUID`, or `SeriesInstanceUID` if that is missing. Never write or log it.
        patient_hash: the hash of `PatientID`; None if that is missing, a placeholder, or inconsistent.
        frame_of_reference: the hash of `FrameOfReferenceUID`; None if that is missing or inconsistent.
        modality: a defined term of the standard, or "unknown".
        number: `SeriesNumber`, if it is an integer.
        description: `SeriesDescription`. It is free text: use it for selection, and never write or log it.
        has_contrast_agent: whether the header names a contrast agent.
        referenced_series: for a Segmentation, the `uid_hash` of each series that it references.
        is_unreviewed: whether this is an automatic Segmentation by this package.
        acquisition: the one-based index of the acquisition, if the series holds several that overlap.
    """

    case: str
    uid_hash: str
    study: str
    study_uid: str = field(repr=False)
    patient_hash: str | None
    frame_of_reference: str | None
    modality: str
    number: int | None
    description: str = field(repr=False)
    has_contrast_agent: bool
    referenced_series: tuple[str, ...]
    is_unreviewed: bool
    acquisition: int | None = None

    @classmethod
    def from_attributes(cls, attributes: AttributeReader) -> Series:
        """Read the series of one file."""
        series_uid = attributes.get_text("SeriesInstanceUID")
        study_uid = attributes.get_text("StudyInstanceUID") or series_uid
        patient_id = attributes.get_text("PatientID")
        frame_uid = attributes.get_text("FrameOfReferenceUID")
        modality = attributes.get_text("Modality")
        has_agent_name = attributes.get_text("ContrastBolusAgent").lower() not in _NO_CONTRAST_AGENT
        references = (attributes.get_value("ReferencedSeriesSequence") or []) if modality == "SEG" else []
        segments = attributes.get_value("SegmentSequence") or []
        is_automatic = any(segment.get("SegmentAlgorithmType") == "AUTOMATIC" for segment in segments)
        uid_hash = compute_short_hash(series_uid)
        return cls(
            case=uid_hash,
            uid_hash=uid_hash,
            study=f"study-{compute_short_hash(study_uid)}",
            study_uid=study_uid,
            patient_hash=None if is_placeholder_patient_id(patient_id) else _hash_patient_id(patient_id),
            frame_of_reference=compute_short_hash(frame_uid) if frame_uid else None,
            modality=modality if modality in _KNOWN_MODALITIES else "unknown",
            number=attributes.get_integer("SeriesNumber"),
            description=attributes.get_text("SeriesDescription"),
            has_contrast_agent=has_agent_name or bool(attributes.get_value("ContrastBolusAgentSequence")),
            referenced_series=tuple(
                compute_short_hash(item.SeriesInstanceUID) for item in references if item.get("SeriesInstanceUID")
            ),
            is_unreviewed=is_automatic and attributes.get_text("Manufacturer") == MANUFACTURER,
        )

    @property
    def patient(self) -> str:
        """The name under which scans are grouped: `patient_hash`, or a hash of the study if that is None."""
        return self.patient_hash or _hash_patient_id(self.study_uid)

    def __str__(self) -> str:
        name = "series without a number" if self.number is None else f"series {self.number}"
        return name if self.acquisition is None else f"{name}, acquisition {self.acquisition}"


def merge_series(series_of_files: Sequence[Series]) -> Series:
    """Return one series for files that disagree on some attributes. An identifier needs a majority of the files."""
    most_common, _ = Counter(series_of_files).most_common(1)[0]
    return replace(
        most_common,
        patient_hash=_find_majority([series.patient_hash for series in series_of_files]),
        frame_of_reference=_find_majority([series.frame_of_reference for series in series_of_files]),
    )


def _find_majority(values: Sequence[str | None]) -> str | None:
    value, count = Counter(values).most_common(1)[0]
    return value if 2 * count > len(values) else None


@functools.lru_cache(maxsize=64)
def _hash_patient_id(patient_id: str) -> str:
    digest = hashlib.pbkdf2_hmac("sha256", patient_id.encode(), b"mglia-monai", _PATIENT_HASH_ITERATIONS)
    return f"patient-{digest.hex()[:12]}"
