"""Locating the cranial cavity by its shape alone, independently of any network weights."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mglia_monai.anatomy.attenuation import DOWNSAMPLED_AIR_THRESHOLD_HU
from mglia_monai.geometry.volume import Volume

NEIGHBOR_DIRECTIONS = [direction for direction in itertools.product((-1, 0, 1), repeat=3) if any(direction)]
"""The offsets of a voxel's 26 neighbors."""

MIN_ADULT_VOLUME_ML = 700
"""The smallest cavity that `Cranium.is_complete` accepts."""

# Attenuation values are block means of the downsampled volume.
_BONE_THRESHOLD_HU = 160
_BRAIN_RANGE_HU = (10, 90)

# Of the 26 rays from a block inside the cavity, by what they hit first.
_MIN_BONE_RAY_COUNT = 8
_MAX_AIR_RAY_COUNT = 4
_AIR_RAY_WEIGHT = 256  # A bone ray has weight 1, so one uint16 sum holds both counts.

_MIN_VOLUME_ML = 30
_MAX_TRUNCATED_AREA_CM2 = 60
_MAX_INTRACRANIAL_GAS_ML = 40

_MAX_HERNIATION_BLOCKS = 12
_SKULL_BASE_DEPTH_MM = 24

_MIN_CONCAVITY_FRACTION = 0.0002
_MIN_CONCAVITY_COSINE = 0.45


