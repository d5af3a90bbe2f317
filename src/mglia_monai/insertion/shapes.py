"""Aneurysm shapes, as signed depth functions.

A shape is defined in its own frame, in millimeters: the origin is the center of the neck, and +z points to the dome.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.boxes import get_box_bounds, make_box
from mglia_monai.geometry.diameter import compute_diameter
from mglia_monai.geometry.interpolation import interpolate_points
from mglia_monai.geometry.volume import Volume

TREE_ARTERY_VALUE = 1
TREE_VEIN_VALUE = 255
"""In a tree label map, each value between these two is one aneurysm."""

_RIPPLE_WAVE_COUNT = 5
_BLEB_COUNT_PROBABILITIES = (0.55, 0.3, 0.15)
_BLEB_BLEND_SHARPNESS = 12
_SAC_PADDING_VOXELS = 4
_MIN_NECK_VOXELS = 10
_MIN_SOLIDITY = 0.75  # Sac volume over convex hull volume. Lower values are hollow or fragmented labels.


class SacShape(Protocol):
    """A solid in the shape frame."""

    @property
    def center_mm(self) -> np.ndarray:
        """The center of a sphere that encloses the solid, (3,)."""
        ...

    @property
    def radius_mm(self) -> float:
        """The radius of that sphere."""
        ...

    def compute_depth_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the approximate distance below the surface at `points_mm`, (..., 3); negative outside."""
        ...


