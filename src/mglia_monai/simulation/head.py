"""A head without vessels: a synthetic one, or a real non-contrast CT."""

from functools import cached_property

import numpy as np
from scipy import ndimage

from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.tubes import (
    SIDES,
    Tube,
    normalize_vectors,
    sample_sphere_cluster,
)
from mglia_monai.simulation.body import add_body
from mglia_monai.simulation.filters import blur_array
from mglia_monai.simulation.phantom import Phantom, sample_random_field

CAVITY_CENTER_MM = np.array([0, -20, 20])
"""The center of the ellipsoid that approximates the cranial cavity."""

_CAVITY_RADII_MM = np.array([66, 86, 70])
# The height of the cavity's floor at the posterior fossa, the clivus, the middle fossa and the orbital roofs.
_FLOOR_Y_MM = (-34, -6, 12, 30)
_FLOOR_Z_MM = (-52, -22, -22, -4)
# The boundaries of brain, inner table, diploe, outer table, scalp, fat and air, in skull thicknesses.
_LAYER_DEPTHS = (-0.08, 0.02, 0.2, 0.28, 0.72, 0.8, 0.98, 1.08, 1.45, 1.55, 1.95, 2.1)
_SUPERFICIAL_LAYERS_HU = (45, 45, -80, -80, -1000)
_DIPLOE_TEXTURE_HU = 170
_SOFT_TISSUE_TEXTURE_HU = 3
_AIR_CELL_HU = -950
_MIN_BONE_HU = 100
_INNER_TABLE_HU = 200
_SYNTHETIC_SPACING_MM = 1.0
_SLAB_VOXELS = 8

_SKULL_GRID = Grid.from_center((0, -15, 10), (64, 80, 72), 3 * np.eye(3))
_DOWNSAMPLED_GRID = Grid.from_center(CAVITY_CENTER_MM, (80, 100, 84), 2 * np.eye(3))


class Head:
    """A synthetic head: an ellipsoid with a stepped floor, in layers of bone, scalp and fat.

    Attributes:
        scale_factors: The head's size along each axis relative to the templates, (3,).
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.scale_factors = rng.uniform(0.92, 1.05, 3)
        self._skull_thickness_mm = rng.uniform(4, 8)
        self._brain_hu = rng.uniform(24, 48)
        self._cortex_hu = rng.uniform(900, 1700)
        self._marrow_hu = rng.uniform(150, 650)
        self._seed = int(rng.integers(2**31))

    @cached_property
    def downsampled(self) -> Volume:
        """The attenuation of the complete cranium at 2 mm, whatever the scan's field of view."""
        return Volume(self.render_hu(_DOWNSAMPLED_GRID), _DOWNSAMPLED_GRID.affine)

    def compute_depth_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the approximate signed distance of `points_mm`, (..., 3), to the cavity's wall; positive inside."""
        x, y, z = np.moveaxis(points_mm / self.scale_factors, -1, 0)
        floor_z_mm = np.interp(np.where(y < 0, y + 0.45 * np.abs(x), y), _FLOOR_Y_MM, _FLOOR_Z_MM)
        return np.minimum(self._compute_vault_depth_mm(points_mm), 0.8 * (z - floor_z_mm))

    def render_hu(self, grid: Grid) -> np.ndarray:
        """Return float32 attenuation on `grid`. The skull's shape is the same on every grid; its texture is not."""
        rng = np.random.default_rng([self._seed, 1])
        coarse_grid = grid.resize(np.ceil(grid.shape * np.minimum(grid.spacing_mm / _SYNTHETIC_SPACING_MM, 1)))
        depth = _resample_in_slabs(self._layer_depth, coarse_grid)
        bone_hu = np.repeat([self._cortex_hu, self._marrow_hu, self._cortex_hu], 2)
        hu = np.interp(depth, _LAYER_DEPTHS, [self._brain_hu, *bone_hu, *_SUPERFICIAL_LAYERS_HU]).astype(np.float32)
        texture_hu = np.where((depth > 0.25) & (depth < 0.75), np.float32(_DIPLOE_TEXTURE_HU), _SOFT_TISSUE_TEXTURE_HU)
        phantom = Phantom(hu + texture_hu * sample_random_field(coarse_grid, 1.6, rng), coarse_grid)
        add_body(phantom, self._cortex_hu, self._marrow_hu, rng)
        self._add_skull_base(phantom)
        return resample(Volume(phantom.hu, coarse_grid.affine), grid).numpy()

    def project_to_inner_table(self, knots_mm: np.ndarray, inset_mm: float) -> np.ndarray:
        """Project a path from the cavity's center onto the inner table of the skull.

        Args:
            knots_mm: The knots of the path, (K, 3).
            inset_mm: The distance to keep from the bone.

        Returns:
            Points about 5 mm apart, (N, 3).
        """
        directions = normalize_vectors(Tube.from_knots(knots_mm, 14).points_mm - CAVITY_CENTER_MM)
        ellipsoid_mm = 1 / np.linalg.norm(directions / _CAVITY_RADII_MM, axis=1)
        distances_mm = ellipsoid_mm[:, None] * np.linspace(0.72, 1.08, 50)
        rays = self.downsampled.grid.world_to_voxel(CAVITY_CENTER_MM + directions[:, None] * distances_mm[..., None])
        hu = ndimage.map_coordinates(self.downsampled.voxels, np.moveaxis(rays, -1, 0), order=1, mode="nearest")
        is_bone = hu > _INNER_TABLE_HU
        is_bone[:, -1] = True
        bone_mm = ndimage.median_filter(distances_mm[range(len(rays)), is_bone.argmax(1)], 5, mode="nearest")
        bone_mm = ndimage.gaussian_filter1d(bone_mm, 1, mode="nearest")
        return CAVITY_CENTER_MM + directions * (bone_mm - inset_mm)[:, None]

    @cached_property
    def _layer_depth(self) -> Volume:
        """The distance outward from the cavity's wall, in local skull thicknesses."""
        rng = np.random.default_rng(self._seed)
        points_mm = _SKULL_GRID.voxel_to_world(np.moveaxis(np.indices(_SKULL_GRID.shape), 0, -1))
        noise = rng.standard_normal((2, *_SKULL_GRID.shape), np.float32)
        ripple, log_thickness = (19 * blur_array(field, (2, 2, 2)) for field in noise)
        vault_depth_mm = self._compute_vault_depth_mm(points_mm)
        depth_mm = self.compute_depth_mm(points_mm) + 0.7 * ripple
        base_weight = np.clip((vault_depth_mm - depth_mm) / 8, 0, 1)  # 1 in the skull base, 0 in the vault.
        thickness_mm = self._skull_thickness_mm * (1 + base_weight) * np.exp(0.4 * np.minimum(log_thickness, 0.2))
        depth = np.minimum(-depth_mm / thickness_mm, np.maximum(1.2, -vault_depth_mm / self._skull_thickness_mm))
        return Volume(depth.astype(np.float32), _SKULL_GRID.affine)

    def _add_skull_base(self, phantom: Phantom) -> None:
        """Add the dorsum sellae, the sphenoid wings, the petrous ridges, the mastoid cells and the sphenoid sinus."""
        rng = np.random.default_rng([self._seed, 2])
        bones = [Tube.from_knots(rng.normal([(-6, -5, -11), (6, -5, -11)], 1), 2.2, 1.5, 2.2)]
        air_cells = []
        for side in SIDES:
            wing_mm = rng.normal([(45, 28, -3), (22, 18, -8), (16, 7, -10)] * side, 1.5)
            bones.append(Tube.from_knots(wing_mm, 1, 3, 1.6))
            bones.append(Tube.from_knots(rng.normal([(5, -5, -11), (4, -7, -24)] * side, 1), 1.5, 3))
            bones.append(Tube.from_knots(rng.normal([(22, -12, -29), (58, -38, -27)] * side, 2), 5, 10))
            for center_mm in rng.normal((52, -32, -33) * side, 6, (40, 3)):
                air_cells.append(sample_sphere_cluster(center_mm, rng.uniform(1, 2.5), rng))
            air_cells.append(sample_sphere_cluster((4, 18, -31) * side, rng.uniform(4, 8), rng))
        phantom.fill_region(bones, self._cortex_hu * rng.uniform(0.45, 1), preserve_bone_and_air=True)
        phantom.fill_region(air_cells, _AIR_CELL_HU)

    def _compute_vault_depth_mm(self, points_mm: np.ndarray) -> np.ndarray:
        relative = (points_mm / self.scale_factors - CAVITY_CENTER_MM) / _CAVITY_RADII_MM
        return (1 - np.linalg.norm(relative, axis=-1)) * _CAVITY_RADII_MM.mean()


