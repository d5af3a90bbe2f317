"""Enhancing structures other than arteries: dural sinuses, cerebral and cervical veins, and glands."""

import numpy as np

from mglia_monai.insertion.tubes import (
    SIDES,
    Region,
    Tube,
    normalize_vectors,
    rasterize_tubes,
    sample_random_walk,
)
from mglia_monai.simulation.arteries import Vessels
from mglia_monai.simulation.head import Head
from mglia_monai.simulation.phantom import Phantom

_UNENHANCED_HU = 45
_MIN_VEIN_HU = 100
_ARTERIAL_PHASE_PROBABILITY = 0.7
_MAX_CAVERNOUS_RATIO = 0.7  # Relative to the arteries. Above it, a cavernous aneurysm has no visible contour.

_CONFLUENCE_MM = (0, -100, -8)
_GALEN_MM = (0, -42, 14)
_JUGULAR_BULB_MM = (30, -26, -40)
_SAGITTAL_SINUS_MM = ((0, 60, 25), (0, 25, 75), (0, -40, 88), (0, -95, 45), _CONFLUENCE_MM)
_TRANSVERSE_SINUS_MM = (_CONFLUENCE_MM, (42, -82, -10), (58, -50, -15), (46, -42, -38))
_PLEXUS_CENTERS_MM = ((32, 10, -55), (20, -35, -65))  # Pterygoid and suboccipital.
_CHOROID_PLEXUS_MM = ((6, -8, 24), (20, -36, 22), (28, -36, 8), (29, -16, -6))
_CAVERNOUS_BOUNDS_MM = ((5, -9, -27), (22, 16, -13))

# Each vein's knots, and its radii at both ends.
_GALEN_TRIBUTARIES_MM = (
    (((3, -2, 19), (3, -18, 23), (2, -32, 18)), (0.7, 1.2)),  # Internal cerebral.
    (((30, 10, -3), (17, -2, -3), (20, -22, 0), (10, -36, 8)), (0.6, 1.2)),  # Basal.
)
_SKULL_BASE_VEINS_MM = (
    (((52, -10, 18), (50, 18, 2), (36, 24, -6), (17, 8, -16)), (0.8, 1.6)),  # Sylvian.
    (((13, -2, -19), (17, -15, -29), _JUGULAR_BULB_MM), (1.5, 2.2)),  # Inferior petrosal.
    (((14, -4, -16), (32, -22, -19), (55, -48, -18)), (0.8, 1.4)),  # Superior petrosal.
    (((14, 10, -16), (24, 32, -10), (26, 60, -8)), (1.2, 0.8)),  # Ophthalmic.
)


def sample_vein_hu(artery_hu: float, rng: np.random.Generator) -> float:
    """Return the attenuation of the veins, which exceeds `artery_hu` in some late acquisitions."""
    if rng.random() < _ARTERIAL_PHASE_PROBABILITY:
        return min(rng.uniform(110, 240), 0.9 * artery_hu)
    return max(_MIN_VEIN_HU, _UNENHANCED_HU + (artery_hu - _UNENHANCED_HU) * rng.triangular(0.15, 0.5, 1.15))


def add_veins(phantom: Phantom, head: Head, vessels: Vessels, vein_hu: float, rng: np.random.Generator) -> list[Region]:
    """Add the dural sinuses and the veins to `phantom`, and return the regions that they fill.

    The veins of a real tree in `vessels` replace the synthetic vein of Galen and its tributaries.
    """
    sagittal_mm = head.project_to_inner_table(rng.normal(_SAGITTAL_SINUS_MM, 1.5), 2.5)
    confluence_mm = sagittal_mm[-1]
    if vessels.vein_outlet_mm is None:
        outlet_mm = rng.normal(_GALEN_MM, 2)
        veins = _sample_deep_veins(outlet_mm, rng)
    else:
        outlet_mm = vessels.vein_outlet_mm
        veins = []
    straight_mm = [outlet_mm, (outlet_mm + confluence_mm) / 2 + (0, 0, 3), confluence_mm]
    sinuses = [Tube.from_knots(sagittal_mm, 1.2, 3.2, 4.3), Tube.from_knots(straight_mm, 1.8, 2.3)]
    for side in SIDES:
        sinuses += _sample_lateral_sinus(head, confluence_mm, side, rng)
        veins += _sample_superficial_veins(head, sagittal_mm, side, rng)
    regions = [rasterize_tubes(sinuses, phantom.grid), rasterize_tubes(veins, phantom.grid)]
    if vessels.veins is not None:
        regions.append(vessels.veins)
    return [_fill_vein(phantom, region, vein_hu * rng.uniform(0.88, 1.05), 0.08, rng) for region in regions]


