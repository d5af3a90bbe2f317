"""Loading one labeled case, with every check that does not involve other cases."""

from dataclasses import dataclass

import numpy as np

from mglia_monai.data.case_labels import find_misplaced_label_error, is_enhanced_lesion, read_case_label
from mglia_monai.data.partial_labels import has_vessel_voxels
from mglia_monai.data.suitability import validate_scan
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import LabelMap, LabelValues
from mglia_monai.io.reader import read_scan
from mglia_monai.records.case import Case
from mglia_monai.utils.errors import InputError

_MAX_ANEURYSM_DIAMETER_MM = 60


@dataclass(frozen=True)
class CaseStatistics:
    """What the checks of a whole dataset need from each case.

    Attributes:
        fingerprint: the scan's content hash.
        spacing_mm: the voxel spacing along R, A and S.
        lesions_mm: the maximum diameter of each aneurysm.
        warnings: sentences about the scan and the label.
        label_values: the values of the label file.
        has_vessel_labels: whether any voxel is labeled as artery or vein.
    """

    fingerprint: str
    spacing_mm: list[float]
    lesions_mm: list[float]
    warnings: list[str]
    label_values: LabelValues
    has_vessel_labels: bool


def load_validated_case(case: Case, force: bool, force_option: str) -> tuple[Volume, Volume, CaseStatistics]:
    """Read and validate a case's scan and label.

    Args:
        case: a case with an `image`. Without a `label`, every voxel is background.
        force: whether to accept an unsuitable scan and a label that lies off the enhanced vessels.
        force_option: the option with which the user sets `force`, for error messages.

    Returns:
        The reoriented scan in HU, its uint8 `LabelClass` map on the same grid, and their statistics.

    Raises:
        InputError: if the scan or the label is unreadable or rejected.
    """
    scan = read_scan(case["image"])
    warnings = list(validate_scan(scan, force, force_option).warnings)
    image = scan.reorient()
    if case.get("label"):
        label = read_case_label(case, scan)
    else:
        label = LabelMap(Volume.zeros(image.grid, np.uint8), LabelValues([], []))

    error = find_misplaced_label_error(image, label)
    if error and not force:
        raise InputError(f"{error}, or pass {force_option} if it is correct")
    lesions = find_lesions(label.aneurysm_mask)
    if not all(is_enhanced_lesion(image, lesion) for lesion in lesions):
        warnings.append("A labeled aneurysm does not have the attenuation of an enhanced lumen.")
    lesions_mm = [round(lesion.max_diameter_mm, 2) for lesion in lesions]
    if max(lesions_mm, default=0) > _MAX_ANEURYSM_DIAMETER_MM:
        warnings.append(f"Its label has a lesion {max(lesions_mm):.0f} mm long, which may be an artery.")

    statistics = CaseStatistics(
        fingerprint=scan.compute_fingerprint(),
        spacing_mm=image.grid.spacing_mm.round(3).tolist(),
        lesions_mm=lesions_mm,
        warnings=warnings,
        label_values=label.values,
        has_vessel_labels=has_vessel_voxels(label.classes),
    )
    return image, label.classes, statistics
