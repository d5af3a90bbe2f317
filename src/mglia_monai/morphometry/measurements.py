"""The measurements of a sac, as `docs/measurements.md` defines them."""

from dataclasses import replace

import numpy as np
from scipy.spatial import ConvexHull

from mglia_monai.geometry.volume import Volume
from mglia_monai.morphometry.parent_vessel import ParentVessel
from mglia_monai.records.findings import Measurements

_SECTION_THICKNESS_MM = 0.25
_CALIPER_ANGLE_COUNT = 60
_NONSPHERICITY_TOLERANCE = 0.06  # The discretization error for a hemisphere, whose true index is 0.


def measure_sac(parent: ParentVessel, scan: Volume) -> Measurements:
    """Measure `parent.sac`.

    Args:
        parent: the sac with its parent vessel.
        scan: Hounsfield units, on the lesion's grid.

    Returns:
        Rounded measurements in the frame of `scan`. Where a value is None, `unmeasured` states why.
    """
    sac = parent.sac
    lesion = sac.lesion
    mesh = sac.mesh
    hull_volume_mm3 = ConvexHull(mesh.vertices_mm, qhull_options="QJ").volume
    measurements = Measurements(
        center_ras_mm=_round_vector(lesion.center_mm),
        max_diameter_mm=round(lesion.max_diameter_mm, 2),
        volume_mm3=round(lesion.volume_mm3, 2),
        surface_area_mm2=round(float(mesh.areas_mm2.sum()), 2),
        undulation_index=round(max(1 - mesh.volume_mm3 / hull_volume_mm3, 0.0), 3),
        mean_hu=round(float(scan.voxels[lesion.array_index].mean()), 1),
        cut_by_edge=lesion.touches_edge,
    )
    if (neck := sac.neck) is None:
        return replace(measurements, unmeasured=f"No neck was found: {sac.missing_neck_reason}.")

    offsets_mm = mesh.vertices_mm - neck.center_mm
    # The attenuation moves this mesh by a fraction of a voxel relative to the one that defines the maximum diameter.
    neck_diameter_mm = min(float(neck.diameter_mm), lesion.max_diameter_mm)
    height_mm = min(float((offsets_mm @ neck.normal).max()), lesion.max_diameter_mm)
    width_mm = min(_compute_width(offsets_mm, neck.normal), lesion.max_diameter_mm)
    max_height_mm = float(np.linalg.norm(offsets_mm, axis=1).max())
    dome_area_mm2 = float(np.delete(mesh.areas_mm2, neck.faces).sum())
    nonsphericity_index = _compute_nonsphericity(mesh.volume_mm3, dome_area_mm2)
    parent_diameter_mm = parent.diameter_mm

    reasons = []
    if parent_diameter_mm is None:
        reasons.append("The parent vessel could not be followed beyond the neck.")
    if nonsphericity_index is None:
        reasons.append("The non-sphericity index is undefined, because the lesion extends far below its neck plane.")
    return replace(
        measurements,
        neck_diameter_mm=round(neck_diameter_mm, 2),
        height_mm=round(height_mm, 2),
        width_mm=round(width_mm, 2),
        aspect_ratio=round(height_mm / neck_diameter_mm, 2),
        dome_to_neck_ratio=round(width_mm / neck_diameter_mm, 2),
        parent_diameter_mm=None if parent_diameter_mm is None else round(parent_diameter_mm, 2),
        size_ratio=None if parent_diameter_mm is None else round(max_height_mm / parent_diameter_mm, 2),
        dome_area_mm2=round(dome_area_mm2, 2),
        nonsphericity_index=nonsphericity_index,
        neck_center_ras_mm=_round_vector(neck.center_mm),
        neck_normal_ras=_round_vector(neck.normal),
        unmeasured=" ".join(reasons) or None,
    )


def _compute_nonsphericity(volume_mm3: float, dome_area_mm2: float) -> float | None:
    """Return the rounded index, or None if the sac is not a dome on a planar neck.

    No dome on a plane has less area than the hemisphere of its volume, so the true index is never negative.
    """
    index = float(1 - np.cbrt(18 * np.pi * volume_mm3**2) / dome_area_mm2)
    return None if index < -_NONSPHERICITY_TOLERANCE else round(max(index, 0.0), 3)


def _compute_width(points_mm: np.ndarray, normal: np.ndarray) -> float:
    """Return the largest caliper diameter of any section of the (N, 3) `points_mm` perpendicular to `normal`."""
    in_plane_mm = points_mm @ np.linalg.svd(normal[None])[2][1:].T
    angles = np.linspace(0, np.pi, _CALIPER_ANGLE_COUNT, endpoint=False)
    projections_mm = in_plane_mm @ np.array([np.cos(angles), np.sin(angles)])
    sections = np.floor(points_mm @ normal / _SECTION_THICKNESS_MM)
    return max(float(np.ptp(projections_mm[sections == section], axis=0).max()) for section in np.unique(sections))


def _round_vector(vector: np.ndarray) -> tuple[float, ...]:
    return tuple(vector.round(3).tolist())