class RealHead(Head):
    """A non-contrast head CT with random scale, mirroring and bone density, continued below by the synthetic body.

    Args:
        ct: Attenuation in HU, with the world origin at the circle of Willis.
        rng: The source of the random parameters.
    """

    def __init__(self, ct: Volume, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._ct = Volume(ct.voxels, np.diag([*(self.scale_factors * SIDES[rng.integers(2)]), 1]) @ ct.affine)
        self._bone_density = np.exp(rng.uniform(-0.3, 0.3))
        self._bone_noise_hu = max(0.0, rng.uniform(-150, 250))

    def render_hu(self, grid: Grid) -> np.ndarray:
        """Return float32 attenuation on `grid`, whose last axis points approximately superior."""
        rng = np.random.default_rng(self._seed)
        hu = _resample_in_slabs(self._ct, grid)
        bone_indices = np.flatnonzero(hu > _MIN_BONE_HU)
        excess_hu = hu.take(bone_indices) - _MIN_BONE_HU
        noise_hu = self._bone_noise_hu * rng.standard_normal(len(bone_indices), np.float32)
        hu.put(bone_indices, _MIN_BONE_HU + self._bone_density * excess_hu + np.minimum(excess_hu / 200, 1) * noise_hu)
        slice_centers = np.outer(range(grid.shape[2]), (0, 0, 1)) + [*np.divide(grid.shape[:2], 2), 0]
        is_below_ct = grid.voxel_to_world(slice_centers)[:, 2] < self._ct.grid.corners_mm[:, 2].min()
        if slice_count := int(is_below_ct.sum()):
            hu[..., :slice_count] = super().render_hu(grid.crop(make_box((0, 0, 0), (*grid.shape[:2], slice_count))))
        return hu


def _resample_in_slabs(volume: Volume, grid: Grid) -> np.ndarray:
    """Resample in slabs, because an oblique `grid` needs three coordinates in memory for each voxel."""
    values = np.empty(grid.shape, np.float32)
    for start in range(0, grid.shape[0], _SLAB_VOXELS):
        box = make_box((start, 0, 0), np.minimum((start + _SLAB_VOXELS, *grid.shape[1:]), grid.shape))
        values[box] = resample(volume, grid.crop(box)).numpy()
    return values
