"""Reading a vessel label file that comes without class names."""

import logging
from pathlib import Path

import numpy as np

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import align_label
from mglia_monai.io.reader import read_volume
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

logger = logging.getLogger(__name__)

_TOPBRAIN_FIRST_VEIN_VALUE = 35
_TOPBRAIN_MAX_VALUE = 40
_TOPBRAIN_ICA_AND_M1_VALUES = (4, 5, 6, 7)
VESSEL_MAP_CLASSES = np.array([LabelClass.BACKGROUND, LabelClass.ARTERY, LabelClass.VEIN], np.uint8)
"""The `LabelClass` of each value of `<case>_vessels.nii.gz`."""


def read_vessel_classes(path: Path, image: Volume) -> Volume:
    """Return the arteries and veins of a label file as uint8 `LabelClass` values on the grid of `image.reorient()`.

    A file with values up to 2 has 1 for artery and 2 for vein. One with higher values, among them an internal
    carotid or M1 segment, follows the TopBrain and TopCoW challenges: 1 to 34 are arteries, and 35 to 40 veins.

    Raises:
        InputError: if the file follows neither convention, or lies on another grid.
    """
    labels = read_volume(path)
    values = np.unique(labels.voxels)
    is_topbrain = np.isin(values, _TOPBRAIN_ICA_AND_M1_VALUES).any()
    if not np.isin(values, range(_TOPBRAIN_MAX_VALUE + 1 if is_topbrain else len(VESSEL_MAP_CLASSES))).all():
        raise InputError(
            f"The vessel label {path} has values from {values[0]:g} to {values[-1]:g}. Use 1 for artery and 2 for "
            "vein, or TopBrain's values: 1 to 34 for arteries and 35 to 40 for veins."
        )
    lookup_table = VESSEL_MAP_CLASSES
    if is_topbrain:
        logger.info("%s has values above 2, so they are read as TopBrain's: arteries to 34, then veins.", path.name)
        lookup_table = VESSEL_MAP_CLASSES[np.digitize(range(_TOPBRAIN_MAX_VALUE + 1), (1, _TOPBRAIN_FIRST_VEIN_VALUE))]
    return align_label(image, Volume(lookup_table[labels.voxels.astype(np.uint8)], labels.affine))
