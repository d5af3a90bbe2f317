"""A comparison of the vascular enhancement of series, from a sample of their slices."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import SOFT_TISSUE_HU
from mglia_monai.io.dicom.pixels import SliceReader
from mglia_monai.io.dicom.stacks import SliceStack
from mglia_monai.utils.errors import InputError

_SAMPLE_SPACING_MM = 5.0
_MIN_SAMPLE_COUNT = 16
_MAX_SAMPLE_COUNT = 96
_MIN_SHARED_SAMPLES = 4

_PIXEL_SIZE_MM = 0.9
_SMOOTHING_SIGMA_MM = 0.5
_MIN_PIXEL_SIZE_MM = 0.05

# The thresholds on a cross-section are each a value in HU, or a multiple of the noise above or below soft tissue.
_EDGE_HU = 110
_EDGE_NOISE_FACTOR = 3.5
_MIN_PEAK_HU = 130
_PEAK_NOISE_FACTOR = 5.5
_FAT_HU = -30
_FAT_NOISE_FACTOR = 5.0
_BRAIN_RANGE_HU = (0, 80)
_MEDIAN_DIFFERENCE_TO_SIGMA = 1.05  # For the absolute difference of two independent Gaussian samples.
_BONE_HU = 800
_MAX_VESSEL_AREA_MM2 = 300
_CLEARANCE_MM = 5.0  # Thin bone is as bright as a vessel, but lies near dense bone, air or fat.

# Clinical head CTAs have 1.4 to 4.8 cross-sections in a slice. Calcifications give unenhanced heads up to 0.7.
_MAX_UNENHANCED_RATE = 1.0
_MIN_RATE_FACTOR = 2.0
_MIN_RATE_DIFFERENCE = 0.25

_MIN_VESSELS_FOR_ATTENUATION = 8
_ATTENUATION_PERCENTILE = 75
_MIN_ATTENUATION_RATIO = 0.65


@dataclass(frozen=True, eq=False)
class EnhancementProfile:
    """The enhanced vessels in sampled slices of an axial stack.

    Attributes:
        z_mm: the superior coordinate of each sampled slice, (N,). It is empty if the pixels cannot be read.
        peaks_hu: for each sampled slice, the maximum HU of each vessel cross-section.
    """

    z_mm: np.ndarray
    peaks_hu: list[np.ndarray]

    @classmethod
    def from_stack(cls, stack: SliceStack) -> EnhancementProfile:
        """Read about one slice in every 5 mm."""
        sample_count = np.clip(np.ptp(stack.positions_mm) // _SAMPLE_SPACING_MM, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT)
        indices = np.unique(np.linspace(0, len(stack.slices) - 1, int(sample_count)).round().astype(int))
        reader = SliceReader()
        images = [stack.slices[index] for index in indices]
        try:
            peaks_hu = [find_vessel_peaks(reader.read_hu(image), image.spacing_mm) for image in images]
        except InputError:  # Reading the series reports the cause, if the series is selected.
            return cls(np.empty(0), [])
        return cls(stack.center_z_mm[indices], peaks_hu)

    def lacks_enhancement_of(self, other: EnhancementProfile) -> bool:
        """Return whether this series has next to no vessels in a range where `other` clearly has some."""
        peaks_hu = self._select_shared_samples(other)
        other_peaks_hu = other._select_shared_samples(self)
        if min(len(peaks_hu), len(other_peaks_hu)) < _MIN_SHARED_SAMPLES:
            return False
        rate = np.mean([len(peaks) for peaks in peaks_hu])
        other_rate = np.mean([len(peaks) for peaks in other_peaks_hu])
        return bool(rate < _MAX_UNENHANCED_RATE and other_rate >= _MIN_RATE_FACTOR * rate + _MIN_RATE_DIFFERENCE)

    def is_less_enhanced_than(self, other: EnhancementProfile) -> bool:
        """Return whether both series show vessels, and those of this one are far less attenuating."""
        peaks_hu = np.concatenate([[], *self._select_shared_samples(other)])
        other_peaks_hu = np.concatenate([[], *other._select_shared_samples(self)])
        if min(len(peaks_hu), len(other_peaks_hu)) < _MIN_VESSELS_FOR_ATTENUATION:
            return False
        contrast_hu = np.percentile(peaks_hu, _ATTENUATION_PERCENTILE) - SOFT_TISSUE_HU
        other_contrast_hu = np.percentile(other_peaks_hu, _ATTENUATION_PERCENTILE) - SOFT_TISSUE_HU
        return bool(contrast_hu < _MIN_ATTENUATION_RATIO * other_contrast_hu)

    def _select_shared_samples(self, other: EnhancementProfile) -> list[np.ndarray]:
        """Return the samples within the range of `other`, since the number of vessels depends on the level."""
        is_shared = (self.z_mm >= other.z_mm.min(initial=np.inf)) & (self.z_mm <= other.z_mm.max(initial=-np.inf))
        return [self.peaks_hu[index] for index in np.flatnonzero(is_shared)]


def find_vessel_peaks(hu: np.ndarray, spacing_mm: tuple[float, ...]) -> np.ndarray:
    """Return the maximum HU of each small, hyperattenuating region of a slice that only soft tissue surrounds.

    Args:
        hu: the slice, (X, Y).
        spacing_mm: its pixel spacing along each axis.
    """
    hu, pixel_mm = _downsample_slice(hu, np.maximum(spacing_mm, _MIN_PIXEL_SIZE_MM))
    is_brain = (hu[1:-1] > _BRAIN_RANGE_HU[0]) & (hu[1:-1] < _BRAIN_RANGE_HU[1])
    if not is_brain.any():
        return np.empty(0)
    noise_hu = _MEDIAN_DIFFERENCE_TO_SIGMA * np.median(np.abs(hu[2:] - hu[:-2])[is_brain])
    is_bright = hu > max(_EDGE_HU, SOFT_TISSUE_HU + _EDGE_NOISE_FACTOR * noise_hu)
    labels, region_count = ndimage.label(is_bright, np.ones((3, 3)))
    peaks_hu = np.zeros(region_count + 1)
    np.maximum.at(peaks_hu, labels[is_bright], hu[is_bright])
    areas_mm2 = np.bincount(labels[is_bright], minlength=region_count + 1) * pixel_mm.prod()

    is_bone = (peaks_hu >= _BONE_HU) | (areas_mm2 >= _MAX_VESSEL_AREA_MM2)
    is_fat_or_air = hu < min(_FAT_HU, SOFT_TISSUE_HU - _FAT_NOISE_FACTOR * noise_hu)
    window = 2 * np.rint(_CLEARANCE_MM / pixel_mm).astype(int) + 1
    is_vessel = peaks_hu > max(_MIN_PEAK_HU, SOFT_TISSUE_HU + _PEAK_NOISE_FACTOR * noise_hu)
    is_vessel[labels[ndimage.maximum_filter(is_bone[labels] | is_fat_or_air, window)]] = False
    return peaks_hu[is_vessel]


def _downsample_slice(hu: np.ndarray, spacing_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a smoothed float32 copy with pixels of about `_PIXEL_SIZE_MM`, and their size."""
    factors = np.rint(_PIXEL_SIZE_MM / spacing_mm).clip(1, hu.shape).astype(int)
    x_count, y_count = hu.shape // factors
    blocks = hu[: x_count * factors[0], : y_count * factors[1]].reshape(x_count, factors[0], y_count, factors[1])
    pixel_mm = spacing_mm * factors
    return ndimage.gaussian_filter(blocks.mean((1, 3), np.float32), _SMOOTHING_SIGMA_MM / pixel_mm), pixel_mm
