"""A case's `report.html` and thumbnail, and a result directory's `index.html`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageOps

from mglia_monai.geometry.volume import Volume
from mglia_monai.morphometry.parent_vessel import LesionSurfaces
from mglia_monai.records.case_files import INDEX_FILE, CaseFiles
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.reports.environment import render_template
from mglia_monai.reports.finding_views import encode_surface_mesh, render_lesion_slices
from mglia_monai.reports.mip import Projection, render_projections
from mglia_monai.reports.rendering import JPEG_QUALITY
from mglia_monai.utils.files import write_text

# These limits bound the size of the report for a scan with many lesions.
_MAX_RENDERED_FINDINGS = 12
_MAX_RENDERED_CANDIDATES = 6
_FINDING_SLICE_COUNT = 31
_THUMBNAIL_PIXELS = 160
_MARKER_COLOR = "#ffb000"
_ORIENTATION_COLOR = "#8fd3ff"


class _Measurement(NamedTuple):
    title: str
    attribute: str
    format_string: str


_MEASUREMENTS = (
    _Measurement("Maximum diameter", "max_diameter_mm", "%.1f mm"),
    _Measurement("Volume", "volume_mm3", "%.1f mm³"),
    _Measurement("Neck diameter", "neck_diameter_mm", "%.1f mm"),
    _Measurement("Height", "height_mm", "%.1f mm"),
    _Measurement("Width", "width_mm", "%.1f mm"),
    _Measurement("Parent vessel", "parent_diameter_mm", "%.1f mm"),
    _Measurement("Aspect ratio", "aspect_ratio", "%.2f"),
    _Measurement("Dome-to-neck ratio", "dome_to_neck_ratio", "%.2f"),
    _Measurement("Size ratio", "size_ratio", "%.2f"),
    _Measurement("Dome area", "dome_area_mm2", "%.1f mm²"),
    _Measurement("Undulation", "undulation_index", "%.2f"),
    _Measurement("Non-sphericity", "nonsphericity_index", "%.2f"),
    _Measurement("Mean attenuation", "mean_hu", "%.0f HU"),
)


def write_report(result: FindingsFile, scan: Volume, surfaces: Sequence[LesionSurfaces], files: CaseFiles) -> None:
    """Write a case's `report.html`, which is self-contained, and its thumbnail for the index.

    Args:
        result: the content of `findings.json`.
        scan: the reoriented scan.
        surfaces: the lesions and meshes of the first findings, on the grid of `scan`.
        files: the output paths.
    """
    projections = render_projections(scan, result.findings)
    finding_views = [
        {
            "finding": finding,
            "stacks": render_lesion_slices(scan, finding_surfaces.lesion, _FINDING_SLICE_COUNT),
            "mesh": encode_surface_mesh(finding_surfaces),
        }
        for finding, finding_surfaces in zip(result.findings[:_MAX_RENDERED_FINDINGS], surfaces, strict=False)
    ]
    candidate_stacks = [
        render_lesion_slices(scan, candidate.to_candidate(scan.grid).lesion, slice_count=1)
        for candidate in result.candidates[:_MAX_RENDERED_CANDIDATES]
    ]
    page = render_template(
        "report.html",
        result=result,
        projections=projections,
        finding_views=finding_views,
        candidate_stacks=candidate_stacks,
        measurements=_MEASUREMENTS,
        grid=scan.grid,
        index_file=INDEX_FILE,
    )
    files.report.write_text(page, encoding="utf-8", errors="replace")
    _render_thumbnail(projections[0]).save(files.thumbnail, quality=JPEG_QUALITY)


def write_index(path: Path, cases: list[dict[str, Any]]) -> None:
    """Write the sortable table of a result directory.

    Args:
        path: the output file.
        cases: each case's `case`, `status` and `message`, and unless it failed, its `mask` origin and the content of
            its `findings.json`.
    """
    training_descriptions = sorted({text for case in cases if (text := case.get("model", {}).get("trained_on"))})
    write_text(path, render_template("index.html", cases=cases, training_descriptions=training_descriptions))


def _render_thumbnail(projection: Projection) -> Image.Image:
    size = (_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS)
    thumbnail = ImageOps.contain(projection.image, size, Image.Resampling.LANCZOS).convert("RGB")
    drawing = ImageDraw.Draw(thumbnail)
    pixels_per_mm = thumbnail.width / projection.size_mm[0]
    for x, y, radius in projection.markers:
        drawing.circle((x * pixels_per_mm, y * pixels_per_mm), radius * pixels_per_mm, outline=_MARKER_COLOR, width=2)
    labels = projection.view.orientation_labels
    drawing.text((2, thumbnail.height / 2), labels[0], _ORIENTATION_COLOR, anchor="lm")
    drawing.text((thumbnail.width - 2, thumbnail.height / 2), labels[1], _ORIENTATION_COLOR, anchor="rm")
    return thumbnail
