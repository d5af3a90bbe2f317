"""Maximum intensity projections (MIP) of the head's vessels, with bone removed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.findings import Finding
from mglia_monai.reports.rendering import VIEWS, View, convert_to_grayscale, encode_jpeg_uri

_MIN_PIXEL_MM = 0.9
_MAX_SIZE_PIXELS = 240
_MARGIN_MM = 8
_SUBSAMPLING_PIXELS = 0.85
_WINDOW_HU = (60, 480)
_CORTICAL_BONE_HU = 640
_TRABECULAR_BONE_HU = 200
_GAS_HU = -300
_MIN_CAVITY_FRACTION = 0.72
_SILHOUETTE_RANGE_HU = (70, 170)
_SILHOUETTE_SLICE_STEP = 4
_SILHOUETTE_MAX_BONE_FRACTION = 0.5
_MARKER_MARGIN_MM = 2.5


@dataclass(frozen=True)
class Projection:
    """The MIP in one view.

    Attributes:
        view: the orientation.
        image: the windowed grayscale image.
        size_mm: the image's (width, height).
        markers: the circle around each finding, as (x, y, radius) in millimeters from the top left corner.
    """

    view: View
    image: Image.Image
    size_mm: np.ndarray
    markers: list[tuple[float, float, float]]

    @property
    def image_uri(self) -> str:
        """`image` as a data URI."""
        return encode_jpeg_uri(self.image)


def render_projections(scan: Volume, findings: Sequence[Finding]) -> list[Projection]:
    """Return the MIP in each of `VIEWS` of the cranial cavity and the findings, or of a scan without a skull."""
    cranium = Cranium.from_scan(scan)
    centers_mm = np.reshape([finding.center_ras_mm for finding in findings], (-1, 3))
    grid = _make_projection_grid(scan, cranium, centers_mm)
    pixel_mm = float(grid.spacing_mm[0])
    hu = resample(scan.subsample(_SUBSAMPLING_PIXELS * pixel_mm), grid).numpy()
    vessel_hu = np.where(_compute_visibility_mask(hu, grid, cranium, findings), hu, 0)
    radii_mm = [finding.max_diameter_mm / 2 + _MARKER_MARGIN_MM for finding in findings]
    projections = []
    for view in VIEWS:
        projected_hu = np.maximum(view.orient_array(vessel_hu).max(2), _project_skull(view.orient_array(hu)))
        image = convert_to_grayscale(projected_hu, _WINDOW_HU)
        size_mm = np.array(image.size) * pixel_mm
        positions_mm = (centers_mm - grid.corners_mm.mean(0)) @ view.axes[1::-1].T + size_mm / 2
        markers = [(x, y, radius_mm) for (x, y), radius_mm in zip(positions_mm, radii_mm, strict=True)]
        projections.append(Projection(view, image, size_mm, markers))
    return projections


def _make_projection_grid(scan: Volume, cranium: Cranium | None, centers_mm: np.ndarray) -> Grid:
    head = scan if cranium is None else scan.crop_to_mask(cranium.cavity)
    points_mm = np.concatenate([head.grid.corners_mm, centers_mm])
    scan_bounds_mm = (scan.grid.corners_mm.min(0), scan.grid.corners_mm.max(0))
    min_mm = np.clip(points_mm.min(0) - _MARGIN_MM, *scan_bounds_mm)
    max_mm = np.clip(points_mm.max(0) + _MARGIN_MM, *scan_bounds_mm)
    pixel_mm = max(_MIN_PIXEL_MM, (max_mm - min_mm).max() / _MAX_SIZE_PIXELS)
    bounding_box = Grid.from_center((min_mm + max_mm) / 2, (2, 2, 2), np.diag(max_mm - min_mm))
    return bounding_box.make_isotropic(pixel_mm, multiple=1)


def _compute_visibility_mask(
    hu: np.ndarray, grid: Grid, cranium: Cranium | None, findings: Sequence[Finding]
) -> np.ndarray:
    """Return the voxels that are projected: those in the cranial cavity that are not near bone or gas."""
    # Trabecular bone can have the attenuation of a lumen, but is adjacent to cortical bone or to air cells.
    is_cortical = hu > _CORTICAL_BONE_HU
    is_hyperattenuating = hu > _TRABECULAR_BONE_HU
    is_bone = _dilate_in_place(_dilate_in_place(is_cortical.copy()) & is_hyperattenuating) & is_hyperattenuating
    is_visible = ~_dilate_in_place(_dilate_in_place(is_bone | (hu < _GAS_HU)))
    if cranium is not None:
        cavity_fractions = ndimage.uniform_filter(cranium.cavity.voxels.astype(np.float32), 3, mode="nearest")
        is_visible &= resample(Volume(cavity_fractions, cranium.cavity.affine), grid).numpy() > _MIN_CAVITY_FRACTION
    for finding in findings:  # A finding is visible even where it touches bone.
        cube = Grid.from_center(finding.center_ras_mm, (2, 2, 2), finding.max_diameter_mm * np.eye(3))
        box = grid.find_covering_box(cube)
        is_visible[box] = ~_dilate_in_place(is_cortical[box].copy())
    return is_visible


def _project_skull(hu: np.ndarray) -> np.ndarray:
    """Return a low-contrast silhouette of the skull, for orientation, from an array of (row, column, slice)."""
    bone_fractions = np.mean(hu[..., ::_SILHOUETTE_SLICE_STEP] > _CORTICAL_BONE_HU / 2, axis=2)
    return np.interp(bone_fractions, (0, _SILHOUETTE_MAX_BONE_FRACTION), _SILHOUETTE_RANGE_HU)


def _dilate_in_place(mask: np.ndarray) -> np.ndarray:
    """Dilate `mask` with a 3³ cube and return it. This is several times faster than SciPy's filters."""
    for axis in range(3):
        planes = np.moveaxis(mask, axis, 0)
        previous_planes = np.moveaxis(mask.copy(), axis, 0)
        planes[1:] |= previous_planes[:-1]
        planes[:-1] |= previous_planes[1:]
    return mask
