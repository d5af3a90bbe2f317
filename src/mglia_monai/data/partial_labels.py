"""Separating certain background from possibly unlabeled vessels in a label map whose vessel labels are partial."""

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import SOFT_TISSUE_HU
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.label_classes import LabelClass

_SMOOTHING_SIGMA_MM = 0.5
_LUMEN_PERCENTILE = 90
_PEAK_PERCENTILE = 99.5
_MIN_LUMEN_HU = 150

# Fractions of the lumen's enhancement above soft tissue.
_MIN_VESSEL_ENHANCEMENT = 0.23
_MIN_LUMEN_ENHANCEMENT = 0.35

_MIN_BONE_HU = 550
_BONE_TO_PEAK_RATIO = 1.3
_RIM_WIDTH_MM = 1.0
_CONTACT_DISTANCE_MM = 1.5


def has_vessel_voxels(classes: Volume) -> bool:
    """Return whether the `LabelClass` map `classes` has an artery or a vein voxel."""
    if classes.voxels.max() <= LabelClass.ANEURYSM:
        return False
    return any((classes.voxels == label_class.value).any() for label_class in (LabelClass.ARTERY, LabelClass.VEIN))


def estimate_lumen_attenuation(image: Volume, classes: Volume) -> tuple[float, float]:
    """Return the attenuation of the large labeled arteries and its peak, both in HU.

    Args:
        image: the scan in HU.
        classes: a `LabelClass` map on the same grid with at least one vessel voxel. Veins are used if it has no artery.
    """
    values_hu = image.voxels[classes.voxels == LabelClass.ARTERY.value]
    if not values_hu.size:
        values_hu = image.voxels[classes.voxels == LabelClass.VEIN.value]
    lumen_hu, peak_hu = np.percentile(values_hu, (_LUMEN_PERCENTILE, _PEAK_PERCENTILE)).clip(_MIN_LUMEN_HU)
    return float(lumen_hu), float(peak_hu)


def mark_unlabeled_voxels(image: Volume, classes: Volume) -> Volume:
    """Return a copy of `classes` in which the background voxels that may be vessels are `UNLABELED`.

    A voxel stays `BACKGROUND` if its smoothed attenuation is too low for a vessel or too high for an enhanced lumen,
    or if it is in the partial-volume rim of bone or of a labeled vessel and no unlabeled lumen adjoins that rim.

    Args:
        image: the scan in HU.
        classes: a uint8 `LabelClass` map on the same grid with at least one vessel voxel.
    """
    spacing_mm = image.grid.spacing_mm
    lumen_hu, peak_hu = estimate_lumen_attenuation(image, classes)
    enhancement_hu = lumen_hu - SOFT_TISSUE_HU
    smoothed_hu = np.empty_like(image.voxels, np.int16)
    ndimage.gaussian_filter(image.voxels, _SMOOTHING_SIGMA_MM / spacing_mm, output=smoothed_hu, truncate=2.5)

    is_background = classes.voxels == LabelClass.BACKGROUND.value
    is_bone = is_background & (smoothed_hu > max(_MIN_BONE_HU, _BONE_TO_PEAK_RATIO * peak_hu))
    is_uncertain = is_background & ~is_bone & (smoothed_hu > SOFT_TISSUE_HU + _MIN_VESSEL_ENHANCEMENT * enhancement_hu)
    is_vessel = ~is_background & (classes.voxels != LabelClass.IGNORED.value)
    is_rim = _dilate_mask(is_bone | is_vessel, _RIM_WIDTH_MM, spacing_mm)
    is_lumen = is_uncertain & ~is_rim & (smoothed_hu > SOFT_TISSUE_HU + _MIN_LUMEN_ENHANCEMENT * enhancement_hu)
    is_uncertain &= ~is_rim | _dilate_mask(is_lumen, _CONTACT_DISTANCE_MM, spacing_mm)

    voxels = classes.voxels.copy(order="K")
    np.copyto(voxels, np.uint8(LabelClass.UNLABELED), where=is_uncertain)
    return Volume(voxels, classes.affine)


def _dilate_mask(mask: np.ndarray, radius_mm: float, spacing_mm: np.ndarray) -> np.ndarray:
    """Dilate with a box. Shifted unions keep the memory layout and are several times faster than a maximum filter."""
    dilated = mask.copy(order="K")
    for axis, radius_voxels in enumerate(np.rint(radius_mm / spacing_mm).clip(1).astype(int)):
        for _ in range(radius_voxels):
            previous = np.moveaxis(dilated.copy(order="K"), axis, 0)
            current = np.moveaxis(dilated, axis, 0)
            current[1:] |= previous[:-1]
            current[:-1] |= previous[1:]
    return dilated
