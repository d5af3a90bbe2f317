"""The parent vessel of a sac: its mesh and its diameter."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.volume import Volume
from mglia_monai.morphometry.lesion_roi import LesionROI
from mglia_monai.morphometry.mesh import Mesh
from mglia_monai.morphometry.sac import Sac

_ROI_MARGIN_MM = 8.0
_ROI_MIN_SPACING_MM = 0.33
_ROI_MAX_SIZE = 90

_LUMEN_SIGMA_VOXELS = 0.6
_LESION_SIGMA_VOXELS = 0.7
_MAX_DISCONNECTED_VALUE = -0.3

_NECK_DISTANCE_RANGE_MM = (1.5, 4.5)  # Beyond the neck's radius.
_REFINEMENT_OFFSETS_VOXELS = (np.indices((7, 7, 7)).reshape(3, -1).T - 3) / 5


class LesionSurfaces(NamedTuple):
    """A finding's voxels and meshes, for its report and its STL files.

    Attributes:
        lesion: the voxels.
        sac: the lesion's surface.
        with_vessel: the surface of the lesion and the vessels that are connected to it.
    """

    lesion: Lesion
    sac: Mesh
    with_vessel: Mesh


@dataclass(frozen=True, eq=False)
class ParentVessel:
    """The vessels that are connected to a sac within `_ROI_MARGIN_MM` of its bounding box.

    Attributes:
        sac: the sac.
        roi: the region that contains both.
        is_connected: boolean array on `roi.grid`; true in the sac and in those vessels.
    """

    sac: Sac
    roi: LesionROI
    is_connected: np.ndarray

    @classmethod
    def from_sac(cls, sac: Sac, scan: Volume) -> ParentVessel:
        """Segment the vessels around `sac` in `scan`, the Hounsfield units on the lesion's grid."""
        roi = LesionROI.from_lesion(sac.lesion, scan, _ROI_MARGIN_MM, _ROI_MIN_SPACING_MM, _ROI_MAX_SIZE)
        is_lesion = roi.mask_fraction >= min(0.5, roi.mask_fraction.max())
        is_lumen = ndimage.binary_dilation(roi.is_vessel) & (roi.hu > roi.half_maximum_hu)
        return cls(sac, roi, _select_components(is_lesion | is_lumen, is_lesion))

    @cached_property
    def mesh(self) -> Mesh:
        """The surface of the sac and its vessels, with flat ends at the faces of the ROI."""
        roi = self.roi
        if not roi.is_enhanced:
            return self.sac.mesh
        lumen_field = (ndimage.gaussian_filter(roi.hu, _LUMEN_SIGMA_VOXELS) - roi.half_maximum_hu) / roi.half_maximum_hu
        lesion_fraction = ndimage.gaussian_filter(roi.mask_fraction, _LESION_SIGMA_VOXELS)
        lesion_field = 2 * lesion_fraction / lesion_fraction.max() - 1
        field = np.maximum(lumen_field.clip(-1, 1), lesion_field)
        field = np.where(ndimage.binary_dilation(self.is_connected), field, np.minimum(field, _MAX_DISCONNECTED_VALUE))
        is_inside = ndimage.binary_fill_holes(_select_components(field > 0, lesion_field >= 0))
        return Mesh.from_field(Volume(np.where(is_inside, np.abs(field), -np.abs(field)), roi.grid.affine))

    @property
    def diameter_mm(self) -> float | None:
        """The diameter of the largest sphere in the lumen beside the neck; None without a neck or such a lumen."""
        if (neck := self.sac.neck) is None:
            return None
        points_mm = self.roi.grid.voxel_to_world(np.argwhere(self.is_connected & self.roi.is_vessel))
        distances_mm = np.linalg.norm(points_mm - neck.center_mm, axis=1) - neck.diameter_mm / 2
        points_mm = points_mm[(distances_mm > _NECK_DISTANCE_RANGE_MM[0]) & (distances_mm < _NECK_DISTANCE_RANGE_MM[1])]
        if len(points_mm) == 0:
            return None
        wall_tree = KDTree(self.mesh.vertices_mm)
        center_mm = points_mm[wall_tree.query(points_mm)[0].argmax()]
        return 2 * float(wall_tree.query(center_mm + _REFINEMENT_OFFSETS_VOXELS * self.roi.spacing_mm)[0].max())


def _select_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the 6-connected components of `mask` that contain a voxel of `seeds`."""
    labels, _ = ndimage.label(mask)
    return np.isin(labels, np.unique(labels[seeds])) & mask