class LobulatedEllipsoid:
    """A rippled ellipsoid with up to two blebs.

    Args:
        semi_axes_mm: along x, y and z, (3,).
        center_height_mm: the z coordinate of the center. The higher it is, the narrower the neck.
        rng: samples the ripples and blebs.
    """

    def __init__(self, semi_axes_mm: np.ndarray, center_height_mm: float, rng: np.random.Generator) -> None:
        self.semi_axes_mm = semi_axes_mm.astype(np.float32)
        self.center_mm = np.array([0, 0, center_height_mm], np.float32)
        self.wave_vectors = rng.normal(0, 1.7, (3, _RIPPLE_WAVE_COUNT)).astype(np.float32)
        self.phases = rng.uniform(0, 2 * np.pi, _RIPPLE_WAVE_COUNT).astype(np.float32)
        self.ripple_amplitude = rng.uniform(0.01, 0.09)
        bleb_count = rng.choice(len(_BLEB_COUNT_PROBABILITIES), p=_BLEB_COUNT_PROBABILITIES)
        directions = rng.normal((0, 0, 0.8), 0.7, (bleb_count, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        self.bleb_centers = (directions * rng.uniform(0.7, 1, (bleb_count, 1))).astype(np.float32)
        self.bleb_radii = rng.uniform(0.3, 0.6, bleb_count).astype(np.float32)
        self.radius_mm = (1.55 if bleb_count else 1.25) * float(semi_axes_mm.max())

    def compute_depth_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the approximate distance below the surface at `points_mm`, (..., 3); negative outside."""
        normalized = (points_mm - self.center_mm) / self.semi_axes_mm
        ripple = self.ripple_amplitude * np.cos(normalized @ self.wave_vectors + self.phases).sum(-1)
        depth = 1 + ripple - np.linalg.norm(normalized, axis=-1)
        for center, radius in zip(self.bleb_centers, self.bleb_radii, strict=True):
            bleb_depth = radius - np.linalg.norm(normalized - center, axis=-1)
            depth = np.logaddexp(_BLEB_BLEND_SHARPNESS * depth, _BLEB_BLEND_SHARPNESS * bleb_depth)
            depth /= _BLEB_BLEND_SHARPNESS
        return depth * self.semi_axes_mm.mean()


@dataclass(frozen=True, eq=False)
class LabeledSac:
    """The shape of a patient's aneurysm.

    Attributes:
        depth: the signed distance below the surface in millimeters, with an affine into the shape frame.
        center_mm: the center of a sphere that encloses the sac, (3,).
        radius_mm: the radius of that sphere.
        diameter_mm: the sac's maximum diameter.
    """

    depth: Volume
    center_mm: np.ndarray
    radius_mm: float
    diameter_mm: float

    def compute_depth_mm(self, points_mm: np.ndarray) -> np.ndarray:
        """Return the approximate distance below the surface at `points_mm`, (..., 3); negative outside."""
        return interpolate_points(self.depth.voxels, np.moveaxis(self.depth.grid.world_to_voxel(points_mm), -1, 0))

    def scale(self, factors: np.ndarray) -> LabeledSac:
        """Return the sac scaled about its neck by `factors` along x, y and z, (3,). A negative factor mirrors it."""
        max_factor = float(np.abs(factors).max())
        voxels = self.depth.voxels * np.float32(np.abs(factors).mean())
        return replace(
            self,
            depth=Volume(voxels, np.diag([*factors, 1]) @ self.depth.affine),
            center_mm=self.center_mm * factors,
            radius_mm=self.radius_mm * max_factor,
            diameter_mm=self.diameter_mm * max_factor,
        )


def extract_sacs(tree: Volume) -> list[LabeledSac]:
    """Return the aneurysms of a tree label map that are solid and attached to an artery.

    Args:
        tree: an integer label map with 1 for artery, one value from 2 to 254 for each aneurysm, and 255 for vein.
    """
    labels = np.pad(tree.voxels.astype(np.uint8), _SAC_PADDING_VOXELS)
    labels[labels == TREE_VEIN_VALUE] = 0
    steps_mm = tree.affine[:3, :3]
    sacs = []
    for value, tight_box in enumerate(ndimage.find_objects(labels), 1):
        if value == TREE_ARTERY_VALUE or tight_box is None:
            continue
        start, stop = get_box_bounds(tight_box)
        crop = labels[make_box(start - _SAC_PADDING_VOXELS, stop + _SAC_PADDING_VOXELS)]
        mask = ndimage.binary_fill_holes(crop == value)
        neck_indices = np.argwhere(mask & ndimage.binary_dilation(crop == TREE_ARTERY_VALUE))
        if len(neck_indices) < _MIN_NECK_VOXELS:
            continue
        neck_mm = steps_mm @ neck_indices.mean(0)
        dome_direction = steps_mm @ np.argwhere(mask).mean(0) - neck_mm
        if not dome_direction.any():
            continue
        rotation = Rotation.align_vectors([[0, 0, 1]], [dome_direction])[0].as_matrix()
        affine = from_matvec(rotation @ steps_mm, -rotation @ neck_mm)
        points_mm = apply_affine(affine, np.argwhere(mask))
        volume_mm3 = len(points_mm) * abs(np.linalg.det(steps_mm))
        if volume_mm3 < _MIN_SOLIDITY * ConvexHull(points_mm, qhull_options="QJ").volume:
            continue
        inner_mm = ndimage.distance_transform_edt(mask, tree.grid.spacing_mm)
        outer_mm = ndimage.distance_transform_edt(~mask, tree.grid.spacing_mm)
        depth_mm = ndimage.gaussian_filter((inner_mm - outer_mm).astype(np.float32), 0.8)
        center_mm = (points_mm.min(0) + points_mm.max(0)) / 2
        radius_mm = float(np.linalg.norm(points_mm - center_mm, axis=1).max())
        sacs.append(LabeledSac(Volume(depth_mm, affine), center_mm, radius_mm, compute_diameter(points_mm)))
    return sacs


def sample_saccular_shape(size_mm: float, sacs: Sequence[LabeledSac], rng: np.random.Generator) -> SacShape:
    """Return a sac with a maximum diameter near `size_mm`: one of `sacs` or a generated one, equally often."""
    if sacs and rng.random() < 0.5:
        sac = sacs[int(rng.integers(len(sacs)))]
        mirror = np.array([rng.choice((-1, 1)), 1, 1])
        return sac.scale(size_mm / sac.diameter_mm * rng.uniform(0.88, 1.12, 3) * mirror)
    semi_axes_mm = np.array([*rng.uniform(0.7, 1, 2), rng.uniform(0.75, 1.35)])
    semi_axes_mm *= (size_mm / 2 + 0.15) / semi_axes_mm.max()
    return LobulatedEllipsoid(semi_axes_mm, semi_axes_mm[2] * rng.triangular(-0.2, 0.55, 0.95), rng)


def sample_fusiform_shape(parent_radius_mm: float, rng: np.random.Generator) -> SacShape:
    """Return a dilation of an artery that runs along z through the origin."""
    radius_mm = max(parent_radius_mm * rng.uniform(1.9, 3), parent_radius_mm + 1.4)
    return LobulatedEllipsoid(radius_mm * np.array([1, rng.uniform(0.85, 1), rng.uniform(1.3, 2.1)]), 0, rng)
