"""The suitability check: scans on which the network would fail silently are rejected, or run with a warning."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.arteries import find_artery_points
from mglia_monai.anatomy.cranium import MIN_ADULT_VOLUME_ML, Cranium
from mglia_monai.data.intensity_check import IntensityCheck
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.scan import Scan, ScanDiagnostics, describe_thick_slices
from mglia_monai.utils.errors import InputError

# No clinical CT has a finer pixel spacing or slice spacing.
_MIN_PIXEL_SPACING_MM = 0.05
_MIN_SLICE_SPACING_MM = 0.1

_CAVITY_VOLUME_RANGE_ML = (200, 3000)  # A term newborn has about 400 mL.
_MAX_UNDERSIZED_EXTENT_MM = 130
_TYPICAL_EXTENT_MM = 200
_MAX_ASPECT_RATIO = 5  # Bounds the size of the magnified volume.
_MIN_SKULL_COVERAGE = 0.72  # Measured: at least 0.75 around real cavities, and at most 0.65 in magnified crops.
_MIN_SUBSTANTIAL_CAVITY_ML = 300
_MAX_CLOSED_TRUNCATION_CM2 = 15

_MIN_TREE_WIDTH_MM = 32
_MIN_TUBE_LENGTH_MM = 8
_MIN_FRAGMENT_LENGTH_MM = 4
_MIN_TUBE_PARENCHYMA_FRACTION = 0.88
_MIN_TUBE_POINTS_PER_MM = 1.5  # Of the scan's mean extent. Bone in unenhanced crops gave up to 1.5.
_CONTRAST_EXTENT_RANGE_MM = (32, 100)

_METAL_THRESHOLD_HU = 2950  # Just below the maximum of 12-bit CT.
_METAL_NEIGHBORHOOD_BLOCKS = 5
_MIN_METAL_CAVITY_FRACTION = 0.35

_NO_CONTRAST_WARNING = "No contrast was found in the arteries, and aneurysms are not visible without it."


def validate_scan(scan: Scan, force: bool = False, option: str = "--force") -> ScanDiagnostics:
    """Check that `scan` is a head CTA in Hounsfield units with a plausible geometry.

    Args:
        scan: the scan, with the reader's diagnostics.
        force: convert rejection reasons to warnings.
        option: the spelling of `force` in the caller's interface, for the error message.

    Returns:
        The reader's diagnostics with this check's warnings added, and without rejection reasons.

    Raises:
        InputError: if there is a rejection reason and `force` is false. The caller adds the case name.
    """
    view = scan.reorient()
    intensities = IntensityCheck(view)
    unit_reason = intensities.describe_invalid_units()
    cranium = None if unit_reason else Cranium.from_scan(view)
    size_reason = _describe_invalid_spacing(view) or ("" if unit_reason else _describe_invalid_size(view, cranium))
    reasons = [*scan.diagnostics.rejection_reasons, unit_reason, size_reason]
    if scan.diagnostics.series is None:  # The DICOM reader checks the slices before it resamples them.
        reasons.append(describe_thick_slices(view.grid.spacing_mm.max()))
    reasons = list(filter(None, reasons))
    if reasons and not force:
        raise InputError(f"{'; '.join(reasons)} ({option} runs it anyway)")

    warnings = [f"Run by force, although {reason}." for reason in reasons]
    warnings += scan.diagnostics.warnings
    if not unit_reason and not size_reason:
        warnings += _list_content_warnings(view, cranium, intensities)
    return replace(scan.diagnostics, warnings=tuple(warnings), rejection_reasons=(), forced=bool(reasons))


def _describe_invalid_spacing(scan: Volume) -> str:
    spacing_mm = scan.grid.spacing_mm
    if spacing_mm.min() >= _MIN_PIXEL_SPACING_MM and spacing_mm.max() >= _MIN_SLICE_SPACING_MM:
        return ""
    return (
        f"its spacing is {' x '.join(f'{size:.3g}' for size in spacing_mm)} mm, "
        "which is finer than any clinical CT, so the length unit in its header is wrong"
    )


def _describe_invalid_size(scan: Volume, cranium: Cranium | None) -> str:
    min_volume_ml, max_volume_ml = _CAVITY_VOLUME_RANGE_ML
    if cranium is not None and cranium.volume_ml >= min_volume_ml:
        volume_ml = cranium.volume_ml
        if volume_ml <= max_volume_ml or cranium.skull_coverage < _MIN_SKULL_COVERAGE:
            return ""
    else:
        # A head at the wrong scale is too small for `Cranium`, and differs from a crop only after magnification.
        extent_mm = float(np.median(scan.grid.extent_mm))
        if extent_mm > _MAX_UNDERSIZED_EXTENT_MM or scan.grid.extent_mm.max() > _MAX_ASPECT_RATIO * extent_mm:
            return ""
        scale = _TYPICAL_EXTENT_MM / extent_mm
        magnified = Cranium.from_scan(Volume(scan.voxels, np.diag([scale, scale, scale, 1]) @ scan.affine))
        if magnified is None or magnified.volume_ml < _MIN_SUBSTANTIAL_CAVITY_ML:
            return ""
        volume_ml = magnified.volume_ml / scale**3
        if volume_ml >= min_volume_ml or magnified.skull_coverage < _MIN_SKULL_COVERAGE:
            return ""
    return (
        f"its cranial cavity has the impossible size of {volume_ml:,.0f} mL (an adult's is about 1,400 mL), "
        "so the spacing or the length unit in its header is wrong"
    )


def _list_content_warnings(scan: Volume, cranium: Cranium | None, intensities: IntensityCheck) -> list[str]:
    warnings = [_describe_coverage(cranium, intensities), _describe_missing_contrast(scan, cranium)]
    if (window_hu := intensities.window_hu) is not None:
        warnings.append(
            f"The values were clipped to the window {window_hu[0]} to {window_hu[1]} HU. Bone and vessels are harder "
            "to separate in a windowed scan, and measurements are less accurate; use the original scan if it exists."
        )
    if cranium is not None and cranium.is_upside_down:
        warnings.append(
            "The head is upside down: the skull base lies superior to the vault. The slice order or the orientation "
            "in the header is wrong, so reported positions and sides may be wrong too."
        )
    if cranium is not None and _has_intracranial_metal(scan, cranium.cavity):
        warnings.append("There is metal inside the skull, near the arteries. Its streaks can hide or mimic aneurysms.")
    return list(filter(None, warnings))


def _describe_coverage(cranium: Cranium | None, intensities: IntensityCheck) -> str:
    if cranium is not None and cranium.is_complete:
        return ""
    if intensities.is_skull_stripped:
        return "The scan appears to be skull-stripped, which can remove the arteries and aneurysms at the skull base."
    if cranium is None:
        return "No skull was found around a brain: the scan shows no head, or only a small part of one."
    is_closed = (
        cranium.truncated_area_cm2 < _MAX_CLOSED_TRUNCATION_CM2 and cranium.skull_coverage >= _MIN_SKULL_COVERAGE
    )
    if is_closed and cranium.volume_ml >= _CAVITY_VOLUME_RANGE_ML[0]:
        return (
            f"The cranial cavity has a size of {cranium.volume_ml:.0f} mL, and an adult's exceeds "
            f"{MIN_ADULT_VOLUME_ML} mL: the patient is an infant, or the spacing in the header is wrong."
        )
    return "The scan shows only part of the head, so aneurysms may lie outside it."


def _describe_missing_contrast(scan: Volume, cranium: Cranium | None) -> str:
    if cranium is not None and cranium.volume_ml < _MIN_SUBSTANTIAL_CAVITY_ML:
        cranium = None  # In a crop, the cavity that is found omits most of the arteries.
    if cranium is not None:
        # The dorsum sellae and a calcified falx resemble vessels, but are confined to the midline.
        lateral_positions_mm = find_artery_points(scan, cranium)[:, 0]
        if len(lateral_positions_mm) and np.ptp(lateral_positions_mm) >= _MIN_TREE_WIDTH_MM:
            return ""
        if cranium.is_complete:
            return _NO_CONTRAST_WARNING
    # A partial scan may hold only short segments, so strictly tubular structures are counted instead.
    extent_mm = float(np.cbrt(scan.grid.extent_mm.prod()))
    min_extent_mm, max_extent_mm = _CONTRAST_EXTENT_RANGE_MM
    if extent_mm < min_extent_mm:
        return ""
    point_count = len(find_artery_points(scan, cranium, _MIN_TUBE_LENGTH_MM, _MIN_TUBE_PARENCHYMA_FRACTION))
    if point_count == 0 and len(find_artery_points(scan, cranium, _MIN_FRAGMENT_LENGTH_MM)) == 0:
        return _NO_CONTRAST_WARNING
    if point_count < _MIN_TUBE_POINTS_PER_MM * min(extent_mm, max_extent_mm):
        return "Few enhanced vessels were found. Check that the scan has arterial contrast, which aneurysms require."
    return ""


def _has_intracranial_metal(scan: Volume, cavity: Volume) -> bool:
    """Return whether the cavity fills much of the neighborhood of any metal, unlike for dental fillings and screws."""
    region = scan.crop_to_mask(cavity)
    if region.voxels.max() < _METAL_THRESHOLD_HU:
        return False
    fractions = ndimage.uniform_filter(cavity.voxels.astype(np.float32), _METAL_NEIGHBORHOOD_BLOCKS, mode="nearest")
    components = find_lesions(region, threshold=_METAL_THRESHOLD_HU - 1)
    coordinates = cavity.grid.world_to_voxel([component.center_mm for component in components])
    cavity_fractions = ndimage.map_coordinates(fractions, coordinates.T, order=1, mode="nearest")
    return bool((cavity_fractions > _MIN_METAL_CAVITY_FRACTION).any())
