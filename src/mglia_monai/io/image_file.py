"""An image file's validated header, independent of its format."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mglia_monai.geometry.grid import Grid
from mglia_monai.io.scan import NiftiGeometry, require_extent_limit, require_size_limit
from mglia_monai.utils.errors import InputError

_MM_PER_UNIT = {
    r"mm|millimet(er|re)s?|\?*": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1e3,
    r"[u\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]m|microns?|micromet(er|re)s?": 1e-3,
}
_MAX_AXIS_COSINE = 1e-3  # Between axes that count as orthogonal.
_MIN_AXIS_DETERMINANT = 1e-2  # Of the unit axis directions; a gantry tilt of 30 degrees gives 0.87.


class Segment(NamedTuple):
    """A segment of a 3D Slicer segmentation: the voxels of `layer` that have `value`."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True, eq=False)
class ImageFile:
    """A header, with a function that reads the voxels.

    Attributes:
        shape: the three spatial sizes in storage order, then any other sizes.
        affine: (4, 4) matrix from voxel coordinates to RAS millimeters.
        read_array: returns the array of `shape`.
        rejection_reasons: ambiguities in the header, for which a scan is rejected unless it is forced.
        warnings: sentences for the scan's result.
        segments: the segments of a 3D Slicer segmentation.
        data_paths: the files that hold the voxels, if the header is detached.
        nifti_geometry: the header's geometry fields, for NIfTI only.

    Raises:
        InputError: if the header does not describe one 3D volume with a valid geometry within the size limits.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    read_array: Callable[[], np.ndarray]
    rejection_reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    segments: list[Segment] = field(default_factory=list)
    data_paths: tuple[Path, ...] = ()
    nifti_geometry: NiftiGeometry | None = None

    def __post_init__(self) -> None:
        require_volume_shape(self.shape)
        if math.prod(self.shape[3:]) != 1 and not self.segments:
            raise InputError(
                f"it is not one 3D volume, but a time series or several channels of shape {self.shape}; "
                "save the volume to process as its own file"
            )
        require_size_limit(self.shape)
        if not abs(np.linalg.det(_compute_axis_directions(self.affine))) >= _MIN_AXIS_DETERMINANT:
            raise make_geometry_error("its voxel-to-world matrix is singular or not finite")
        require_extent_limit(Grid(self.shape[:3], self.affine))

    def read_layers(self) -> list[np.ndarray]:
        """Return the 3D arrays: one, except for a segmentation whose segments overlap.

        Raises:
            InputError: if the voxel data is damaged, or is not real-valued.
        """
        voxels = self.read_array()
        if voxels.dtype.kind not in "biuf":
            raise InputError(f"it is not one 3D volume of real numbers: its data type is {voxels.dtype}; convert it")
        return [voxels[..., *index] for index in np.ndindex(voxels.shape[3:])]


def require_volume_shape(shape: tuple[int, ...]) -> None:
    """Raise `InputError` unless `shape` has at least three axes, all of positive size."""
    if len(shape) < 3 or min(shape) < 1:
        raise InputError(f"it is not one 3D volume: its shape is {shape}; export the complete series as one file")


def make_geometry_error(cause: str) -> InputError:
    """Return the error for a header from which no affine follows, because of `cause`."""
    return InputError(f"it has no usable geometry: {cause}; convert it from DICOM again, or correct its header")


def parse_length_unit(unit: str, field_name: str) -> float:
    """Return the millimeters per `unit`. An unspecified unit is millimeters.

    Raises:
        InputError: if `unit`, the value of the header field `field_name`, is not a known length unit.
    """
    for pattern, mm_per_unit in _MM_PER_UNIT.items():
        if re.fullmatch(pattern, unit.strip(), re.IGNORECASE):
            return mm_per_unit
    raise make_geometry_error(f"`{field_name}` is {unit!r}, which is none of mm, cm, m and um")


def list_placement_warnings(affine: np.ndarray, mm_per_unit: float | np.ndarray) -> tuple[str, ...]:
    """Return warnings for a NRRD or MetaImage geometry that ITK does not read identically from a NIfTI mask."""
    warnings = []
    if np.any(mm_per_unit != 1):
        warnings.append(
            "The scan's length unit is not millimeters. The results are in millimeters, so a viewer that ignores the "
            "unit, as ITK does, displays the scan at another scale than the mask."
        )
    directions = _compute_axis_directions(affine)
    if np.abs(directions.T @ directions - np.eye(3)).max() > _MAX_AXIS_COSINE:
        warnings.append(
            "The scan's axes are sheared. The mask's sform keeps the shear, but ITK reads only orthogonal NIfTI "
            "geometry, so viewers based on it do not align the mask with the scan."
        )
    return tuple(warnings)


def _compute_axis_directions(affine: np.ndarray) -> np.ndarray:
    """Return the unit vectors of the voxel axes as columns; all zero if any is undefined or `affine` is not finite."""
    with np.errstate(all="ignore"):
        directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return directions if np.isfinite(directions).all() and np.isfinite(affine).all() else np.zeros((3, 3))
