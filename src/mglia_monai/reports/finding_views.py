"""The views of one lesion in the report: slices with its contour, and its surface mesh on the parent vessel."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.volume import Volume
from mglia_monai.morphometry.parent_vessel import LesionSurfaces
from mglia_monai.reports.reformat import Reformat
from mglia_monai.reports.rendering import VIEWS, View, encode_base64, encode_jpeg_uri

_SIZE_PIXELS = 112
_MIN_FIELD_OF_VIEW_MM = 28
_FIELD_OF_VIEW_DIAMETERS = 2
_MIN_SLICE_SPACING_MM = 0.5
_STACK_THICKNESS_DIAMETERS = 1.4
_WINDOW_MIN_HU = -100
_WINDOW_MAX_RANGE_HU = (400, 1000)
_WINDOW_MAX_TO_LESION_RATIO = 1.7
_MESH_MARGIN_MM = 9
_SAC_DISTANCE_MM = 0.35


@dataclass(frozen=True)
class SliceStackView:
    """The slices through a lesion in one view.

    Attributes:
        view: the orientation.
        size_mm: the width and height of a slice.
        image_uri: the slices, concatenated vertically.
        window_hu: the intensity window.
        contour_paths: each slice's SVG path data, in millimeters.
        positions: each slice's position, such as "S 12.5 mm".
    """

    view: View
    size_mm: float
    image_uri: str
    window_hu: tuple[float, float]
    contour_paths: list[str]
    positions: list[str]


def render_lesion_slices(scan: Volume, lesion: Lesion, slice_count: int) -> list[SliceStackView]:
    """Return an odd `slice_count` of slices through `lesion`, which is on the grid of `scan`, in each of `VIEWS`."""
    size_mm = max(_MIN_FIELD_OF_VIEW_MM, _FIELD_OF_VIEW_DIAMETERS * lesion.max_diameter_mm)
    pixel_mm = size_mm / _SIZE_PIXELS
    slice_spacing_mm = max(_MIN_SLICE_SPACING_MM, _STACK_THICKNESS_DIAMETERS * lesion.max_diameter_mm / slice_count)
    offsets_mm = slice_spacing_mm * (np.arange(slice_count) - slice_count // 2)
    max_hu = round(_WINDOW_MAX_TO_LESION_RATIO * float(scan.voxels[lesion.array_index].mean()), -2)
    window_hu = (_WINDOW_MIN_HU, float(np.clip(max_hu, *_WINDOW_MAX_RANGE_HU)))
    mask = lesion.to_mask()
    stacks = []
    for view in VIEWS:
        reformat = Reformat(view, lesion.center_mm, _SIZE_PIXELS, pixel_mm, slice_count, slice_spacing_mm)
        normal = view.axes[2]
        stack = SliceStackView(
            view=view,
            size_mm=size_mm,
            image_uri=encode_jpeg_uri(reformat.render_slices(scan, window_hu)),
            window_hu=window_hu,
            contour_paths=[_format_svg_path(contours, pixel_mm) for contours in reformat.trace_contours(mask)],
            positions=[_format_position(normal, position_mm) for position_mm in lesion.center_mm @ normal + offsets_mm],
        )
        stacks.append(stack)
    return stacks


def encode_surface_mesh(surfaces: LesionSurfaces) -> dict[str, str]:
    """Return the `data-` attributes from which `report.js` draws the sac on its parent vessel.

    Returns:
        `radius` of a sphere around the lesion in millimeters, and in Base64: `vertices` (int16, scaled to the sphere),
        `faces` (uint16, or uint32 for more than 2¹⁶ vertices) and `sac` (one boolean for each vertex).
    """
    mesh = surfaces.with_vessel
    offsets_mm = mesh.vertices_mm - surfaces.lesion.center_mm
    radius_mm = max(np.linalg.norm(offsets_mm, axis=1).max(), _MESH_MARGIN_MM + surfaces.lesion.max_diameter_mm / 2)
    distances_mm = KDTree(surfaces.sac.vertices_mm).query(mesh.vertices_mm, distance_upper_bound=_SAC_DISTANCE_MM)[0]
    return {
        "vertices": encode_base64(np.rint(offsets_mm / radius_mm * np.iinfo(np.int16).max).astype("<i2").tobytes()),
        "faces": encode_base64(mesh.faces.astype("<u2" if len(offsets_mm) <= 2**16 else "<u4").tobytes()),
        "sac": encode_base64(np.isfinite(distances_mm).tobytes()),
        "radius": f"{radius_mm:.2f}",
    }


def _format_position(normal: np.ndarray, position_mm: float) -> str:
    letters = "RAS" if position_mm >= 0 else "LPI"
    return f"{letters[normal.argmax()]} {abs(position_mm):.1f} mm"


def _format_svg_path(contours: list[np.ndarray], pixel_mm: float) -> str:
    return "".join("M" + " ".join(f"{x:.2f},{y:.2f}" for x, y in (contour * pixel_mm).tolist()) for contour in contours)