@dataclass(frozen=True, eq=False)
class Cranium:
    """The cranial cavity of a reoriented scan, on the grid of `scan.downsampled`.

    Attributes:
        cavity: boolean volume, including the vessels and clips that brain surrounds.
        is_soft_tissue: boolean array on the same grid; true for blocks that are neither bone nor ambient air.
        is_bone: boolean array on the same grid.
    """

    cavity: Volume
    is_soft_tissue: np.ndarray
    is_bone: np.ndarray

    @classmethod
    def from_scan(cls, scan: Volume) -> Cranium | None:
        """Find the largest soft-tissue region from which nearly every ray hits bone before it hits air.

        Args:
            scan: Hounsfield units, reoriented or in the scan frame.

        Returns:
            None if there is no such region, or it does not have the attenuation of brain.
        """
        downsampled = scan.downsampled
        block_ml = round(downsampled.grid.spacing_mm.prod() / 1000, 7)
        masks = _segment_cavity(downsampled.voxels.astype(np.float32).tobytes(), downsampled.voxels.shape, block_ml)
        if masks is None:
            return None
        cavity, is_soft_tissue = masks
        return cls(
            Volume(cavity.copy(), downsampled.affine), is_soft_tissue.copy(), downsampled.voxels > _BONE_THRESHOLD_HU
        )

    def include_skull_base(self) -> Volume:
        """Return a mask of the cavity, the bone around it, and the skull base, through which the arteries enter.

        The mask follows soft tissue through a skull defect, as herniated brain does. Concavities are filled, because
        a giant aneurysm or a clot is too dense to count as cavity.
        """
        mask = self.cavity.voxels
        is_wide_opening = ndimage.binary_erosion(self.is_soft_tissue, iterations=2)
        mask = ndimage.binary_dilation(mask, iterations=_MAX_HERNIATION_BLOCKS, mask=mask | is_wide_opening)
        mask = ndimage.binary_dilation(_fill_concavities(mask), iterations=2)
        window_size = round(_SKULL_BASE_DEPTH_MM / self.cavity.grid.spacing_mm[2]) + 1
        extended = ndimage.maximum_filter1d(mask, window_size, axis=2, mode="constant", origin=-(window_size // 2))
        if self.is_upside_down:
            extended |= ndimage.maximum_filter1d(mask, 2 * window_size - 1, axis=2, mode="constant")
        return Volume(extended, self.cavity.affine)

    @property
    def volume_ml(self) -> float:
        """The cavity's volume."""
        return float(self.cavity.voxels.sum() * self.cavity.grid.spacing_mm.prod() / 1000)

    @property
    def is_complete(self) -> bool:
        """Whether the cavity has an adult's volume, and the field of view truncates at most a thin cap."""
        return self.volume_ml >= MIN_ADULT_VOLUME_ML and self.truncated_area_cm2 <= _MAX_TRUNCATED_AREA_CM2

    @property
    def truncated_area_cm2(self) -> float:
        """The area over which the faces of the field of view pass through the cavity."""
        spacing_mm = self.cavity.grid.spacing_mm
        block_counts = np.array([self.cavity.voxels.take([0, -1], axis).sum() for axis in range(3)])
        return float((block_counts * spacing_mm.prod() / spacing_mm).sum() / 100)

    @property
    def skull_coverage(self) -> float:
        """The fraction of bone in the two layers of blocks around the cavity, within the field of view."""
        shell = ndimage.binary_dilation(self.cavity.voxels, iterations=2) & ~self.cavity.voxels
        return float(self.is_bone[shell].sum() / max(shell.sum(), 1))

    @property
    def is_upside_down(self) -> bool:
        """Whether the skull base lies superior to the cavity's center.

        The vault is convex, while the sella, the petrous ridges and the orbital roofs indent the cavity.
        """
        cavity = self.cavity.voxels
        is_concavity = _fill_concavities(cavity) & ~ndimage.binary_dilation(cavity)
        if self.volume_ml < MIN_ADULT_VOLUME_ML or is_concavity.sum() < _MIN_CONCAVITY_FRACTION * cavity.sum():
            return False
        offsets_mm = (np.argwhere(is_concavity) - np.argwhere(cavity).mean(0)) * self.cavity.grid.spacing_mm
        return bool(offsets_mm[:, 2].sum() > _MIN_CONCAVITY_COSINE * np.linalg.norm(offsets_mm, axis=1).sum())


def _fill_concavities(mask: np.ndarray) -> np.ndarray:
    """Fill the gaps between true voxels along each axis in turn."""
    for axis in range(3):
        has_predecessor = np.logical_or.accumulate(mask, axis)
        has_successor = np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
        mask = has_predecessor & has_successor
    return mask


@functools.lru_cache(maxsize=16)  # The suitability check, the window planner and the report all need it, per thread.
def _segment_cavity(hu_bytes: bytes, shape: tuple[int, ...], block_ml: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the `cavity` and `is_soft_tissue` arrays for a downsampled float32 volume, given as hashable bytes."""
    hu = np.frombuffer(hu_bytes, np.float32).reshape(shape)
    is_bone = hu > _BONE_THRESHOLD_HU
    gas_labels, _ = ndimage.label(hu < DOWNSAMPLED_AIR_THRESHOLD_HU)
    # Postoperative gas inside the skull is not ambient air.
    is_air = (np.bincount(gas_labels.ravel()) * block_ml > _MAX_INTRACRANIAL_GAS_ML)[gas_labels] & (gas_labels > 0)
    # A diagonal ray could pass between the blocks of a thin skull.
    is_wall = is_bone | (ndimage.uniform_filter(is_bone.astype(np.float32), 2) > 0.45)
    obstacles = np.where(is_air, np.uint16(_AIR_RAY_WEIGHT), is_wall)
    ray_sums = sum(_cast_rays(obstacles, direction) for direction in NEIGHBOR_DIRECTIONS)
    air_ray_counts, bone_ray_counts = np.divmod(ray_sums, _AIR_RAY_WEIGHT)
    is_enclosed = ~is_bone & (gas_labels == 0)
    is_enclosed &= (bone_ray_counts >= _MIN_BONE_RAY_COUNT) & (air_ray_counts <= _MAX_AIR_RAY_COUNT)
    # Erosion separates the cavity from the orbits, the spinal canal and the spaces below the skull base.
    labels, _ = ndimage.label(ndimage.binary_erosion(is_enclosed, iterations=2, border_value=1))
    core = labels == np.bincount(labels.ravel(), minlength=2)[1:].argmax() + 1
    cavity = np.pad(ndimage.binary_dilation(core, iterations=4, mask=is_enclosed), 2, "edge")
    cavity = ndimage.binary_fill_holes(ndimage.grey_closing(cavity, 3))[2:-2, 2:-2, 2:-2]
    if cavity.sum() * block_ml < _MIN_VOLUME_ML:
        return None
    if not _BRAIN_RANGE_HU[0] < np.percentile(hu[core], 20) < _BRAIN_RANGE_HU[1]:
        return None
    return cavity, ~is_wall & ~is_air


def _cast_rays(obstacles: np.ndarray, direction: tuple[int, ...]) -> np.ndarray:
    """For each block, return the first non-zero value of `obstacles` along `direction`, or 0 if there is none."""
    first_hits = obstacles.copy()
    axis = int(np.flatnonzero(direction)[0])
    planes = np.moveaxis(first_hits, axis, 0)[:: direction[axis]]
    in_plane_steps = [step for other_axis, step in enumerate(direction) if other_axis != axis]
    current = tuple(_make_shifted_slice(-step) for step in in_plane_steps)
    following = tuple(_make_shifted_slice(step) for step in in_plane_steps)
    for index in range(len(planes) - 2, -1, -1):
        np.copyto(planes[index][current], planes[index + 1][following], where=planes[index][current] == 0)
    return first_hits


def _make_shifted_slice(step: int) -> slice:
    return slice(1 if step > 0 else None, -1 if step < 0 else None)
