"""Inserting an aneurysm, or a structure that resembles one, at a site of a real CTA."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mglia_monai.anatomy.attenuation import SOFT_TISSUE_HU
from mglia_monai.geometry.boxes import find_bounding_box, get_box_bounds, make_box
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.distractors import (
    make_crossing_vessel,
    make_infundibulum,
    make_loop,
    make_occluded_branch,
    make_plaque,
)
from mglia_monai.insertion.placement import ArterySegment, find_sphere_box, place_aneurysm, sample_size_mm
from mglia_monai.insertion.rendering import ArterialRegion
from mglia_monai.insertion.shapes import LabeledSac, extract_sacs
from mglia_monai.insertion.tubes import rasterize_tubes
from mglia_monai.io.filenames import list_image_files
from mglia_monai.io.reader import read_volume
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

_ATTEMPT_COUNT = 4
_MAX_OBSTACLE_FRACTION = 0.15
_ENHANCEMENT_RANGE = (0.75, 1.0, 1.15)  # Minimum, mode and maximum, relative to the parent's blood.
_THROMBUS_HU = (50, 80)
_DISTRACTOR_RADIUS_MM = 22.0
_BLUR_MARGIN_VOXELS = 3
_MIN_INFUNDIBULUM_PARENT_RADIUS_MM = 1.2


class AneurysmInserter:
    """Adds synthetic aneurysms to real arteries, for the patch sampler and for `mglia insert`.

    The same renderer also adds infundibula, vessel loops, occluded branches, crossing veins and calcified plaques,
    so that a network cannot tell an aneurysm by the traces of its insertion.

    Args:
        share: the probability that the patch sampler inserts something into a patch that is centered on an artery.
        sizes_mm: the range of maximum diameters.
        distractor_probability: the probability that a call inserts a distractor and no aneurysm.
        sac_directory: holds tree label maps (1 artery, 2 to 254 aneurysms), whose aneurysms serve as shapes besides
            the generated ones.

    Raises:
        InputError: if a probability is outside 0 to 1, or `sac_directory` holds no usable aneurysm.
    """

    def __init__(
        self,
        share: float = 1.0,
        sizes_mm: Sequence[float] = (2.4, 14.0),
        distractor_probability: float = 0.15,
        sac_directory: str | Path | None = None,
    ) -> None:
        for name, value in (("share", share), ("distractor_probability", distractor_probability)):
            if not 0 <= value <= 1:
                raise InputError(f"`{name}` of the aneurysm inserter is {value}; use a probability from 0 to 1.")
        self.probability = share
        self.sizes_mm = tuple(sizes_mm)
        self.distractor_probability = distractor_probability
        self.sacs = [] if sac_directory is None else read_sacs(Path(sac_directory).expanduser())

    def __call__(self, image: Volume, classes: np.ndarray, site_mm: np.ndarray, rng: np.random.Generator) -> bool:
        """Insert an aneurysm or a distractor at `site_mm`, and return whether one fitted.

        Args:
            image: float32 HU on a grid with orthogonal axes. It is modified in place.
            classes: uint8 `LabelClass` values on that grid, also modified in place.
            site_mm: a point in an artery, (3,).
            rng: samples everything.
        """
        is_distractor = rng.random() < self.distractor_probability
        size_mm = sample_size_mm(self.sizes_mm, rng)
        box = find_sphere_box(image.grid, site_mm, _DISTRACTOR_RADIUS_MM if is_distractor else 5 + 1.4 * size_mm)
        region = ArterialRegion.from_site(image.crop(box), classes[box], site_mm)
        segment = None if region is None else ArterySegment.from_lumen(region.lumen, site_mm)
        if region is None or segment is None:
            return False
        if is_distractor:
            _insert_distractor(region, classes[box], segment, rng)
            return True
        return any(self._insert_aneurysm(region, classes[box], segment, size_mm, rng) for _ in range(_ATTEMPT_COUNT))

    def _insert_aneurysm(
        self,
        region: ArterialRegion,
        classes: np.ndarray,
        segment: ArterySegment,
        size_mm: float,
        rng: np.random.Generator,
    ) -> bool:
        insertion = place_aneurysm(
            segment, size_mm, self.sizes_mm, region.lumen, region.obstacles, _MAX_OBSTACLE_FRACTION, rng, self.sacs
        )
        if insertion is None or (classes[insertion.box] == LabelClass.ANEURYSM).any():
            return False
        contrast_hu = region.estimate_blood_hu(segment.radius_mm) - SOFT_TISSUE_HU
        sac_hu = SOFT_TISSUE_HU + contrast_hu * rng.triangular(*_ENHANCEMENT_RANGE)
        region.add_structure(insertion.box, insertion.occupancy, sac_hu, rng)
        if insertion.thrombus is not None:
            region.add_structure(insertion.box, insertion.thrombus, rng.uniform(*_THROMBUS_HU), rng)
        classes[insertion.box][insertion.mask] = LabelClass.ANEURYSM
        return True


def read_sacs(directory: Path) -> list[LabeledSac]:
    """Return the aneurysm shapes of the tree label maps in `directory`.

    Raises:
        InputError: if there is none.
    """
    sacs = [sac for path in list_image_files(directory) for sac in extract_sacs(read_volume(path))]
    if not sacs:
        raise InputError(
            f"The sac directory {directory} holds no aneurysm that is attached to an artery. Supply label maps with "
            "1 for artery and one value from 2 to 254 for each aneurysm."
        )
    return sacs


def _insert_distractor(
    region: ArterialRegion, classes: np.ndarray, segment: ArterySegment, rng: np.random.Generator
) -> None:
    # Vessel ends are the most frequent false positives, so that builder is listed several times.
    builders = [make_loop, make_crossing_vessel, make_plaque, *[make_occluded_branch] * 4]
    if segment.radius_mm >= _MIN_INFUNDIBULUM_PARENT_RADIUS_MM:
        builders.append(make_infundibulum)
    builder = builders[rng.integers(len(builders))]
    wall_mm, outward = segment.sample_wall_point(region.lumen, region.obstacles, 4, rng)
    occupancy = np.zeros(region.image.grid.shape, np.float32)
    occupancy.put(*rasterize_tubes(builder(wall_mm, outward, segment.direction, rng), region.image.grid))
    box = find_bounding_box(occupancy)
    if box is None:
        return
    start, stop = get_box_bounds(box)
    box = make_box(np.maximum(start - _BLUR_MARGIN_VOXELS, 0), stop + _BLUR_MARGIN_VOXELS)
    blood_hu = region.estimate_blood_hu(segment.radius_mm)
    if builder is make_plaque:
        target_hu = max(1.9 * blood_hu, rng.uniform(700, 1600))
        label_class = LabelClass.BACKGROUND
    elif builder is make_crossing_vessel:
        target_hu = SOFT_TISSUE_HU + (blood_hu - SOFT_TISSUE_HU) * rng.uniform(0.4, 1.05)
        label_class = LabelClass.UNLABELED  # Nothing in the image says whether it is an artery or a vein.
    else:
        target_hu = blood_hu * rng.uniform(0.9, 1.1)
        label_class = LabelClass.ARTERY if (classes == LabelClass.ARTERY).any() else LabelClass.UNLABELED
    region.add_structure(box, occupancy[box], target_hu, rng)
    is_replaced = (occupancy[box] > 0.5) & (classes[box] == LabelClass.BACKGROUND) & ~region.obstacles[box]
    classes[box][is_replaced] = label_class