def add_cavernous_sinuses(
    phantom: Phantom, centerline: Tube, artery_hu: float, vein_hu: float, rng: np.random.Generator
) -> Region:
    """Add heterogeneously enhanced sinuses around the carotid siphons of `centerline`, and return their region."""
    tubes = []
    for side in SIDES:
        tubes.append(Tube.from_knots(rng.normal([(13, 10, -17), (13, -4, -20)] * side, 1), *rng.uniform(2.5, 5, 3)))
        siphon = centerline.select_in_bounds(_CAVERNOUS_BOUNDS_MM, side, min_radius_mm=1.3)
        tubes.append(Tube(siphon.points_mm + rng.normal(0, 0.8, 3), siphon.radii_mm + rng.uniform(0.8, 2.5)))
    hu = np.clip(vein_hu * rng.uniform(0.6, 1), _MIN_VEIN_HU, _MAX_CAVERNOUS_RATIO * artery_hu)
    return _fill_vein(phantom, rasterize_tubes(tubes, phantom.grid), hu, rng.uniform(0.05, 0.2), rng)


def add_glands(phantom: Phantom, artery_hu: float, rng: np.random.Generator) -> None:
    """Add the pituitary gland and stalk, the choroid plexuses and the thyroid."""
    pituitary = [
        Tube.from_knots(rng.normal([(-3, 1, -16), (3, 1, -16)], 0.8), rng.uniform(2.5, 4.5)),
        Tube.from_knots([(0, 1, -13), rng.normal((0, -2, -2), 1)], 0.9, 1.4),
    ]
    vascular_glands = []
    for side in SIDES:
        points_mm, radii_mm = Tube.from_knots(rng.normal(_CHOROID_PLEXUS_MM * side, 2), 1, 2.5, 1)
        vascular_glands.append(Tube(rng.normal(points_mm, 0.9), radii_mm * rng.uniform(0.4, 1, len(radii_mm))))
        vascular_glands.append(Tube.from_knots([(17, 8, -175), (15, 10, -205)] * side, 5, 9))
    for tubes, max_uptake in ((pituitary, 0.35), (vascular_glands, 0.45)):
        hu = _UNENHANCED_HU + (artery_hu - _UNENHANCED_HU) * max_uptake * rng.uniform(0.25, 1)
        phantom.fill_region(tubes, hu, preserve_bone_and_air=True)


def _fill_vein(phantom: Phantom, region: Region, hu: float, heterogeneity: float, rng: np.random.Generator) -> Region:
    textured_hu = hu * (1 + heterogeneity * phantom.sample_texture(region, rng.uniform(3, 7), rng))
    return phantom.fill_region(region, textured_hu, preserve_bone_and_air=True)


def _sample_deep_veins(galen_mm: np.ndarray, rng: np.random.Generator) -> list[Tube]:
    veins = [Tube.from_knots([galen_mm + (0, 7, -2), galen_mm], 1.5, rng.uniform(1.8, 3))]
    for side in SIDES:
        for knots_mm, radii_mm in _GALEN_TRIBUTARIES_MM:
            scaled_radii_mm = np.multiply(radii_mm, rng.uniform(0.7, 1.3))
            veins.append(Tube.from_knots([*(rng.normal(knots_mm, 2) * side), galen_mm], *scaled_radii_mm))
    return veins


def _sample_lateral_sinus(
    head: Head, confluence_mm: np.ndarray, side: np.ndarray, rng: np.random.Generator
) -> list[Tube]:
    """Return the transverse and sigmoid sinus, and the internal jugular vein."""
    radius_mm = rng.uniform(2, 5)
    bulb_mm = rng.normal(_JUGULAR_BULB_MM, 2)
    transverse_mm = head.project_to_inner_table(rng.normal(_TRANSVERSE_SINUS_MM, 2) * side, 0.6 * radius_mm)
    jugular_mm = [bulb_mm + (0, 0, 4), rng.normal((36, -14, -90), 3), (38, -2, -170), (32, 14, -240)] * side
    return [
        Tube.from_knots([confluence_mm, *transverse_mm[1:], bulb_mm * side], radius_mm, 0.8 * radius_mm, radius_mm),
        Tube.from_knots(jugular_mm, 1.3 * radius_mm, radius_mm, 1.5 * radius_mm, 2 * radius_mm),
    ]


def _sample_superficial_veins(
    head: Head, sagittal_mm: np.ndarray, side: np.ndarray, rng: np.random.Generator
) -> list[Tube]:
    """Return the veins of the skull base, cortical veins that drain into `sagittal_mm`, and extracranial plexuses."""
    veins = [
        Tube.from_knots(rng.normal(knots_mm, 2) * side, *np.multiply(radii_mm, rng.uniform(0.7, 1.3)))
        for knots_mm, radii_mm in _SKULL_BASE_VEINS_MM
    ]
    for end_mm in rng.choice(sagittal_mm, 7):
        start_mm = rng.normal((62, 0.7 * end_mm[1], 15), 10) * side
        knots_mm = np.array([start_mm, rng.normal(0.65 * (start_mm + end_mm), 8), end_mm])
        path_mm = head.project_to_inner_table(knots_mm, rng.uniform(1.5, 3))
        veins.append(Tube.from_knots(rng.normal(path_mm, 0.7), 0.5, rng.uniform(0.9, 2)))
    for start_mm in rng.normal(rng.choice(_PLEXUS_CENTERS_MM, 14), 7) * side:
        walk_mm = sample_random_walk(start_mm, normalize_vectors(rng.normal(size=3)), 6, 4, rng)
        veins.append(Tube.from_knots(walk_mm, *rng.uniform(0.6, 2.2, 4)))
    return veins
