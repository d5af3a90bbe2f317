"""Non-aneurysmal structures on an arterial wall that resemble an aneurysm.

Every builder takes a point on the wall in millimeters (`wall_mm`), the unit vectors out of the wall (`outward`) and
along the artery (`along`), and a random generator, and returns tubes.
"""

import numpy as np

from mglia_monai.insertion.tubes import Tube, normalize_vectors, sample_perpendicular, sample_random_walk


def make_infundibulum(
    wall_mm: np.ndarray, outward: np.ndarray, along: np.ndarray, rng: np.random.Generator
) -> list[Tube]:
    """Return a conical branch origin under 3 mm wide. Unlike a sac, it has an artery that leaves its apex."""
    apex_mm = wall_mm + outward * rng.uniform(1.5, 2.8)
    branch_radius_mm = rng.uniform(0.42, 0.65)
    return [
        Tube.from_knots([wall_mm - 0.5 * outward, apex_mm], rng.uniform(0.9, 1.45), branch_radius_mm),
        Tube.from_knots(sample_random_walk(apex_mm, outward, 5, 4, rng), branch_radius_mm, 0.3),
    ]


def make_loop(wall_mm: np.ndarray, outward: np.ndarray, along: np.ndarray, rng: np.random.Generator) -> list[Tube]:
    """Return a branch with a tight helical loop."""
    radius_mm = rng.uniform(0.45, 0.9)
    knots_mm = sample_random_walk(wall_mm - 0.7 * outward, outward, rng.integers(1, 4), 3, rng)
    forward = normalize_vectors(knots_mm[-1] - knots_mm[-2])
    inward = sample_perpendicular(forward, rng)
    angles = np.arange(0.7, rng.uniform(3, 7), 0.7)[:, None]
    arc_mm = radius_mm * rng.uniform(1.3, 3) * (np.sin(angles) * forward + (1 - np.cos(angles)) * inward)
    knots_mm += list(knots_mm[-1] + arc_mm + 0.45 * radius_mm * angles * np.cross(forward, inward))
    knots_mm += sample_random_walk(knots_mm[-1], normalize_vectors(knots_mm[-1] - knots_mm[-2]), 4, 4, rng)[1:]
    return [Tube.from_knots(knots_mm, radius_mm, radius_mm, 0.4)]


def make_crossing_vessel(
    wall_mm: np.ndarray, outward: np.ndarray, along: np.ndarray, rng: np.random.Generator
) -> list[Tube]:
    """Return a vessel that touches the wall tangentially and tapers toward both ends."""
    radius_mm = rng.uniform(0.5, 1.3)
    direction = normalize_vectors(sample_perpendicular(outward, rng) + along)
    contact_mm = wall_mm + outward * radius_mm * rng.uniform(0.6, 1.2)
    backward_mm = sample_random_walk(contact_mm, normalize_vectors(0.3 * outward - direction), 5, 4, rng)
    forward_mm = sample_random_walk(contact_mm, normalize_vectors(0.3 * outward + direction), 5, 4, rng)
    return [Tube.from_knots(backward_mm[:0:-1] + forward_mm, 0.35, radius_mm, radius_mm, radius_mm, 0.35)]


def make_plaque(wall_mm: np.ndarray, outward: np.ndarray, along: np.ndarray, rng: np.random.Generator) -> list[Tube]:
    """Return the shape of a calcified plaque: small spheres in the plane of the wall."""
    offsets_mm = rng.normal(0, (1.8, 0.8), (rng.integers(2, 12), 2)) @ [along, np.cross(along, outward)]
    return [Tube(wall_mm + offsets_mm, rng.uniform(0.4, 1.1, len(offsets_mm)))]


def make_occluded_branch(
    wall_mm: np.ndarray, outward: np.ndarray, along: np.ndarray, rng: np.random.Generator
) -> list[Tube]:
    """Return a branch that ends bluntly. Unlike a sac, it is tubular: several times as long as it is wide."""
    radius_mm = rng.uniform(0.6, 1.7)
    step_mm = radius_mm * rng.uniform(1.6, 2.4) + 0.6
    knots_mm = sample_random_walk(wall_mm - 0.7 * outward, outward, rng.integers(3, 5), step_mm, rng)
    return [Tube.from_knots(knots_mm, radius_mm, radius_mm * rng.uniform(0.9, 1.15))]
