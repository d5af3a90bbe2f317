"""Tubes, the geometric primitive of vessels, clips and small bones, and their rasterization."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline

from mglia_monai.geometry.grid import Grid

SIDES = (np.array([1, 1, 1]), np.array([-1, 1, 1]))
"""Factors that map a template position to the right and to the left side."""

_MIN_STEP_MM = 0.4
_STEP_PER_RADIUS = 0.35
_DIRECTION_NOISE = 0.45


class Tube(NamedTuple):
    """A union of spheres.

    Attributes:
        points_mm: The centers, (N, 3).
        radii_mm: The radii, (N,).
    """

    points_mm: np.ndarray
    radii_mm: np.ndarray

    @classmethod
    def from_knots(cls, knots_mm: ArrayLike | list, *radii_mm: float) -> Tube:
        """Return a cubic spline through `knots_mm`, (K, 3), whose radius takes `radii_mm` at equal intervals."""
        knots = np.asarray(knots_mm, float)
        chords_mm = np.linalg.norm(np.diff(knots, axis=0), axis=1) + 1e-6  # CubicSpline rejects coincident knots.
        arc_lengths_mm = np.concatenate([[0], np.cumsum(chords_mm)])
        step_mm = max(_MIN_STEP_MM, _STEP_PER_RADIUS * min(radii_mm))
        parameters = np.linspace(0, 1, int(arc_lengths_mm[-1] / step_mm) + 2)
        points_mm = CubicSpline(arc_lengths_mm, knots, bc_type="natural")(parameters * arc_lengths_mm[-1])
        return cls(points_mm, np.interp(parameters, np.linspace(0, 1, len(radii_mm)), radii_mm))

    @classmethod
    def from_tubes(cls, tubes: Sequence[Tube]) -> Tube:
        """Return the union of `tubes`, which may be empty."""
        points_mm = np.concatenate([np.zeros((0, 3)), *(tube.points_mm for tube in tubes)])
        return cls(points_mm, np.concatenate([np.zeros(0), *(tube.radii_mm for tube in tubes)]))

    def select_points(self, selection: np.ndarray) -> Tube:
        """Return the spheres that the boolean or integer index `selection` selects."""
        return Tube(self.points_mm[selection], self.radii_mm[selection])

    def select_near(self, point_mm: np.ndarray, distance_mm: float) -> Tube:
        """Return the spheres whose centers are within `distance_mm` of `point_mm`."""
        return self.select_points(np.linalg.norm(self.points_mm - point_mm, axis=1) < distance_mm)

    def select_in_bounds(self, bounds_mm: ArrayLike, side: np.ndarray, min_radius_mm: float) -> Tube:
        """Return the spheres of at least `min_radius_mm` within `bounds_mm`, (2, 3), mirrored to `side`."""
        lower_mm, upper_mm = np.asarray(bounds_mm)
        mirrored_mm = self.points_mm * side
        is_inside = ((mirrored_mm >= lower_mm) & (mirrored_mm <= upper_mm)).all(1)
        return self.select_points(is_inside & (self.radii_mm >= min_radius_mm))

    def offset_surface(self, distance_mm: float) -> Tube:
        """Return the tube with `distance_mm` added to every radius."""
        return Tube(self.points_mm, self.radii_mm + distance_mm)


class Region(NamedTuple):
    """A sparse occupancy map.

    Attributes:
        flat_indices: Distinct flat voxel indices, (N,).
        occupancy: The occupied fraction of each voxel, (N,), from 0 to 1.
    """

    flat_indices: np.ndarray
    occupancy: np.ndarray

    @classmethod
    def from_occupancy(cls, occupancy: np.ndarray) -> Region:
        """Return the positive voxels of a dense occupancy map."""
        indices = np.flatnonzero(occupancy > 0)
        return cls(indices, occupancy.take(indices))

    def add_to(self, occupancy: np.ndarray) -> None:
        """Replace the dense map `occupancy` with its union with this region."""
        occupancy.put(self.flat_indices, np.maximum(occupancy.take(self.flat_indices), self.occupancy))

    def remove_from(self, occupancy: np.ndarray) -> None:
        """Remove this region from the dense map `occupancy`."""
        occupancy.put(self.flat_indices, occupancy.take(self.flat_indices) * (1 - self.occupancy))


def rasterize_tubes(tubes: Sequence[Tube], grid: Grid) -> Region:
    """Return the union of `tubes` on `grid`, whose axes are orthogonal, with partial volume at the surface."""
    from mglia_monai.insertion.kernels import rasterize_spheres

    points_mm, radii_mm = Tube.from_tubes(tubes)
    extent_mm = radii_mm.max(initial=0) + grid.spacing_mm.max()
    return _run_kernel(rasterize_spheres, grid, points_mm, extent_mm, radii_mm, grid.spacing_mm)


def rasterize_samples(points_mm: np.ndarray, volumes_mm3: np.ndarray, grid: Grid) -> Region:
    """Return the region of `grid` that sub-voxel samples at `points_mm`, (N, 3), with `volumes_mm3`, (N,), occupy."""
    from mglia_monai.insertion.kernels import splat_points

    weights = volumes_mm3.astype(float) / grid.spacing_mm.prod()
    return _run_kernel(splat_points, grid, points_mm, grid.spacing_mm.max(), weights)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors`, (..., 3), to unit length. A zero vector stays zero."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def sample_perpendicular(direction: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random unit vector that is perpendicular to `direction`."""
    return normalize_vectors(np.cross(direction, rng.normal(size=3)))


def sample_sphere_cluster(center_mm: ArrayLike, radius_mm: float, rng: np.random.Generator) -> Tube:
    """Return one to four overlapping spheres of at most `radius_mm` around `center_mm`."""
    count = rng.integers(1, 5)
    points_mm = rng.normal(np.asarray(center_mm, float), 0.4 * radius_mm, (count, 3))
    return Tube(points_mm, radius_mm * rng.uniform(0.6, 1, count))


def sample_random_walk(
    start_mm: np.ndarray, direction: np.ndarray, step_count: int | np.integer, step_mm: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the `step_count + 1` knots of a correlated random walk that leaves `start_mm` along `direction`."""
    knots_mm = [start_mm]
    for _ in range(step_count):
        knots_mm.append(knots_mm[-1] + step_mm * direction)
        direction = normalize_vectors(direction + rng.normal(0, _DIRECTION_NOISE, 3))
    return knots_mm


def _run_kernel(
    kernel: Callable[..., int], grid: Grid, points_mm: np.ndarray, extent_mm: float, *arguments: np.ndarray
) -> Region:
    """Run a rasterization kernel on the box of `grid` within `extent_mm` of `points_mm`, and collect its voxels."""
    coordinates = grid.world_to_voxel(points_mm)
    margin_voxels = extent_mm / grid.spacing_mm
    start = (coordinates.min(0, initial=np.inf) - margin_voxels).clip(0, grid.shape).astype(int)
    stop = (coordinates.max(0, initial=-np.inf) + margin_voxels + 1).clip(start, grid.shape).astype(int)
    occupancy = np.zeros(stop - start, np.float32)
    indices = np.empty(occupancy.size, np.int64)
    indices = indices[: kernel(occupancy, indices, np.ascontiguousarray(coordinates - start), *arguments)]
    voxels = np.array(np.unravel_index(indices, occupancy.shape)) + start[:, None]
    return Region(np.ravel_multi_index(tuple(voxels), grid.shape), occupancy.take(indices).clip(max=1))
