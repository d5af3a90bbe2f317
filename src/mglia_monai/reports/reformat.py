"""Multiplanar reformats (MPR) with mask contours, for the report, TensorBoard and the benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageDraw
from scipy import ndimage
from skimage.measure import find_contours

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.reports.rendering import VIEWS, View, convert_to_grayscale

_CONTOUR_SIGMA_PIXELS = 0.6
_CONTOUR_LEVEL = 0.45  # Below 0.5, so that smoothing does not remove the contour of a single voxel.
_OVERLAY_WINDOW_HU = (-100, 700)
_LABEL_COLOR = (0, 255, 0)
_PREDICTION_COLOR = (255, 0, 0)


@dataclass(frozen=True)
class Reformat:
    """A stack of square slices in one view.

    Attributes:
        view: the orientation of the slices.
        center_mm: (3,) RAS position of the center of the stack.
        size_pixels: the width and height of a slice.
        pixel_mm: the pixel spacing.
        slice_count: the number of slices.
        slice_spacing_mm: the distance between adjacent slices.
    """

    view: View
    center_mm: np.ndarray
    size_pixels: int
    pixel_mm: float
    slice_count: int = 1
    slice_spacing_mm: float = 1.0

    @property
    def grid(self) -> Grid:
        """The sampling grid, indexed by (row, column, slice)."""
        steps_mm = self.view.axes.T * (self.pixel_mm, self.pixel_mm, self.slice_spacing_mm)
        return Grid.from_center(self.center_mm, (self.size_pixels, self.size_pixels, self.slice_count), steps_mm)

    def render_slices(self, scan: Volume, window_hu: tuple[float, float]) -> Image.Image:
        """Return the windowed slices of `scan`, concatenated vertically. Pixels outside the scan are black."""
        grid = self.grid
        hu = resample(scan, grid).numpy()
        # Resampling replicates the border voxels, which would look like anatomy.
        if not scan.grid.contains_points(grid.corners_mm).all():
            positions_mm = grid.voxel_to_world(np.moveaxis(np.indices(grid.shape), 0, -1))
            hu[~scan.grid.contains_points(positions_mm)] = window_hu[0]
        return convert_to_grayscale(np.moveaxis(hu, 2, 0).reshape(-1, self.size_pixels), window_hu)

    def trace_contours(self, mask: Volume) -> list[list[np.ndarray]]:
        """Return each slice's contours of `mask`, as (N, 2) arrays of (x, y) in pixels from the top left corner."""
        return [_trace_slice(fractions) for fractions in np.moveaxis(resample(mask, self.grid).numpy(), 2, 0)]


def render_overlay(
    scan: Volume, label: Volume, prediction: Volume, center_mm: np.ndarray, size_pixels: int, pixel_mm: float
) -> Image.Image:
    """Return the axial, coronal and sagittal slices through a point, concatenated horizontally.

    Args:
        scan: the scan in HU.
        label: the mask with the green contour.
        prediction: the mask with the red contour. Coincident contours are yellow.
        center_mm: (3,) RAS position of the center of each slice.
        size_pixels: the width and height of each slice.
        pixel_mm: the pixel spacing.
    """
    overlay = Image.new("RGB", (len(VIEWS) * size_pixels, size_pixels))
    for index, view in enumerate(VIEWS):
        reformat = Reformat(view, center_mm, size_pixels, pixel_mm)
        contours = ImageChops.add(
            _draw_contours(reformat.trace_contours(label)[0], size_pixels, _LABEL_COLOR),
            _draw_contours(reformat.trace_contours(prediction)[0], size_pixels, _PREDICTION_COLOR),
        )
        image = reformat.render_slices(scan, _OVERLAY_WINDOW_HU).convert("RGB")
        image.paste(contours, mask=contours)
        overlay.paste(image, (index * size_pixels, 0))
    return overlay


def _trace_slice(fractions: np.ndarray) -> list[np.ndarray]:
    if fractions.max() <= _CONTOUR_LEVEL:
        return []
    contours = find_contours(ndimage.gaussian_filter(fractions, _CONTOUR_SIGMA_PIXELS), _CONTOUR_LEVEL)
    return [contour[:, ::-1] + 0.5 for contour in contours]


def _draw_contours(contours: Sequence[np.ndarray], size_pixels: int, color: tuple[int, int, int]) -> Image.Image:
    layer = Image.new("RGBA", (size_pixels, size_pixels))
    for contour in contours:
        ImageDraw.Draw(layer).line(contour.ravel().tolist(), color)
    return layer
