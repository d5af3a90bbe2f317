"""Structures that resemble or obscure aneurysms: arterial variants, calcifications, bone, hemorrhage and metal."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from mglia_monai.insertion.distractors import make_crossing_vessel, make_infundibulum, make_loop, make_plaque
from mglia_monai.insertion.placement import find_sphere_box
from mglia_monai.insertion.tubes import (
    SIDES,
    Region,
    Tube,
    normalize_vectors,
    rasterize_tubes,
    sample_perpendicular,
    sample_sphere_cluster,
)
from mglia_monai.simulation.phantom import Phantom

# The pineal gland, the choroid plexuses and the falx.
_CALCIFICATION_SITES_MM = ((0, -32, 12), (25, -38, 15), (-25, -38, 15), (0, 35, 45))
_SIPHON_BOUNDS_MM = ((5, -8, -26), (22, 18, -6))
_CLINOID_SEGMENT_MM = np.array([12, 9, -9])
_SELLA_MM = np.array([0, 3, -14])
_SELLAR_RADIUS_MM = 26
_MIN_BONE_HU = 100
_MIN_METAL_DISTANCE_MM = 14
_STREAK_ANGLE_COUNT = 90


class WallSite(NamedTuple):
    """A point on an arterial wall, with the unit vectors out of the wall and along the artery."""

    point_mm: np.ndarray
    normal: np.ndarray
    tangent: np.ndarray


def sample_wall_sites(
    centerline: Tube, count: int | np.integer, min_radius_mm: float, rng: np.random.Generator
) -> list[WallSite]:
    """Return up to `count` random sites on the arteries of `centerline` whose radius is at least `min_radius_mm`."""
    candidates = np.flatnonzero(centerline.radii_mm >= min_radius_mm)
    sites = []
    for index in rng.choice(candidates, min(count, len(candidates))):
        center_mm = centerline.points_mm[index]
        segment_mm = centerline.select_near(center_mm, 2.5).points_mm
        tangent = np.linalg.svd(segment_mm - segment_mm.mean(0))[2][0]
        normal = sample_perpendicular(tangent, rng)
        sites.append(WallSite(center_mm + centerline.radii_mm[index] * normal, normal, tangent))
    return sites


def sample_infundibula(centerline: Tube, rng: np.random.Generator) -> list[Tube]:
    """Return two to five infundibula on the large arteries of `centerline`."""
    sites = sample_wall_sites(centerline, rng.integers(2, 6), 1.3, rng)
    return [tube for site in sites for tube in make_infundibulum(*site, rng)]


def sample_loops(centerline: Tube, rng: np.random.Generator) -> list[Tube]:
    """Return looping branches of `centerline`, and vessels that cross its arteries."""
    tubes = []
    for site in sample_wall_sites(centerline, rng.integers(3, 8), 0.8, rng):
        tubes += make_loop(*site, rng)
    for site in sample_wall_sites(centerline, rng.integers(2, 6), 0.8, rng):
        tubes += make_crossing_vessel(*site, rng)
    return tubes


def add_calcifications(phantom: Phantom, centerline: Tube, artery_hu: float, rng: np.random.Generator) -> list[Region]:
    """Add physiological and scattered calcifications, and plaques in arterial walls, and return their regions."""
    regions = []
    for site_mm in (*_CALCIFICATION_SITES_MM, *rng.normal((0, -15, 15), 30, (10, 3))):
        if rng.random() < 0.7:
            cluster = sample_sphere_cluster(rng.normal(site_mm, 2.5), rng.uniform(0.8, 3.4), rng)
            regions.append(phantom.fill_region([cluster], rng.uniform(150, 1000), preserve_bone_and_air=True))
    siphons = Tube.from_tubes([centerline.select_in_bounds(_SIPHON_BOUNDS_MM, side, 1.4) for side in SIDES])
    sites = sample_wall_sites(centerline, rng.integers(1, 6), 1.4, rng)
    for site in sites + sample_wall_sites(siphons, rng.integers(1, 8), 1.4, rng):
        regions.append(phantom.fill_region(make_plaque(*site, rng), max(1.7 * artery_hu, rng.uniform(550, 1700))))
    return regions


def add_bony_prominences(phantom: Phantom, rng: np.random.Generator) -> None:
    """Add rounded bone on, beside and inside the skull, mostly near the circle of Willis."""
    subsampled_hu = phantom.hu[::3, ::3, ::3]
    points_mm = phantom.grid.voxel_to_world(3 * np.argwhere((subsampled_hu > 150) & (subsampled_hu < 500)))
    if not len(points_mm):
        return
    weights = np.exp(-np.linalg.norm(points_mm, axis=1) / 25)
    for point_mm in rng.choice(points_mm, 25, p=weights / weights.sum()):
        cluster = sample_sphere_cluster(rng.normal(point_mm, 1.5), rng.uniform(1, 3.5), rng)
        phantom.fill_region([cluster], rng.uniform(250, 1200), preserve_bone_and_air=True)


def add_trabecular_clinoids(phantom: Phantom, centerline: Tube, artery_hu: float, rng: np.random.Generator) -> None:
    """Add clinoid processes and a dorsum sellae with a thin cortex and marrow near `artery_hu`.

    Each anterior clinoid process touches the lateral wall of the carotid siphon of `centerline`.
    """
    if rng.random() < 0.5:
        _demineralize_sella(phantom, rng)
    bones = [Tube.from_knots(rng.normal([(-7, -3, -10), (0, -4, -12), (7, -3, -10)], 1), *rng.uniform(1.3, 2.8, 3))]
    for side in SIDES:
        siphon = centerline.select_in_bounds(_SIPHON_BOUNDS_MM, side, min_radius_mm=1.2)
        if not len(siphon.radii_mm):
            continue
        index = np.linalg.norm(siphon.points_mm - rng.normal(_CLINOID_SEGMENT_MM, 1.5) * side, axis=1).argmin()
        radius_mm = rng.uniform(1.6, 3.3)
        lateral = normalize_vectors(rng.normal((1, 0, 0.25), 0.25)) * side
        body_mm = siphon.points_mm[index] + lateral * (siphon.radii_mm[index] + radius_mm * rng.uniform(0.7, 1))
        knots_mm = body_mm + rng.normal([(-1, -4, 0), (0, 0, 0), (3, 6, 1), (10, 12, 2)], 0.7) * side
        bones.append(Tube.from_knots(knots_mm, rng.uniform(0.5, 1) * radius_mm, radius_mm, radius_mm, 1.5, 1))
    for bone in bones:
        marrow_hu = artery_hu * rng.uniform(0.65, 1.35)
        phantom.fill_region([bone], marrow_hu + rng.triangular(0, 200, 900))
        marrow = rasterize_tubes([bone.offset_surface(-rng.uniform(0.4, 0.9))], phantom.grid)
        texture = phantom.sample_texture(marrow, rng.uniform(0.8, 2), rng)
        phantom.fill_region(marrow, marrow_hu * (1 + rng.uniform(0.1, 0.4) * texture))


def add_hemorrhage(phantom: Phantom, centerline: Tube, rng: np.random.Generator) -> None:
    """Add a subarachnoid hemorrhage in the cisterns around the arteries, and one hematoma."""
    points_mm = centerline.select_near(rng.normal(0, 12, 3), rng.uniform(25, 60)).points_mm
    points_mm = points_mm[rng.random(len(points_mm)) < 0.08]
    cisterns = Tube(rng.normal(points_mm, 1.5), rng.uniform(2, 5.5, len(points_mm)))
    hematoma = sample_sphere_cluster(rng.normal((0, 5, 12), 14), rng.uniform(4, 12), rng)
    region = rasterize_tubes([cisterns, hematoma], phantom.grid)
    hu = rng.uniform(55, 85) + 6 * phantom.sample_texture(region, 4, rng)
    phantom.fill_region(region, hu, preserve_bone_and_air=True)


def add_metal(phantom: Phantom, centerline: Tube, aneurysm_mask: np.ndarray, rng: np.random.Generator) -> list[Region]:
    """Add a clip or a coil mass with streak artifacts, away from `aneurysm_mask`, and return its region, if any."""
    sacs_mm = phantom.grid.voxel_to_world(2 * np.argwhere(aneurysm_mask[::2, ::2, ::2]))
    for wall_mm, normal, tangent in sample_wall_sites(centerline, 20, 1.0, rng):
        sac_distance_mm = np.linalg.norm(sacs_mm - wall_mm, axis=1).min(initial=np.inf)
        if sac_distance_mm <= _MIN_METAL_DISTANCE_MM or not phantom.grid.contains_points(wall_mm):
            continue
        if rng.random() < 0.5:
            radius_mm = rng.uniform(1.5, 5)
            tubes = [sample_sphere_cluster(wall_mm + 0.9 * radius_mm * normal, radius_mm, rng)]
            streak_hu = 70 * radius_mm
        else:
            spring_mm = wall_mm + 2 * normal + rng.uniform(7, 12) * tangent
            blade_tips_mm = wall_mm + np.outer((0.6, 1.6), normal) - 3 * tangent
            tubes = [Tube.from_knots([tip_mm, spring_mm], 0.5, 0.6) for tip_mm in blade_tips_mm]
            tubes.append(sample_sphere_cluster(spring_mm, 1.7, rng))
            streak_hu = rng.uniform(40, 160)
        metal = rasterize_tubes(tubes, phantom.grid)
        _add_streaks(phantom, metal, streak_hu, rng)
        return [phantom.fill_region(metal, rng.uniform(4000, 9000))]
    return []


def _demineralize_sella(phantom: Phantom, rng: np.random.Generator) -> None:
    """Lower the attenuation of the bone around the sella, with a weight that falls to 0 at `_SELLAR_RADIUS_MM`."""
    box = find_sphere_box(phantom.grid, _SELLA_MM, _SELLAR_RADIUS_MM)
    hu = phantom.hu[box]
    is_bone = hu > _MIN_BONE_HU
    distances_mm = np.linalg.norm(phantom.grid.crop(box).voxel_to_world(np.argwhere(is_bone)) - _SELLA_MM, axis=1)
    weights = np.interp(distances_mm, (0.6 * _SELLAR_RADIUS_MM, _SELLAR_RADIUS_MM), (rng.uniform(0.3, 0.7), 0))
    hu[is_bone] -= weights * (hu[is_bone] - _MIN_BONE_HU)


def _add_streaks(phantom: Phantom, metal: Region, streak_hu: float, rng: np.random.Generator) -> None:
    i, j, k = np.unravel_index(metal.flat_indices, phantom.grid.shape)
    rows, columns = np.ogrid[: phantom.grid.shape[0], : phantom.grid.shape[1]]
    angles = np.linspace(0, np.pi, _STREAK_ANGLE_COUNT, endpoint=False)
    for slice_index in np.unique(k):
        x = rows - i[k == slice_index].mean()
        y = columns - j[k == slice_index].mean()
        profile = ndimage.gaussian_filter1d(rng.normal(0, 2.2, _STREAK_ANGLE_COUNT), 1.2, mode="wrap")
        streaks = np.interp(np.arctan2(y, x), angles, profile, period=np.pi)
        phantom.hu[..., slice_index] += streak_hu * streaks / (1 + np.hypot(x, y) * phantom.grid.spacing_mm[0] / 8)
