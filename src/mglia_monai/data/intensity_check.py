"""Deciding from a scan's intensities whether it is a CT in Hounsfield units, and how it was preprocessed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import AIR_HU, AIR_THRESHOLD_HU, SOFT_TISSUE_HU
from mglia_monai.geometry.volume import Volume

_SAMPLE_COUNT = 300_000
_MIN_FILL_FRACTION = 0.05
_MAX_8_BIT_RANGE = 255
_MIN_SOFT_TISSUE_PEAK_RATIO = 4  # Of the soft-tissue count to the low-density count; 1.7 in a flat histogram.

# Ranges are half-open.
_FAT_AND_SOFT_TISSUE_RANGE_HU = (-150, 110)
_LOW_DENSITY_RANGE_HU = (-300, -150)  # Above foam and lung, and below fat: a CT has few such voxels.
_PARENCHYMA_RANGE_HU = (15, 150)
_NEAR_ZERO_RANGE_HU = (-10, 13)
_AIR_NOISE_RANGE_HU = (AIR_HU + 1, -850)
_OFFSET_SOFT_TISSUE_RANGE_HU = (1000, 1110)
_OFFSET_LUMEN_RANGE_HU = (1110, 1220)
_FAT_THRESHOLD_HU = -30
_BONE_THRESHOLD_HU = 500
_MAX_PARENCHYMA_MEDIAN_HU = 80
_DENSE_CONTRAST_HU = 60  # Above soft tissue, or above the lower bound of an intensity window.
_MAX_WINDOW_FLOOR_HU = 200
_MIN_SCANNER_CEILING_HU = 2000

# Fractions of the foreground.
_MIN_SOFT_TISSUE_FRACTION = 0.25
_MAX_NEAR_ZERO_FRACTION = 0.35
_MAX_MR_NEGATIVE_FRACTION = 0.1  # Interpolation against air-valued padding leaves a few negative voxels.
_MAX_STRIPPED_BONE_FRACTION = 0.02
_MIN_SATURATED_FRACTION = 0.01

_MAX_DENSE_CORE_FRACTION = 0.25
_MIN_DENSE_CORE_ML = 30
_MIN_STRIPPED_BRAIN_ML = 300


@dataclass(frozen=True, eq=False)
class IntensityCheck:
    """Intensity statistics of a reoriented int16 `scan`, from a strided sample."""

    scan: Volume

    def describe_invalid_units(self) -> str:
        """Return the rejection reason for a scan that is not a CT in Hounsfield units, or an empty string."""
        min_value = int(self._sample[0])
        max_value = int(self._sample[-1])
        if self._has_positive_offset:
            return "its soft tissue lies near 1050, so it lacks the rescale intercept and is not in Hounsfield units"
        if max_value - min_value <= _MAX_8_BIT_RANGE and np.ptp(self.scan.voxels) <= _MAX_8_BIT_RANGE:
            return f"its values span only {min_value} to {max_value}, so it is 8-bit or not in Hounsfield units"
        if self._has_negative_offset:
            return (
                "almost all of it has the attenuation of air, so the rescale intercept was applied twice or it shows "
                "no soft tissue, and it is not a head CT in Hounsfield units"
            )
        if self._resembles_mr:
            return (
                f"its foreground has a median of {np.median(self._foreground):.0f} and lacks the attenuation of air, "
                "fat and brain, so it is MR or another image that is not a CT in Hounsfield units"
            )
        return ""

    @property
    def is_skull_stripped(self) -> bool:
        """Whether a constant background surrounds a brain-sized region without bone, fat or air."""
        foreground_ml = len(self._foreground) / len(self._sample) * self.scan.grid.extent_mm.prod() / 1000
        return bool(
            len(self._foreground) < len(self._sample)
            and self._sample[0] <= 0
            and foreground_ml >= _MIN_STRIPPED_BRAIN_ML
            and np.mean(self._foreground >= min(_BONE_THRESHOLD_HU, self._sample[-1])) < _MAX_STRIPPED_BONE_FRACTION
            and self._negative_fraction < _MAX_MR_NEGATIVE_FRACTION
        )

    @property
    def window_hu(self) -> tuple[int, int] | None:
        """The minimum and maximum if the values were clipped to an intensity window; otherwise None."""
        min_value = int(self._sample[0])
        max_value = int(self._sample[-1])
        # A constant minimum of 0 is the background of a masked scan.
        has_floor = min_value > AIR_THRESHOLD_HU and min_value != 0 and self._is_fill_value(min_value)
        saturated_count = _count_in_range(self._sample, (max_value, max_value + 1))
        has_ceiling = max_value < _MIN_SCANNER_CEILING_HU and (
            saturated_count > _MIN_SATURATED_FRACTION * len(self._foreground)
        )
        return (min_value, max_value) if has_floor or has_ceiling else None

    @cached_property
    def _sample(self) -> np.ndarray:
        """Sorted voxel values. The stride is in voxels, because the header's spacing may be wrong."""
        stride = max(round(np.cbrt(self.scan.voxels.size / _SAMPLE_COUNT)), 1)
        return np.sort(self.scan.voxels[::stride, ::stride, ::stride], axis=None, kind="stable").astype(np.int32)

    @cached_property
    def _foreground(self) -> np.ndarray:
        """The sorted sample without the constants that padding and masking write: 0, and a negative minimum."""
        fill_values = [value for value in (min(self._sample[0], 0), 0) if self._is_fill_value(value)]
        foreground = self._sample[~np.isin(self._sample, fill_values)]
        return foreground if len(foreground) else self._sample

    @property
    def _negative_fraction(self) -> float:
        return float(np.mean(self._foreground < _FAT_THRESHOLD_HU))

    @property
    def _has_positive_offset(self) -> bool:
        has_air = _count_in_range(self._sample, _AIR_NOISE_RANGE_HU) > 0.01 * len(self._sample)
        min_peak_count = max(0.1 * len(self._sample), 4 * _count_in_range(self._sample, _OFFSET_LUMEN_RANGE_HU))
        return not has_air and _count_in_range(self._sample, _OFFSET_SOFT_TISSUE_RANGE_HU) > min_peak_count

    @property
    def _has_negative_offset(self) -> bool:
        """Whether soft tissue lies near -1000, which leaves only the flat histogram of bone above air."""
        tissue_count = int(np.count_nonzero(self._sample >= AIR_THRESHOLD_HU))
        soft_tissue_count = _count_in_range(self._sample, _FAT_AND_SOFT_TISSUE_RANGE_HU)
        low_density_count = _count_in_range(self._sample, _LOW_DENSITY_RANGE_HU)
        is_mostly_air = _count_in_range(self._sample, _AIR_NOISE_RANGE_HU) > tissue_count
        return is_mostly_air and soft_tissue_count <= _MIN_SOFT_TISSUE_PEAK_RATIO * low_density_count

    @property
    def _resembles_mr(self) -> bool:
        """Whether the foreground has almost no air or fat, and is not that of a cropped, masked or windowed CT."""
        if self._negative_fraction > _MAX_MR_NEGATIVE_FRACTION:
            return False
        min_value = int(self._sample[0])
        is_brain_clipped = 0 < min_value <= _MAX_WINDOW_FLOOR_HU and self._is_fill_value(min_value)
        if self._has_dense_core(max(min_value if is_brain_clipped else 0, SOFT_TISSUE_HU) + _DENSE_CONTRAST_HU):
            return True
        if is_brain_clipped and min_value >= _PARENCHYMA_RANGE_HU[0]:
            return False
        foreground = self._foreground
        if _count_in_range(foreground, _FAT_AND_SOFT_TISSUE_RANGE_HU) < _MIN_SOFT_TISSUE_FRACTION * len(foreground):
            return True
        # The air around the head in a magnitude image is noise just above 0.
        if not is_brain_clipped and (
            _count_in_range(foreground, _NEAR_ZERO_RANGE_HU) > _MAX_NEAR_ZERO_FRACTION * len(foreground)
        ):
            return True
        parenchyma = foreground[slice(*np.searchsorted(foreground, _PARENCHYMA_RANGE_HU))]
        return len(parenchyma) == 0 or bool(np.median(parenchyma) > _MAX_PARENCHYMA_MEDIAN_HU)

    def _has_dense_core(self, threshold_hu: float) -> bool:
        """Return whether the voxels above `threshold_hu` form a solid body. In a head CT they form shells and tubes."""
        downsampled = self.scan.downsampled
        is_dense = downsampled.voxels > threshold_hu
        core_count = ndimage.binary_erosion(is_dense, iterations=2).sum()
        core_ml = core_count * downsampled.grid.voxel_volume_mm3 / 1000
        return bool(core_ml > _MIN_DENSE_CORE_ML and core_count > _MAX_DENSE_CORE_FRACTION * is_dense.sum())

    def _is_fill_value(self, value: int) -> bool:
        return _count_in_range(self._sample, (value, value + 1)) >= _MIN_FILL_FRACTION * len(self._sample)


def _count_in_range(sorted_values: np.ndarray, value_range: tuple[int, int]) -> int:
    return int(np.ptp(np.searchsorted(sorted_values, value_range)))
