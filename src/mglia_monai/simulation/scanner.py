"""The scanner: field of view, voxel size, point spread function and noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from mglia_monai.anatomy.attenuation import AIR_HU
from mglia_monai.geometry.grid import Grid, make_affine
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.simulation.filters import blur_array, make_gaussian_kernel

WHOLE_HEAD_MM = (170.0, 210.0, 165.0)
"""The default field of view."""

_HEAD_CENTER_MM = np.array([0, -18, 17])
_HEAD_AND_NECK_PROBABILITY = 0.07
_CROPPED_PROBABILITY = 0.63
_SLICE_SPACING_PROBABILITIES = {0.4: 0.06, 0.5: 0.22, 0.625: 0.3, 0.75: 0.28, 1.0: 0.09, 1.25: 0.05}
_MAX_PHANTOM_SPACING_MM = 0.8
_RESAMPLED_PROBABILITY = 0.2
_RESAMPLED_SPACING_MM = (0.8, 1.0)
_BLUR_SIGMA_MM = (0.2, 0.45, 0.62)  # Minimum, mode and maximum.
_NOISE_HU = (5, 16, 27)
_MAX_HU = 3071
_RAS_TO_LPS = (-1, -1, 1)


@dataclass(frozen=True, eq=False)
class Scanner:
    """The acquisition parameters of one scan.

    Attributes:
        phantom_grid: The grid that anatomy is rasterized on.
        scan_grid: The grid of the output. It covers the same space, with larger voxels for thick slices and for
            scans that were resampled after reconstruction.
        blur_sigmas_mm: The standard deviation of the Gaussian point spread function along each axis, (3,).
        sharpening: The gain of the in-plane unsharp mask; 0 for a smooth reconstruction kernel.
        noise_hu: The standard deviation of the noise on `phantom_grid`, after the blur.
        origin_mm: The world position of the first voxel of the output, (3,).
    """

    phantom_grid: Grid
    scan_grid: Grid
    blur_sigmas_mm: np.ndarray
    sharpening: float
    noise_hu: float
    origin_mm: np.ndarray

    def acquire_image(self, hu: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return int16 HU on `scan_grid` from float32 `hu` on `phantom_grid`, which is overwritten."""
        sigmas_voxels = self.blur_sigmas_mm / self.phantom_grid.spacing_mm
        # Noise is added before the blur, which gives it the correlation of a reconstructed image.
        noise_gain = math.prod(float(np.linalg.norm(make_gaussian_kernel(sigma))) for sigma in sigmas_voxels)
        for plane in hu:
            plane += rng.standard_normal(plane.shape, np.float32) * (self.noise_hu / noise_gain)
        hu = blur_array(hu, sigmas_voxels)
        if self.sharpening:
            hu += self.sharpening * (hu - blur_array(hu, (1, 1, 0)))
        hu = self.resample_to_scan(hu)
        return np.rint(hu, out=hu).clip(AIR_HU, _MAX_HU, out=hu).astype(np.int16)

    def resample_to_scan(self, values: np.ndarray) -> np.ndarray:
        """Interpolate `values` from `phantom_grid` to `scan_grid`. Returns `values` itself if the grids are equal."""
        if self.scan_grid.shape == self.phantom_grid.shape:
            return values
        return resample(Volume(values, self.phantom_grid.affine), self.scan_grid).numpy()

    def make_volume(self, voxels: np.ndarray) -> Volume:
        """Return `voxels` on `scan_grid` as a scanner stores them: axis-aligned, LPS, and starting at `origin_mm`."""
        return Volume(voxels, make_affine(np.diag(self.scan_grid.spacing_mm * _RAS_TO_LPS), self.origin_mm))


def sample_scanner(field_of_view_mm: Sequence[float] | None, rng: np.random.Generator) -> Scanner:
    """Return random acquisition parameters.

    Args:
        field_of_view_mm: The size along R, A and S. A field smaller than `WHOLE_HEAD_MM` is centered nearer to the
            circle of Willis, and a longer one extends toward the chest. None samples a complete head, a head and
            neck, or a cropped field.
        rng: The source of the random parameters.
    """
    size_mm, center_mm = _sample_field_of_view(field_of_view_mm, rng)
    slice_spacing_mm = rng.choice(list(_SLICE_SPACING_PROBABILITIES), p=list(_SLICE_SPACING_PROBABILITIES.values()))
    pixel_spacing_mm = rng.uniform(0.42, 0.62)
    spacing_mm = np.array([pixel_spacing_mm, pixel_spacing_mm, slice_spacing_mm])
    oversampling = np.ceil(spacing_mm / _MAX_PHANTOM_SPACING_MM)
    if rng.random() < _RESAMPLED_PROBABILITY:
        spacing_mm = np.full(3, rng.uniform(*_RESAMPLED_SPACING_MM))
        oversampling = np.full(3, 1.6)
    max_tilt_degrees = 4 if size_mm[2] > WHOLE_HEAD_MM[2] else 14
    rotation = Rotation.from_rotvec(rng.uniform(-max_tilt_degrees, max_tilt_degrees, 3), degrees=True).as_matrix()
    shape = np.rint(size_mm / spacing_mm).astype(int)
    scan_grid = Grid.from_center(center_mm, shape, rotation * spacing_mm * _RAS_TO_LPS)
    return Scanner(
        phantom_grid=scan_grid.resize(np.rint(shape * oversampling)),
        scan_grid=scan_grid,
        blur_sigmas_mm=rng.triangular(*_BLUR_SIGMA_MM) * np.array([1, 1, rng.uniform(0.9, 1.35)]),
        sharpening=max(0.0, rng.uniform(-2.5, 1)),
        noise_hu=rng.triangular(*_NOISE_HU),
        origin_mm=rng.uniform(-100, 100, 3),
    )


def _sample_field_of_view(
    field_of_view_mm: Sequence[float] | None, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the size and the center of the field of view in millimeters."""
    size_mm = np.array(field_of_view_mm or WHOLE_HEAD_MM, float)
    shift_mm = rng.uniform(-2, 2, 3)
    if field_of_view_mm is None:
        variate = rng.random()
        if variate < _HEAD_AND_NECK_PROBABILITY:
            size_mm[2] = rng.uniform(240, 400)
        elif variate < _HEAD_AND_NECK_PROBABILITY + _CROPPED_PROBABILITY:
            size_mm *= rng.uniform(0.45, 0.9, 3)
            shift_mm = rng.uniform(-0.22, 0.22, 3) * size_mm
    center_mm = _HEAD_CENTER_MM * np.minimum(size_mm / WHOLE_HEAD_MM, 1) ** 2 + shift_mm
    center_mm[2] -= max(size_mm[2] - WHOLE_HEAD_MM[2], 0) / 2
    return size_mm, center_mm
