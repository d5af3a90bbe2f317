"""Synthetic arteries: carotid siphons, a circle of Willis from a template, and random distal branches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mglia_monai.insertion.tubes import (
    SIDES,
    Region,
    Tube,
    normalize_vectors,
    rasterize_tubes,
    sample_perpendicular,
)
from mglia_monai.simulation.body import CERVICAL_CAROTID_END_MM, CERVICAL_VERTEBRAL_END_MM, sample_neck_arteries
from mglia_monai.simulation.head import CAVITY_CENTER_MM, Head
from mglia_monai.simulation.phantom import Phantom

_MIN_BRANCH_RADIUS_MM = 0.45
_BRANCH_STEP_MM = 5

_MIDLINE_LANDMARKS_MM = {"vertebrobasilar junction": (0, -21, -28), "basilar": (0, -15, -15), "tip": (0, -12, -2)}
_PAIRED_LANDMARKS_MM = {
    "clinoid": (11, 9, -9),
    "communicating": (12, 3.5, -5.5),
    "terminus": (14, 3, 0),
    "m1": (24, 6, 1),
    "m1 end": (33, 7, 0),
    "a1": (8, 8, 1),
    "a1 end": (2.5, 11, 3),
    "a2": (3, 22, 14),
    "a2 end": (3, 28, 28),
    "v4": (8, -26, -42),
    "p1 end": (9, -12, 0),
    "p2": (18, -22, 1),
    "p2 end": (20, -36, 3),
}
# Each main artery's mean radius in millimeters, its landmarks, and whether branches continue it.
_PAIRED_ARTERIES = (
    (1.45, ("terminus", "m1", "m1 end"), True),
    (1.1, ("terminus", "a1", "a1 end", "a2", "a2 end"), True),
    (1.4, ("v3", "v4", "vertebrobasilar junction"), False),
    (1.1, ("tip", "p1 end", "p2", "p2 end"), True),
    (0.6, ("communicating", "p1 end"), False),
)

# The anterior genu and the horizontal segment relative to the clinoid segment, for an open and a closed siphon.
_OPEN_GENU_MM = np.array([(0.3, 2, -3.5), (1, 0, -7.5), (1.5, -5, -9.5)])
_CLOSED_GENU_MM = np.array([(0.5, 4, -3.5), (2, 1.5, -8.5), (2.5, -4, -7.5)])
_CAROTID_SULCUS_X_MM = 11.5  # The siphon converges to it, and so passes lateral to the sella from any start.
# The posterior genu and the ascending cavernous segment.
_OPEN_POSTERIOR_GENU_MM = np.array([(13.5, -1.5, -22), (14, -3, -26)])
_CLOSED_POSTERIOR_GENU_MM = np.array([(12, -3.5, -13.5), (13, -5, -21)])
_PETROUS_SEGMENT_MM = np.array([(15, -3, -30), (21, -10, -33), (28, -17, -36), (28, -16, -48)])
_CERVICAL_SEGMENT_MM = (25, -11, -64)


class Vessels(NamedTuple):
    """The vessels of one scan, rasterized on its phantom.

    Attributes:
        lumen: Regions whose union is the arterial lumen, including `sacs`.
        centerline: Unordered points of the arteries of the head.
        is_bifurcation: Whether each centerline point is a branch point, (N,).
        sacs: The aneurysms of a real tree.
        veins: The veins of a real tree, if it has any.
        vein_outlet_mm: The most posterior point of `veins`, inside or outside the field of view.
    """

    lumen: list[Region]
    centerline: Tube
    is_bifurcation: np.ndarray
    sacs: list[Region]
    veins: Region | None = None
    vein_outlet_mm: np.ndarray | None = None


def sample_arteries(phantom: Phantom, head: Head, rng: np.random.Generator) -> Vessels:
    """Return synthetic arteries from the aortic arch to the cortical branches of `head`, rasterized on `phantom`."""
    midline_mm = {name: rng.normal(point_mm, 1.5) for name, point_mm in _MIDLINE_LANDMARKS_MM.items()}
    tubes = [Tube.from_knots(list(midline_mm.values()), 1.7, 1.6)]
    siphons = []
    a1_ends_mm = []
    for side in SIDES:
        landmarks_mm = {name: rng.normal(point_mm, 1.2) * side for name, point_mm in _PAIRED_LANDMARKS_MM.items()}
        landmarks_mm |= midline_mm | {"v3": CERVICAL_VERTEBRAL_END_MM * side}
        a1_ends_mm.append(landmarks_mm["a1 end"])
        supraclinoid_mm = np.array([landmarks_mm[name] for name in ("terminus", "communicating", "clinoid")])
        siphons.append(sample_carotid_siphon(supraclinoid_mm, rng.uniform(1.5, 2.2), side, rng))
        for mean_radius_mm, names, has_branches in _PAIRED_ARTERIES:
            radii_mm = mean_radius_mm * rng.uniform(0.8, 1.2) * np.linspace(1, 0.9, 6) * rng.uniform(0.93, 1.07, 6)
            artery = Tube.from_knots([landmarks_mm[name] for name in names], *radii_mm)
            tubes.append(artery)
            if has_branches:
                tubes += sample_branches(artery, head, rng)
    tubes += [Tube.from_knots(a1_ends_mm, 0.7), *siphons]
    is_bifurcation = np.concatenate([np.arange(len(tube.radii_mm)) == 0 for tube in tubes])
    lumen = rasterize_tubes(tubes + sample_neck_arteries(rng), phantom.grid)
    return Vessels([lumen], Tube.from_tubes(tubes), is_bifurcation, [])


def sample_carotid_siphon(distal_mm: np.ndarray, radius_mm: float, side: np.ndarray, rng: np.random.Generator) -> Tube:
    """Return an internal carotid artery with random tortuosity, from its intradural segment down to the neck.

    Args:
        distal_mm: The first knots, (K, 3), from distal to proximal. The last is at the anterior clinoid process.
        radius_mm: The radius at the first knot. The cavernous and petrous segments are wider.
        side: One of `SIDES`.
        rng: The source of the random parameters.
    """
    tortuosity = rng.uniform(0, 1.15)
    anterior_mm = distal_mm[-1] * side + _OPEN_GENU_MM + tortuosity * (_CLOSED_GENU_MM - _OPEN_GENU_MM)
    anterior_mm[:, 0] += (_CAROTID_SULCUS_X_MM - abs(distal_mm[-1, 0])) * np.array([0.2, 0.6, 0.8])
    posterior_mm = _OPEN_POSTERIOR_GENU_MM + tortuosity * (_CLOSED_POSTERIOR_GENU_MM - _OPEN_POSTERIOR_GENU_MM)
    intracranial_mm = rng.normal(np.concatenate([anterior_mm, posterior_mm, _PETROUS_SEGMENT_MM]), (1.1, 0.7, 0.7))
    proximal_mm = np.array([*intracranial_mm, rng.normal(_CERVICAL_SEGMENT_MM, 3), CERVICAL_CAROTID_END_MM])
    radii_mm = np.clip(radius_mm * rng.uniform(1.05, 1.35), 1.6, 2.9) * rng.uniform(0.9, 1.1, 9)
    return Tube.from_knots(np.concatenate([distal_mm, proximal_mm * side]), radius_mm, *radii_mm, 2.3)


def sample_branches(parent: Tube, head: Head, rng: np.random.Generator) -> Iterator[Tube]:
    """Yield the branches of recursive bifurcations at the last point of `parent`, inside the cavity of `head`.

    The cubes of two daughters' radii sum to the cube of their parent's radius (Murray's law).
    """
    flow_fraction = rng.uniform(0.3, 0.7)
    parent_direction = normalize_vectors(parent.points_mm[-1] - parent.points_mm[-2])
    lateral = sample_perpendicular(parent_direction, rng)
    for fraction, deflection in ((flow_fraction, lateral), (1 - flow_fraction, -lateral)):
        radius_mm = parent.radii_mm[-1] * np.cbrt(fraction)
        if radius_mm < _MIN_BRANCH_RADIUS_MM:
            continue
        knots_mm = [parent.points_mm[-1]]
        direction = normalize_vectors(parent_direction + deflection * rng.uniform(0.6, 1.6))
        for _ in range(rng.integers(3, 7)):
            knots_mm.append(knots_mm[-1] + _BRANCH_STEP_MM * direction)
            skull_repulsion = np.clip(1.5 - head.compute_depth_mm(knots_mm[-1]) / 8, 0, 2)
            inward = normalize_vectors(CAVITY_CENTER_MM - knots_mm[-1])
            direction = normalize_vectors(direction + rng.normal(0, 0.45, 3) + skull_repulsion * inward)
        branch = Tube.from_knots(knots_mm, radius_mm, 0.95 * radius_mm)
        yield branch
        yield from sample_branches(branch, head, rng)
