"""Estimating the lumen in a real CTA, and adding contrast-filled structures to it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import SOFT_TISSUE_HU
from mglia_monai.geometry.boxes import Box
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.placement import find_sphere_box
from mglia_monai.records.label_classes import LabelClass

_SMOOTHING_MM = 0.35
_PEAK_RADIUS_MM = 2.5
_LUMEN_RANGE_HU = (140, 750)
_BONE_RATIO = 1.35  # Blood is homogeneous, so a voxel this much brighter than the lumen's peak is bone.
_FAT_HU = -50
_TYPICAL_BLUR_MM = 0.55
_MIN_PARTIAL_VOLUME = 0.7


@dataclass(frozen=True, eq=False)
class ArterialRegion:
    """A crop of a CTA around one arterial site. The arrays are on the grid of `image`.

    Attributes:
        image: float32 HU, which `add_structure` modifies.
        smoothed_hu: `image` as it was, with less noise.
        lumen: the arteries' occupancy, from 0 to 1.
        obstacles: bone, air, fat, veins and existing aneurysms.
        peak_hu: the attenuation on the artery's centerline.
    """

    image: Volume
    smoothed_hu: np.ndarray
    lumen: Volume
    obstacles: np.ndarray
    peak_hu: float

    @classmethod
    def from_site(cls, image: Volume, classes: np.ndarray, site_mm: np.ndarray) -> ArterialRegion | None:
        """Analyze `image` around `site_mm`. Return None if there is no enhanced artery.

        Args:
            image: float32 HU.
            classes: `LabelClass` values on that grid. Without artery labels at the site, attenuation decides.
            site_mm: a point in an artery, (3,).
        """
        smoothed_hu = ndimage.gaussian_filter(image.voxels, _SMOOTHING_MM / image.grid.spacing_mm, truncate=2.5)
        site_box = find_sphere_box(image.grid, site_mm, _PEAK_RADIUS_MM)
        is_artery = classes == LabelClass.ARTERY
        has_labels = is_artery[site_box].any()
        site_hu = smoothed_hu[site_box]
        peak_hu = float(np.percentile(site_hu[is_artery[site_box]], 90) if has_labels else np.percentile(site_hu, 99))
        if not _LUMEN_RANGE_HU[0] < peak_hu < _LUMEN_RANGE_HU[1]:
            return None
        fraction = (smoothed_hu - SOFT_TISSUE_HU) / (peak_hu - SOFT_TISSUE_HU)
        is_excluded = np.isin(classes, (LabelClass.ANEURYSM, LabelClass.VEIN, LabelClass.IGNORED))
        if has_labels:
            is_near_artery = ndimage.binary_dilation(is_artery) & ~is_excluded
        else:
            is_near_artery = ~ndimage.maximum_filter(smoothed_hu > _BONE_RATIO * peak_hu, 5) & ~is_excluded
            if not is_near_artery[find_sphere_box(image.grid, site_mm, 1.6 * _PEAK_RADIUS_MM)].all():
                return None  # A sac on bone would be a wrong label, and only vessel labels can rule that out.
        lumen = (2 * fraction - 0.5).clip(0, 1) * is_near_artery
        obstacles = ((fraction > 0.5) & ~is_near_artery) | (smoothed_hu < _FAT_HU) | is_excluded
        return cls(image, smoothed_hu, Volume(lumen, image.affine), obstacles, peak_hu)

    def estimate_blood_hu(self, radius_mm: float) -> float:
        """Return the attenuation of the blood, which partial volume lowers in an artery of `radius_mm`."""
        partial_volume = max(1 - np.exp(-(radius_mm**2) / (2 * _TYPICAL_BLUR_MM**2)), _MIN_PARTIAL_VOLUME)
        return float(SOFT_TISSUE_HU + (self.peak_hu - SOFT_TISSUE_HU) / partial_volume)

    def add_structure(self, box: Box, occupancy: np.ndarray, target_hu: float, rng: np.random.Generator) -> None:
        """Raise the attenuation in `box` towards `target_hu`, with a random blur, texture and blending rule.

        The contrast is added, so the scan's noise and artifacts remain. Brighter voxels are unchanged.

        Args:
            box: voxel ranges of `image`.
            occupancy: float32 from 0 to 1, with the shape of `box`.
            target_hu: the attenuation of a fully occupied voxel.
            rng: samples the rendering parameters.
        """
        spacing_mm = self.image.grid.spacing_mm
        sigma_voxels = rng.uniform(0.3, 0.65) * rng.uniform(0.9, 1.15, 3) / spacing_mm
        blurred = ndimage.gaussian_filter(occupancy, sigma_voxels, truncate=3)
        if rng.random() < 0.2:  # A sharp reconstruction kernel overshoots at edges.
            blurred += np.float32(rng.uniform(0, 0.6)) * (blurred - ndimage.gaussian_filter(blurred, 1, truncate=2))
        contrast_hu = target_hu - SOFT_TISSUE_HU
        unfilled = 1 - ((self.smoothed_hu[box] - SOFT_TISSUE_HU) / contrast_hu).clip(0, 1)
        # The minimum leaves no seam where the structure meets a vessel; the product leaves a faint waist.
        waist_weight = rng.uniform(0, 0.7) * (rng.random() < 0.5)
        added = (1 - waist_weight) * np.minimum(blurred, unfilled + (blurred - 1).clip(0))
        added += waist_weight * blurred * unfilled
        noise = ndimage.gaussian_filter(rng.standard_normal(added.shape, np.float32), rng.uniform(0.5, 2), truncate=2)
        texture = 1 + rng.triangular(0, 0, 0.12) * noise / noise.std()
        self.image.voxels[box] += contrast_hu * added * texture
