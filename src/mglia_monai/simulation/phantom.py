"""The phantom: the attenuation map that anatomy is rasterized into, before the scanner's blur and noise."""

from collections.abc import Sequence

import numpy as np

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.interpolation import interpolate_points
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.tubes import Region, Tube, rasterize_tubes

_MIN_TISSUE_HU = -300
_INTERPOLATION_GAIN = 1.8  # Trilinear interpolation divides the standard deviation of white noise by this factor.


class Phantom:
    """An attenuation map that is modified in place.

    Args:
        hu: C-contiguous float32 attenuation on `grid`.
        grid: A grid with orthogonal axes.
    """

    def __init__(self, hu: np.ndarray, grid: Grid) -> None:
        self.hu = hu
        self.grid = grid

    def fill_region(
        self, shape: Region | Sequence[Tube], hu: float | np.ndarray, preserve_bone_and_air: bool = False
    ) -> Region:
        """Blend `hu` into the voxels of `shape`, in proportion to their occupancy.

        Args:
            shape: A region, or tubes to rasterize.
            hu: One value, or one for each voxel of the region.
            preserve_bone_and_air: Skip air, and voxels whose attenuation exceeds `hu`.

        Returns:
            The voxels that were filled.
        """
        indices, fractions = shape if isinstance(shape, Region) else rasterize_tubes(shape, self.grid)
        previous_hu = self.hu.take(indices)
        blended_hu = previous_hu + fractions * (hu - previous_hu)
        if preserve_bone_and_air:
            is_filled = (previous_hu <= blended_hu) & (previous_hu >= _MIN_TISSUE_HU)
            indices = indices[is_filled]
            fractions = fractions[is_filled]
            blended_hu = blended_hu[is_filled]
        self.hu.put(indices, blended_hu)
        return Region(indices, fractions)

    def get_positions(self, region: Region) -> np.ndarray:
        """Return the voxel centers of `region` in millimeters, (N, 3)."""
        return self.grid.voxel_to_world(np.transpose(np.unravel_index(region.flat_indices, self.grid.shape)))

    def sample_texture(self, region: Region, correlation_mm: float, rng: np.random.Generator) -> np.ndarray:
        """Return the values of a random field at the voxels of `region`. See `sample_random_field`."""
        if not len(region.flat_indices):
            return np.zeros(0, np.float32)
        voxels = np.array(np.unravel_index(region.flat_indices, self.grid.shape))
        coordinates = (voxels - voxels.min(1, keepdims=True)) * (self.grid.spacing_mm / correlation_mm)[:, None]
        noise = rng.standard_normal(coordinates.max(1).astype(int) + 2, np.float32)
        return _INTERPOLATION_GAIN * interpolate_points(noise, coordinates)


def sample_random_field(grid: Grid, correlation_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Return a float32 field on `grid` with mean 0, standard deviation about 1 and the given correlation length."""
    shape = np.maximum(np.rint(grid.spacing_mm * grid.shape / correlation_mm), 2).astype(int)
    noise = Volume(_INTERPOLATION_GAIN * rng.standard_normal(shape, np.float32), grid.resize(shape).affine)
    return resample(noise, grid).numpy()
