"""Inserting several aneurysms into a complete CTA, at sites chosen from its artery labels."""

import numpy as np

from mglia_monai.anatomy.centerline import Centerline
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.inserter import AneurysmInserter
from mglia_monai.insertion.placement import ArterySites, find_sphere_box
from mglia_monai.records.label_classes import LabelClass

_MIN_SEPARATION_MM = 12.0
_ATTEMPTS_PER_ANEURYSM = 60


def find_artery_sites(arteries: Volume) -> ArterySites:
    """Return the centerline points of a boolean artery mask, weighted towards the large arteries."""
    centerline = Centerline.from_mask(arteries)
    is_bifurcation = centerline.neighbor_counts > 2
    return ArterySites(centerline.points_mm, centerline.radii_mm, is_bifurcation, centerline.site_weights)


def insert_into_scan(
    scan: Volume,
    classes: np.ndarray,
    sites: ArterySites,
    count: int,
    inserter: AneurysmInserter,
    rng: np.random.Generator,
) -> tuple[Volume, Volume]:
    """Insert up to `count` separate aneurysms, and whichever distractors `inserter` samples meanwhile.

    Args:
        scan: int16 HU. It is not modified.
        classes: uint8 `LabelClass` values on that grid. It is not modified.
        sites: where aneurysms may arise.
        count: the requested number of aneurysms.
        inserter: renders them.
        rng: samples everything.

    Returns:
        The int16 scan and its uint8 `LabelClass` map.
    """
    hu = scan.voxels.astype(np.float32)
    classes = classes.copy(order="K")
    inserted_count = 0
    for _ in range(_ATTEMPTS_PER_ANEURYSM * count if sites.weights.any() else 0):
        site_mm = sites.points_mm[sites.sample_index(rng)]
        neighborhood = classes[find_sphere_box(scan.grid, site_mm, _MIN_SEPARATION_MM)]
        if (neighborhood == LabelClass.ANEURYSM).any():
            continue
        inserter(Volume(hu, scan.affine), classes, site_mm, rng)
        inserted_count += (neighborhood == LabelClass.ANEURYSM).any()
        if inserted_count == count:
            break
    return Volume(np.rint(hu).astype(np.int16), scan.affine), Volume(classes, scan.affine)
