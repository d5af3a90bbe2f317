"""Placing aneurysms on the arteries of a lumen occupancy map. The simulator and `AneurysmInserter` both build on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.boxes import Box
from mglia_monai.geometry.diameter import compute_diameter
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.shapes import LabeledSac, SacShape, sample_fusiform_shape, sample_saccular_shape

SIZES_MM = (2.0, 25.0)
"""The default range of maximum diameters."""

_MEDIAN_SIZE_MM = 4.4
_LOG_SIZE_DEVIATION = 0.45
_LOG_UNIFORM_SIZE_PROBABILITY = 0.12  # Supplies the giant aneurysms, which the log-normal distribution lacks.
_FUSIFORM_PROBABILITY = 0.04
_ENGULFING_PROBABILITY = 0.12  # A sac much wider than its parent takes in the artery or its bifurcation.
_THROMBUS_PROBABILITY = 0.3
_MIN_THROMBOSED_SIZE_MM = 7
_BIFURCATION_PROBABILITY = 0.6
_MIN_PARENT_RADIUS_MM = 0.55
_MIN_HEIGHT_MM = 1.2
_MIN_HEIGHT_PER_PARENT_RADIUS = 0.35  # Added to the former: a low bulge on a wide artery looks like a bend.
_MIN_DOME_VOXELS = 5
_MAX_LUMEN_FRACTION = 0.35
_BONE_HU = 250  # Applies to the absolute value, so that it excludes air too.
_NEIGHBORHOOD_RADIUS_MM = 5.0
_MAX_CENTROID_OFFSET_MM = 2.2  # Beyond this, the lumen lies on one side of the site: the artery ends there.
_RAY_STEP_MM = 0.15
_MAX_ATTEMPTS = 3000
_ATTEMPTS_PER_SIZE = 60


class ArterySites(NamedTuple):
    """Candidate sites on arterial centerlines.

    Attributes:
        points_mm: positions, (N, 3).
        radii_mm: lumen radii, (N,).
        is_bifurcation: (N,).
        weights: relative sampling probabilities, (N,).
    """

    points_mm: np.ndarray
    radii_mm: np.ndarray
    is_bifurcation: np.ndarray
    weights: np.ndarray

    def sample_index(self, rng: np.random.Generator) -> int:
        """Return the index of a site, with a preference for bifurcations. Some weight must be positive."""
        weights = self.weights * self.is_bifurcation
        if not weights.any() or rng.random() >= _BIFURCATION_PROBABILITY:
            weights = self.weights
        return int(rng.choice(len(weights), p=weights / weights.sum()))


@dataclass(frozen=True, eq=False)
class ArterySegment:
    """An artery near one site.

    Attributes:
        center_mm: a point on the centerline, (3,).
        direction: a unit vector along the centerline, (3,).
        radius_mm: the lumen radius.
    """

    center_mm: np.ndarray
    direction: np.ndarray
    radius_mm: float

    @classmethod
    def from_lumen(cls, lumen: Volume, site_mm: np.ndarray) -> ArterySegment | None:
        """Measure the artery at `site_mm` in an occupancy map. Return None where it is absent, too thin, or ends."""
        neighborhood = lumen.crop(find_sphere_box(lumen.grid, site_mm, _NEIGHBORHOOD_RADIUS_MM))
        is_lumen = neighborhood.voxels > 0.5
        if not is_lumen.any() or is_lumen.all():
            return None
        points_mm = neighborhood.grid.voxel_to_world(np.argwhere(is_lumen))
        depths_mm = ndimage.distance_transform_edt(is_lumen, lumen.grid.spacing_mm)[is_lumen]
        distances_mm = np.linalg.norm(points_mm - site_mm, axis=1)
        index = np.argmax(depths_mm - 0.5 * distances_mm)
        nearby_mm = points_mm[distances_mm < _NEIGHBORHOOD_RADIUS_MM]
        if distances_mm[index] > 2.5 or len(nearby_mm) < 8:
            return None
        centroid_mm = nearby_mm.mean(0)
        # The distance transform measures to voxel centers, which lie beyond the wall.
        radius_mm = float(depths_mm[index] + 0.1 * lumen.grid.spacing_mm.min())
        if radius_mm < _MIN_PARENT_RADIUS_MM or np.linalg.norm(centroid_mm - site_mm) > _MAX_CENTROID_OFFSET_MM:
            return None
        return cls(points_mm[index], np.linalg.eigh(np.cov(nearby_mm.T))[1][:, -1], radius_mm)

    def sample_wall_point(
        self, lumen: Volume, obstacles: np.ndarray, clearance_mm: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a point on the wall, and the outward unit vector: the least obstructed of a few random directions.

        Args:
            lumen: the occupancy map.
            obstacles: a boolean array on the grid of `lumen`.
            clearance_mm: how far beyond the wall obstructions count.
            rng: samples the directions.
        """
        directions = rng.normal(size=(rng.integers(3, 14), 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        lengths_mm = np.arange(0, self.radius_mm + 1 + clearance_mm, _RAY_STEP_MM)
        rays = lumen.grid.world_to_voxel(self.center_mm + directions[:, None] * lengths_mm[:, None])
        coordinates = np.moveaxis(rays, -1, 0)
        occupancy = ndimage.map_coordinates(lumen.voxels, coordinates, order=1, mode="nearest")
        obstruction = occupancy + 0.5 * ndimage.map_coordinates(obstacles, coordinates, order=0, mode="nearest")
        best = obstruction.sum(1).argmin()
        wall_distance_mm = lengths_mm[(occupancy[best] < 0.5).argmax()]
        return self.center_mm + wall_distance_mm * directions[best], directions[best]


class Insertion(NamedTuple):
    """One placed aneurysm. The arrays cover `box` of the lumen's grid.

    Attributes:
        box: the voxel ranges.
        occupancy: float32 from 0 to 1: the patent sac, with the fillet that joins it to its parent.
        mask: boolean: the aneurysm's label, which is its patent lumen.
        thrombus: float32 occupancy of mural thrombus, or None.
    """

    box: Box
    occupancy: np.ndarray
    mask: np.ndarray
    thrombus: np.ndarray | None


def find_sphere_box(grid: Grid, center_mm: np.ndarray, radius_mm: float) -> Box:
    """Return the box of `grid` that covers a sphere, clipped to the grid."""
    steps_mm = grid.affine[:3, :3] / grid.spacing_mm * radius_mm
    return grid.find_covering_box(Grid.from_center(center_mm, (3, 3, 3), steps_mm))


def sample_size_mm(sizes_mm: Sequence[float], rng: np.random.Generator) -> float:
    """Return a maximum diameter between `sizes_mm[0]` and `sizes_mm[1]`, mostly from a clinical distribution."""
    size_mm = _MEDIAN_SIZE_MM * np.exp(rng.normal(0, _LOG_SIZE_DEVIATION))
    if sizes_mm[0] <= size_mm <= sizes_mm[1] and rng.random() > _LOG_UNIFORM_SIZE_PROBABILITY:
        return float(size_mm)
    return float(np.exp(rng.uniform(*np.log(sizes_mm))))


def place_aneurysm(
    segment: ArterySegment,
    size_mm: float,
    sizes_mm: Sequence[float],
    lumen: Volume,
    obstacles: np.ndarray,
    max_obstacle_fraction: float,
    rng: np.random.Generator,
    sacs: Sequence[LabeledSac] = (),
) -> Insertion | None:
    """Sample one aneurysm on `segment`. No argument is modified.

    Args:
        segment: the parent artery.
        size_mm: the requested maximum diameter of a saccular aneurysm.
        sizes_mm: the accepted range of the label's maximum diameter.
        lumen: the arteries' float32 occupancy, on a grid with orthogonal axes.
        obstacles: boolean, on that grid: bone, air and whatever else the sac should avoid.
        max_obstacle_fraction: of the sac's volume.
        rng: samples the shape and the pose.
        sacs: patients' aneurysms to use as shapes, besides generated ones.

    Returns:
        The aneurysm, or None if it leaves the grid, is obstructed, or does not stand out from the arteries.
    """
    is_fusiform = rng.random() < _FUSIFORM_PROBABILITY
    if is_fusiform:
        shape = sample_fusiform_shape(segment.radius_mm, rng)
        origin_mm = segment.center_mm
        axis = segment.direction
    else:
        shape = sample_saccular_shape(size_mm, sacs, rng)
        wall_mm, outward = segment.sample_wall_point(lumen, obstacles, size_mm, rng)
        origin_mm = wall_mm - outward * rng.uniform(0.1, 0.7)
        if size_mm > 4.5 * segment.radius_mm and rng.random() < _ENGULFING_PROBABILITY:
            origin_mm = segment.center_mm - outward * shape.center_mm[2] * rng.uniform(0, 0.7)
        axis = outward + rng.normal(0, 0.2, 3)
    spin = Rotation.from_rotvec((0, 0, rng.uniform(0, 2 * np.pi)))
    rotation = (Rotation.align_vectors([axis], [[0, 0, 1]])[0] * spin).as_matrix()
    center_mm = origin_mm + rotation @ shape.center_mm
    if not lumen.grid.contains_points(center_mm, 0.8 * shape.radius_mm / lumen.grid.spacing_mm):
        return None

    box = find_sphere_box(lumen.grid, center_mm, shape.radius_mm + 1.5)
    grid = lumen.grid.crop(box)
    to_shape_frame = (rotation.T @ grid.affine[:3, :3]).astype(np.float32)
    offset_mm = ((grid.affine[:3, 3] - origin_mm) @ rotation).astype(np.float32)
    points_mm = np.moveaxis(np.indices(grid.shape, np.float32), 0, -1) @ to_shape_frame.T + offset_mm
    occupancy, thrombus = _rasterize_shape(shape, points_mm, float(grid.spacing_mm.mean()), size_mm, rng)
    is_inside = occupancy > 0.5
    if is_inside.sum() < _MIN_DOME_VOXELS or obstacles[box][is_inside].mean() > max_obstacle_fraction:
        return None

    parent = lumen.voxels[box]
    occupancy = _add_fillet(occupancy, parent, rng.uniform(0.25, 0.9) / grid.spacing_mm)
    min_height_mm = _MIN_HEIGHT_MM + _MIN_HEIGHT_PER_PARENT_RADIUS * segment.radius_mm
    mask = _label_aneurysm(occupancy > 0.5, is_inside, parent > 0.5, points_mm, grid.spacing_mm, min_height_mm)
    if mask is None or (not is_fusiform and (parent[mask] > 0.5).mean() > _MAX_LUMEN_FRACTION):
        return None
    # Voxel centers lie about half a voxel inside the surface.
    diameter_mm = compute_diameter(points_mm[mask & ~ndimage.binary_erosion(mask)]) + 0.5 * grid.spacing_mm.min()
    return Insertion(box, occupancy, mask, thrombus) if sizes_mm[0] <= diameter_mm <= sizes_mm[1] else None


def insert_aneurysms(
    count: int,
    sizes_mm: Sequence[float],
    sites: ArterySites,
    lumen: Volume,
    hu: np.ndarray,
    mask: np.ndarray,
    max_bone_fraction: float,
    rng: np.random.Generator,
    sacs: Sequence[LabeledSac] = (),
) -> list[Insertion]:
    """Add up to `count` separate aneurysms to `lumen` and `mask`, in place.

    Args:
        count: the requested number.
        sizes_mm: the range of their maximum diameters.
        sites: where they may arise.
        lumen: the arteries' float32 occupancy.
        hu: the head without its vessels, on the grid of `lumen`.
        mask: the aneurysm label on that grid. Existing aneurysms are avoided.
        max_bone_fraction: the fraction of a sac that may replace bone or air.
        rng: samples sites, sizes and shapes.
        sacs: patients' aneurysms to use as shapes, besides generated ones.

    Returns:
        The aneurysms that fitted.
    """
    insertions: list[Insertion] = []
    if not count or not sites.weights.any():
        return insertions
    obstacles = (hu > _BONE_HU) | (hu < -_BONE_HU)
    failure_count = 0
    for _ in range(_MAX_ATTEMPTS):
        if failure_count % _ATTEMPTS_PER_SIZE == 0:
            size_mm = sample_size_mm(sizes_mm, rng)
        failure_count += 1
        site_mm = sites.points_mm[sites.sample_index(rng)]
        if mask[find_sphere_box(lumen.grid, site_mm, 2 + size_mm / 2)].any():
            continue
        segment = ArterySegment.from_lumen(lumen, site_mm)
        if segment is None:
            continue
        insertion = place_aneurysm(segment, size_mm, sizes_mm, lumen, obstacles, max_bone_fraction, rng, sacs)
        if insertion is None or mask[insertion.box].any():
            continue
        lumen.voxels[insertion.box] = np.minimum(lumen.voxels[insertion.box] + insertion.occupancy, 1)
        mask[insertion.box][insertion.mask] = 1
        insertions.append(insertion)
        failure_count = 0
        if len(insertions) == count:
            break
    return insertions


def _rasterize_shape(
    shape: SacShape, points_mm: np.ndarray, voxel_mm: float, size_mm: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the occupancy of the patent lumen, and of the thrombus that may line the dome."""
    depth_mm = shape.compute_depth_mm(points_mm)
    occupancy = (0.5 + depth_mm / voxel_mm).clip(0, 1).astype(np.float32)
    if size_mm < _MIN_THROMBOSED_SIZE_MM or rng.random() >= _THROMBUS_PROBABILITY:
        return occupancy, None
    # The thrombus thickens from the neck towards one side of the dome.
    gradient = rng.normal((0, 0, 1), 0.5) * rng.uniform(0.1, 0.4)
    thickness_mm = (points_mm @ gradient.astype(np.float32)).clip(0, 0.25 * size_mm)
    patent = (0.5 + (depth_mm - thickness_mm) / voxel_mm).clip(0, 1).astype(np.float32)
    return patent, occupancy - patent


def _add_fillet(sac: np.ndarray, parent: np.ndarray, sigma_voxels: np.ndarray) -> np.ndarray:
    """Return the occupancy `sac` with the crease between it and `parent` filled in."""
    union = ndimage.gaussian_filter(np.minimum(sac + parent, 1), sigma_voxels, truncate=2.5)
    proximity = (8 * ndimage.gaussian_filter(sac, sigma_voxels, truncate=2.5)).clip(0, 1)
    return np.maximum(sac, (0.5 + 4 * (union - 0.5)).clip(0, 1) * proximity)


def _label_aneurysm(
    is_filled: np.ndarray,
    is_sac: np.ndarray,
    is_artery: np.ndarray,
    points_mm: np.ndarray,
    spacing_mm: np.ndarray,
    min_height_mm: float,
) -> np.ndarray | None:
    """Return what protrudes from the arteries, with the arteries that the dome encloses; None if too little does."""
    if not (ndimage.binary_dilation(is_sac) & is_artery).any():
        return None
    heights_mm = ndimage.distance_transform_edt(~is_artery, spacing_mm)
    is_dome = is_sac & (heights_mm > 1.01 * spacing_mm.min())
    if is_dome.sum() < _MIN_DOME_VOXELS or heights_mm[is_sac].max() < min_height_mm:
        return None
    planes = ConvexHull(points_mm[is_dome], qhull_options="QJ").equations
    label = is_filled & ~is_artery & ndimage.binary_dilation(is_sac)
    is_overlap = is_artery & is_sac
    label[is_overlap] = (points_mm[is_overlap] @ planes[:, :3].T + planes[:, 3]).max(1, initial=-1) < 0.1
    components, _ = ndimage.label(label)
    return components == np.bincount(components[label]).argmax()
