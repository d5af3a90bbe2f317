"""The region of interest around a lesion, resampled to a fine isotropic grid and classified by tissue."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import SOFT_TISSUE_HU
from mglia_monai.geometry.grid import NEGLIGIBLE_VOXELS, Grid
from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume

SCANNER_BLUR_SIGMA_VOXELS = 0.5
"""The Gaussian blur that approximates a scanner's point spread function."""

_LUMEN_PERCENTILE = 80
_MIN_ENHANCED_LUMEN_HU = 110
_MIN_BONE_HU = 650
_MIN_BONE_TO_LUMEN_RATIO = 1.5
_BONE_MARGIN_MM = 0.8
_MIN_VESSEL_DIAMETER_MM = 0.8


@dataclass(frozen=True, eq=False)
class LesionROI:
    """A lesion and the enhanced vessels around it. All arrays are on `grid`.

    Attributes:
        grid: an isotropic grid along the scan's axes.
        hu: the interpolated scan.
        mask_fraction: the fraction of each voxel that the mask covers.
        lesion_fraction: `mask_fraction`, blurred approximately as a scanner does.
        lumen_fraction: the fraction of each voxel that is enhanced lumen, judged by `hu`.
        is_vessel: whether a voxel is enhanced lumen outside the lesion.
        lumen_hu: the attenuation of the lesion's interior.
    """

    grid: Grid
    hu: np.ndarray
    mask_fraction: np.ndarray
    lesion_fraction: np.ndarray
    lumen_fraction: np.ndarray
    is_vessel: np.ndarray
    lumen_hu: float

    @classmethod
    def from_lesion(
        cls, lesion: Lesion, scan: Volume, margin_mm: float, min_spacing_mm: float, max_size: int
    ) -> LesionROI:
        """Resample and classify the region around `lesion`.

        Args:
            lesion: a lesion on the grid of `scan`.
            scan: Hounsfield units.
            margin_mm: the padding around the lesion's bounding box.
            min_spacing_mm: the spacing of the grid, unless `max_size` requires a larger one.
            max_size: the maximum voxel count along each axis.
        """
        mask = lesion.to_mask()
        scan_spacing_mm = scan.grid.spacing_mm
        extent_mm = mask.grid.extent_mm + 2 * margin_mm
        spacing_mm = max(min_spacing_mm, extent_mm.max() / max_size)
        shape = np.ceil(extent_mm / spacing_mm - NEGLIGIBLE_VOXELS).astype(int).clip(2)
        grid = Grid.from_center(mask.grid.corners_mm.mean(0), shape, scan.affine[:3, :3] / scan_spacing_mm * spacing_mm)
        hu = resample(scan, grid).numpy()
        mask_fraction = resample(mask, grid).numpy()
        if is_undersampled(lesion, grid):
            mask_fraction = np.maximum(mask_fraction, _bin_lesion(lesion, grid))
        lesion_fraction = ndimage.gaussian_filter(
            mask_fraction, SCANNER_BLUR_SIGMA_VOXELS * scan_spacing_mm / spacing_mm
        )

        lumen_hu = float(np.percentile(scan.voxels[lesion.array_index], _LUMEN_PERCENTILE))
        if (
            lumen_hu < _MIN_ENHANCED_LUMEN_HU
        ):  # The lumen fraction would be noise, so the mask alone defines the lesion.
            return cls(grid, hu, mask_fraction, lesion_fraction, lesion_fraction, np.zeros(grid.shape, bool), lumen_hu)
        lumen_fraction = ((hu - SOFT_TISSUE_HU) / (lumen_hu - SOFT_TISSUE_HU)).clip(0, 1)
        is_bone = ndimage.binary_dilation(
            hu > max(_MIN_BONE_TO_LUMEN_RATIO * lumen_hu, _MIN_BONE_HU),
            iterations=round(_BONE_MARGIN_MM / spacing_mm) or 1,
        )
        # Blur is linear, so subtracting the lesion's fraction leaves the vessel's, without a fillet between the two.
        is_vessel = (lumen_fraction - lesion_fraction > 0.5) & ~is_bone
        _clear_outside_scan(is_vessel, grid, scan.grid)
        # A mask rarely follows the wall exactly, and the thin enhanced shell that it leaves is not a vessel.
        is_vessel = ndimage.binary_opening(is_vessel, iterations=round(_MIN_VESSEL_DIAMETER_MM / 2 / spacing_mm) or 1)
        return cls(grid, hu, mask_fraction, lesion_fraction, lumen_fraction, is_vessel, lumen_hu)

    @property
    def spacing_mm(self) -> float:
        """The spacing of `grid`."""
        return float(self.grid.spacing_mm[0])

    @property
    def is_enhanced(self) -> bool:
        """Whether the lesion contains contrast. If not, `is_vessel` is empty."""
        return self.lumen_hu >= _MIN_ENHANCED_LUMEN_HU

    @property
    def half_maximum_hu(self) -> float:
        """The attenuation midway between soft tissue and lumen, at which a blurred wall lies."""
        return (self.lumen_hu + SOFT_TISSUE_HU) / 2

    def interpolate_values(self, values: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
        """Return the (N,) trilinear samples of `values`, an array on `grid`, at the (N, 3) `points_mm`."""
        return ndimage.map_coordinates(values, self.grid.world_to_voxel(points_mm).T, order=1, mode="nearest")


def is_undersampled(lesion: Lesion, grid: Grid) -> bool:
    """Return whether the isotropic `grid` is so much coarser than the lesion's that it could miss thin parts."""
    return bool(grid.spacing_mm[0] > 1.5 * lesion.grid.spacing_mm.min())


def _bin_lesion(lesion: Lesion, grid: Grid) -> np.ndarray:
    """Return the lesion's fraction of each voxel of the coarser `grid`."""
    indices = np.rint(grid.world_to_voxel(lesion.grid.voxel_to_world(lesion.indices))).astype(int)
    counts = np.bincount(np.ravel_multi_index(indices.T, grid.shape, mode="clip"), minlength=np.prod(grid.shape))
    fractions = counts.reshape(grid.shape) * lesion.grid.voxel_volume_mm3 / grid.voxel_volume_mm3
    return fractions.clip(max=1).astype(np.float32)


def _clear_outside_scan(mask: np.ndarray, grid: Grid, scan_grid: Grid) -> None:
    """Clear the planes of `mask` beyond the parallel `scan_grid`, where resampling only replicates the edge voxels."""
    for axis, step in enumerate(np.eye(3)):
        points_mm = grid.voxel_to_world(np.outer(np.arange(grid.shape[axis]), step))
        margin_voxels = np.where(step, -0.5, -np.inf)  # Tests this axis only.
        np.moveaxis(mask, axis, 0)[~scan_grid.contains_points(points_mm, margin_voxels)] = False
