"""Writing points as a 3D Slicer markups file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from nibabel.affines import apply_affine

from mglia_monai.geometry.grid import LPS_TO_RAS
from mglia_monai.utils.files import write_json

# Slicer reads the format version from this URL and does not fetch it.
_SCHEMA_URL = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


class MarkupPoint(NamedTuple):
    """One control point. Slicer shows `label` in its views, and `description` in its point table."""

    label: str
    description: str
    position_ras_mm: Sequence[float]


def write_markups(path: Path, points: Iterable[MarkupPoint]) -> None:
    """Write `points` as one point list, in Slicer's default coordinate system, LPS. `path` ends in `.mrk.json`."""
    control_points = [
        {
            "id": str(number),
            "label": point.label,
            "description": point.description,
            "position": apply_affine(LPS_TO_RAS, point.position_ras_mm).tolist(),  # The matrix is its own inverse.
            "positionStatus": "defined",
        }
        for number, point in enumerate(points, 1)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "controlPoints": control_points}
    write_json(path, {"@schema": _SCHEMA_URL, "markups": [markup]})
