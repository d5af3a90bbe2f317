"""The surface mesh of a lesion, and the neck on it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from mglia_monai.geometry.diameter import find_volume_preserving_level
from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.volume import Volume
from mglia_monai.morphometry.lesion_roi import SCANNER_BLUR_SIGMA_VOXELS, LesionROI, is_undersampled
from mglia_monai.morphometry.mesh import Mesh

_ROI_MARGIN_MM = 2.0
_ROI_MIN_SPACING_MM = 0.18
_ROI_MAX_SIZE = 72

_VESSEL_MARGIN_MM = 1.0
_MAX_WALL_CORRECTION = 0.15  # As a fraction of the lesion's peak.
_RIM_SHARPNESS = 1.7  # 1 rounds off the rim of the neck, and 2 flares it.
_MIN_SUPPORT_FRACTION = 0.1  # Of the peak of `mask_fraction`. The corner of an isolated voxel has 0.125.
_OUTSIDE_VALUE = -2.0  # Below every value that the field has within its support.

_MIN_VOXEL_COUNT_FOR_NECK = 8
_MIN_NECK_AREA_MM2 = 0.3
_MAX_CONTACT_AREA_FRACTION = 0.7
_MIN_NECK_FLATNESS = 0.25  # The ratio of the projected area to the area.


@dataclass(frozen=True, eq=False)
class Neck:
    """The opening of a sac into its parent vessel.

    Attributes:
        faces: the indices of the mesh faces that form the opening.
        center_mm: (3,) mean position of the opening's rim.
        normal: (3,) unit vector that points into the dome.
        diameter_mm: the diameter of the circle that has the opening's projected area.
    """

    faces: np.ndarray
    center_mm: np.ndarray
    normal: np.ndarray
    diameter_mm: float


@dataclass(frozen=True, eq=False)
class Sac:
    """A lesion with its surface.

    Attributes:
        lesion: the voxels.
        mesh: the closed surface, including the opening.
        neck: the opening, or None.
        missing_neck_reason: a clause that states why `neck` is None.
    """

    lesion: Lesion
    mesh: Mesh
    neck: Neck | None
    missing_neck_reason: str | None

    @classmethod
    def from_lesion(cls, lesion: Lesion, scan: Volume) -> Sac:
        """Fit a smooth surface that encloses the lesion's volume and stays within a voxel of its mask.

        Args:
            lesion: a lesion on the grid of `scan`.
            scan: Hounsfield units.
        """
        roi = LesionROI.from_lesion(lesion, scan, _ROI_MARGIN_MM, _ROI_MIN_SPACING_MM, _ROI_MAX_SIZE)
        excess_fraction = roi.lumen_fraction - roi.lesion_fraction
        is_near_vessel = ndimage.binary_dilation(
            roi.is_vessel, iterations=round(_VESSEL_MARGIN_MM / roi.spacing_mm) or 1
        )
        vessel_fraction = excess_fraction.clip(0) * is_near_vessel
        # The attenuation locates the wall within the outermost voxels. Blur lowers the peak of a thin lesion, so the
        # limit scales with it.
        max_correction = _MAX_WALL_CORRECTION * roi.lesion_fraction.max()
        wall_correction = (excess_fraction - vessel_fraction).clip(-max_correction, max_correction)
        tissue_fraction = 1 - roi.lesion_fraction - _RIM_SHARPNESS * vessel_fraction - 2 * wall_correction
        if is_undersampled(lesion, roi.grid):
            mesh = _mesh_mask(lesion)
        else:
            # Comparing the lesion with each neighboring class, and not with their sum, preserves the rim.
            field = roi.lesion_fraction - np.maximum(vessel_fraction, tissue_fraction)
            support = roi.mask_fraction > _MIN_SUPPORT_FRACTION * roi.mask_fraction.max()
            mesh = _mesh_field(Volume(field, roi.grid.affine), support, lesion.volume_mm3)

        if lesion.touches_edge:
            return cls(lesion, mesh, None, "the lesion is cut by the scan's edge")
        if not roi.is_enhanced:
            return cls(lesion, mesh, None, "the lesion is not enhanced")
        if len(lesion.indices) < _MIN_VOXEL_COUNT_FOR_NECK:
            return cls(lesion, mesh, None, f"the lesion has fewer than {_MIN_VOXEL_COUNT_FOR_NECK} voxels")
        is_contact = roi.interpolate_values(vessel_fraction - tissue_fraction, mesh.centers_mm) > 0
        return cls(lesion, mesh, *_find_neck(mesh, is_contact, roi))


def _mesh_mask(lesion: Lesion) -> Mesh:
    """Return the surface of the blurred mask on the scan's grid, for a lesion that is too long for the ROI's grid."""
    mask = lesion.to_mask()
    field = ndimage.gaussian_filter(mask.voxels.astype(np.float32), SCANNER_BLUR_SIGMA_VOXELS, mode="constant")
    return _mesh_field(Volume(field, mask.affine), field > 0, lesion.volume_mm3)


def _mesh_field(field: Volume, support: np.ndarray, volume_mm3: float) -> Mesh:
    """Return the level set of `field` that encloses `volume_mm3` and lies within the boolean array `support`."""
    voxel_count = min(round(volume_mm3 / field.grid.voxel_volume_mm3), int(support.sum()), support.size - 1)
    level = find_volume_preserving_level(np.where(support, field.voxels, _OUTSIDE_VALUE), max(voxel_count, 1))
    values = (field.voxels - level) / max(field.voxels[support].max() - level, 1e-6)
    return Mesh.from_field(Volume(np.where(support, values, -np.abs(values)), field.affine))


def _find_neck(mesh: Mesh, is_contact: np.ndarray, roi: LesionROI) -> tuple[Neck | None, str | None]:
    """Return the neck, or the reason why there is none, given which faces border on a vessel.

    Of several contact regions, the neck is the largest and most enhanced: a wall between two lumens is less dense.
    """
    contact_faces = np.flatnonzero(is_contact)
    edges = mesh.faces[contact_faces][:, [0, 1, 1, 2]].reshape(-1, 2).T
    graph = sparse.coo_matrix((np.ones(edges.shape[1]), edges), shape=(len(mesh.vertices_mm),) * 2)
    region_labels = sparse.csgraph.connected_components(graph, directed=False)[1][mesh.faces[contact_faces, 0]]
    enhancement_hu = roi.interpolate_values(roi.hu, mesh.centers_mm[contact_faces]) - roi.half_maximum_hu
    region_scores = np.bincount(region_labels, mesh.areas_mm2[contact_faces] * enhancement_hu, minlength=1)
    faces = contact_faces[region_labels == region_scores.argmax()]

    area_vector_mm2 = -mesh.area_vectors_mm2[faces].sum(0)
    projected_area_mm2 = float(np.linalg.norm(area_vector_mm2))
    area_mm2 = mesh.areas_mm2[faces].sum()
    if (
        area_mm2 > _MAX_CONTACT_AREA_FRACTION * mesh.areas_mm2.sum()
        or projected_area_mm2 < _MIN_NECK_FLATNESS * area_mm2
    ):
        return None, "enhancement or bone surrounds the lesion, which may be fusiform or only partly outlined"
    if projected_area_mm2 < _MIN_NECK_AREA_MM2:
        return None, "no enhanced vessel meets the lesion"
    rim_vertices = np.intersect1d(mesh.faces[faces], np.delete(mesh.faces, faces, axis=0))
    center_mm = mesh.vertices_mm[rim_vertices if len(rim_vertices) else mesh.faces[faces].ravel()].mean(0)
    return Neck(faces, center_mm, area_vector_mm2 / projected_area_mm2, 2 * np.sqrt(projected_area_mm2 / np.pi)), None
