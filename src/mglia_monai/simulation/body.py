"""The face, the neck and the chest, down to the aortic arch."""

import numpy as np

from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.tubes import (
    SIDES,
    Tube,
    normalize_vectors,
    rasterize_tubes,
    sample_random_walk,
)
from mglia_monai.simulation.phantom import Phantom, sample_random_field

CERVICAL_CAROTID_END_MM = np.array([24, -8, -80])
"""Where the internal carotid artery of the neck joins that of the head."""
CERVICAL_VERTEBRAL_END_MM = np.array([14, -30, -72])
"""Where the vertebral artery of the neck joins that of the head."""

# The elliptical cross-section of the body at each of `_SECTION_Z_MM`.
_SECTION_Z_MM = (-270, -215, -170, -120, -95, -20, -5)
_SECTION_HALF_WIDTHS_MM = (165, 150, 58, 55, 62, 68, 1)
_SECTION_HALF_DEPTHS_MM = (105, 75, 56, 58, 88, 95, 1)
_SECTION_CENTERS_Y_MM = (-30, -35, -22, -15, 0, -8, -8)

_MUSCLE_HU = 55
_FAT_HU = -90
_LUNG_HU = -850
_AIR_HU = -1000
_MAX_REPLACED_HU = -50
_CORTEX_THICKNESS_MM = 1.3
_FIRST_VERTEBRA_Z_MM = -66
_VERTEBRA_SPACING_MM = 17
_VERTEBRAL_ARCH_MM = np.array([(6, -3, 0), (14, -12, 1), (10, -23, 0), (0, -27, -2), (0, -38, -7)])
_TRANSVERSE_PROCESS_MM = np.array([(1, 0, 0), (6, -1, 0), (24, -3, 0)])
_AORTIC_ARCH_MM = ((12, 15, -400), (8, 12, -290), (-12, -20, -268), (-25, -62, -300), (-22, -65, -400))


def add_body(phantom: Phantom, cortex_hu: float, marrow_hu: float, rng: np.random.Generator) -> None:
    """Replace the air below the skull with muscle, fat, lungs, an airway, a mandible, clavicles and a spine."""
    _add_soft_tissue(phantom, rng)
    airway = Tube.from_knots([(0, 45, -42), (0, 12, -55), (0, 6, -120), (0, -5, -300)], 7, 6, 8, 9)
    phantom.fill_region([airway], _AIR_HU)
    bones = _sample_bones(phantom.grid.corners_mm[:, 2].min(), rng)
    phantom.fill_region([bones], 0.8 * cortex_hu)
    marrow = rasterize_tubes([bones.offset_surface(-_CORTEX_THICKNESS_MM)], phantom.grid)
    phantom.fill_region(marrow, rng.normal(marrow_hu, 130, len(marrow.flat_indices)))


def sample_neck_arteries(rng: np.random.Generator) -> list[Tube]:
    """Return the extracranial arteries: the aortic arch, and the carotid, subclavian and vertebral arteries."""
    tubes = [Tube.from_knots(_AORTIC_ARCH_MM, 15, 12)]
    for side in SIDES:
        bifurcation_mm = rng.normal((27, 0, -130), 4)
        common_mm = [(5, 5, -275), (24, 3, -205), bifurcation_mm]
        internal_mm = [bifurcation_mm, rng.normal((29, -7, -108), 3), CERVICAL_CAROTID_END_MM]
        subclavian_mm = [(0, -8, -272), (35, -8, -228), (130, -10, -232)]
        vertebral_mm = [(32, -9, -229), (16, -30, -170), rng.normal((24, -22, -88), 2), CERVICAL_VERTEBRAL_END_MM]
        external = Tube.from_knots([bifurcation_mm, (33, 8, -100), (50, -3, -65), (72, 2, -15)] * side, 2.4, 1.6, 1)
        tubes += [
            Tube.from_knots(common_mm * side, 4.5, 3.4, 3.6),
            Tube.from_knots(internal_mm * side, 4, 4.4, 2.7, 2.4, 2.3),
            Tube.from_knots(subclavian_mm * side, 5, 4),
            Tube.from_knots(vertebral_mm * side, 1.8),
            external,
        ]
        for origin_mm in rng.choice(external.points_mm, 5):
            knots_mm = sample_random_walk(origin_mm, normalize_vectors(rng.normal((0, 0.7, 0), 0.6)), 7, 5, rng)
            tubes.append(Tube.from_knots(knots_mm, rng.uniform(0.8, 1.5), 0.5))
    return tubes


def _add_soft_tissue(phantom: Phantom, rng: np.random.Generator) -> None:
    grid = phantom.grid.resize(np.ceil(np.divide(phantom.grid.shape, 3)))
    x, y, z = np.moveaxis(grid.voxel_to_world(np.moveaxis(np.indices(grid.shape), 0, -1)), -1, 0)
    half_width_mm = np.interp(z, _SECTION_Z_MM, _SECTION_HALF_WIDTHS_MM)
    half_depth_mm = np.interp(z, _SECTION_Z_MM, _SECTION_HALF_DEPTHS_MM)
    center_y_mm = np.interp(z, _SECTION_Z_MM, _SECTION_CENTERS_Y_MM)
    relative_radius = np.hypot(x / half_width_mm, (y - center_y_mm) / half_depth_mm)
    is_muscle = (relative_radius < 0.88) & (sample_random_field(grid, 12, rng) <= 0.6)
    hu = np.where(is_muscle, _MUSCLE_HU, _FAT_HU)
    hu[(relative_radius >= 1) | (z > _SECTION_Z_MM[-1])] = _AIR_HU
    hu[np.linalg.norm([(np.abs(x) - 78) / 55, (y + 35) / 72, (z + 345) / 125], axis=0) < 1] = _LUNG_HU
    body_hu = resample(Volume(hu, grid.affine), phantom.grid).numpy()
    np.copyto(phantom.hu, body_hu, where=(phantom.hu < _MAX_REPLACED_HU) & (body_hu > phantom.hu))


def _sample_bones(min_z_mm: float, rng: np.random.Generator) -> Tube:
    """Return the mandible, the clavicles, and the vertebrae down to `min_z_mm`."""
    bones = []
    for side in SIDES:
        bones.append(Tube.from_knots([(50, 2, -42), (44, 12, -92), (22, 58, -108), (0, 68, -110)] * side, 4, 6, 8))
        bones.append(Tube.from_knots([(15, 30, -235), (80, 15, -215), (140, -25, -200)] * side, 8, 6, 7))
        for z_mm in range(_FIRST_VERTEBRA_Z_MM, int(min_z_mm) - _VERTEBRA_SPACING_MM, -_VERTEBRA_SPACING_MM):
            distance_mm = _FIRST_VERTEBRA_Z_MM - z_mm
            center_mm = rng.normal((0, -16 - 0.16 * distance_mm if z_mm > -300 else -16, z_mm), 1)
            scale = 1 + distance_mm / 350
            bones.append(Tube.from_knots(center_mm + scale * side * _VERTEBRAL_ARCH_MM, 4 * scale, 3, 2.5))
            bones.append(Tube.from_knots(center_mm + scale * side * _TRANSVERSE_PROCESS_MM, 7, 5, 2.5))
    return Tube.from_tubes(bones)
