"""A scan prepared for training: cropped, in the scan frame, with its lesions, classes and sampling points."""

from dataclasses import dataclass

import numpy as np

from mglia_monai.anatomy.attenuation import AIR_THRESHOLD_HU
from mglia_monai.data.partial_labels import has_vessel_voxels, mark_unlabeled_voxels
from mglia_monai.data.sampling_points import find_sampling_points
from mglia_monai.geometry.boxes import find_bounding_box
from mglia_monai.geometry.lesions import Lesion, find_lesions, rasterize_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import align_label
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class LabeledScan:
    """A scan and its labels, all in the scan frame.

    Attributes:
        image: int16 HU, cropped to the patient.
        downsampled: `image.downsampled`.
        lesions: the aneurysms, on the grid of `image`.
        points_mm: an (N, 3) array of candidate patch centers for each of `POINT_TYPES`.
        classes: a uint8 `LabelClass` map on the grid of `image`; None without vessel labels and ignored voxels.
        has_vessel_labels: whether `classes` labels vessels. If not, its background may contain any vessel.
    """

    image: Volume
    downsampled: Volume
    lesions: list[Lesion]
    points_mm: dict[str, np.ndarray]
    classes: Volume | None = None
    has_vessel_labels: bool = False

    @classmethod
    def prepare(cls, image: Volume, label: Volume) -> LabeledScan:
        """Prepare a scan from its aneurysm mask.

        Args:
            image: the scan in HU.
            label: nonzero in aneurysms. It may be stored in another orientation, and may be a crop.

        Raises:
            InputError: if the grids differ or the scan contains only air.
        """
        return cls.from_classes(image, Volume((label.voxels > 0).view(np.uint8), label.affine))

    @classmethod
    def from_classes(cls, image: Volume, classes: Volume, has_complete_vessels: bool = False) -> LabeledScan:
        """Prepare a scan from a label map.

        Args:
            image: the scan in HU.
            classes: a uint8 `LabelClass` map. It may be stored in another orientation, and may be a crop.
            has_complete_vessels: whether every vessel is labeled. If not, possible vessels become `UNLABELED`.

        Raises:
            InputError: if the grids differ or the scan contains only air.
        """
        image = image.reorient()
        voxels = align_label(image, classes).voxels
        is_aneurysm = voxels == LabelClass.ANEURYSM.value
        box = find_bounding_box((image.voxels > AIR_THRESHOLD_HU) | is_aneurysm)
        if box is None:
            raise InputError(f"the scan contains only air: no voxel is above {AIR_THRESHOLD_HU} HU")
        image = image.crop(box).to_scan_frame()
        lesions = find_lesions(Volume(is_aneurysm[box], image.affine))

        classes = Volume(voxels[box], image.affine)
        if classes.voxels.max() <= LabelClass.ANEURYSM:
            return cls(image, image.downsampled, lesions, find_sampling_points(image))
        has_vessel_labels = has_vessel_voxels(classes)
        if has_vessel_labels and not has_complete_vessels:
            classes = mark_unlabeled_voxels(image, classes)
        points_mm = find_sampling_points(image, classes if has_vessel_labels else None)
        return cls(image, image.downsampled, lesions, points_mm, classes, has_vessel_labels)

    def rasterize_lesions(self) -> Volume:
        """Return the lesions as a uint8 mask on the grid of `image`."""
        label = Volume.zeros(self.image.grid, np.uint8)
        rasterize_lesions(self.lesions, label.voxels)
        return label
