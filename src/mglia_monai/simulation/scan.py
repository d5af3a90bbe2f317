"""Composition of one simulated scan and its labels."""

from collections.abc import Collection, Sequence

import numpy as np

from mglia_monai.geometry.boxes import find_bounding_box
from mglia_monai.geometry.lesions import find_lesions, rasterize_lesions
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.placement import SIZES_MM, ArterySites, insert_aneurysms
from mglia_monai.insertion.shapes import LabeledSac
from mglia_monai.insertion.tubes import Region, rasterize_tubes
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.simulation.arteries import Vessels, sample_arteries
from mglia_monai.simulation.deidentification import erase_voxels, sample_extracranial_mask, sample_face_mask
from mglia_monai.simulation.distractors import (
    add_bony_prominences,
    add_calcifications,
    add_hemorrhage,
    add_metal,
    add_trabecular_clinoids,
    sample_infundibula,
    sample_loops,
)
from mglia_monai.simulation.filters import blur_array
from mglia_monai.simulation.head import Head, RealHead
from mglia_monai.simulation.phantom import Phantom
from mglia_monai.simulation.scanner import WHOLE_HEAD_MM, Scanner, sample_scanner
from mglia_monai.simulation.trees import Tree
from mglia_monai.simulation.veins import add_cavernous_sinuses, add_glands, add_veins, sample_vein_hu
from mglia_monai.utils.errors import InputError

DISTRACTORS = {
    "veins": 0.85,
    "glands": 0.75,
    "infundibula": 0.5,
    "loops": 0.5,
    "calcium": 0.6,
    "knobs": 0.7,
    "contact": 0.65,
    "blood": 0.15,
    "metal": 0.1,
}
"""The probability of each distractor, by its name on the command line.

`calcium` is calcification, `knobs` are bony prominences and trabecular clinoid processes, and `blood` is hemorrhage.
With `contact`, no soft tissue separates the arteries from adjacent bone.
"""

_KEEP_SACS_PROBABILITY = 0.8
_CONNECT_NECK_PROBABILITY = 0.5
_NECK_Z_MM = -120
_SKULL_STRIPPED_PROBABILITY = 0.07
_DEFACED_PROBABILITY = 0.25

_HIGH_ENHANCEMENT_PROBABILITY = 0.3
_HIGH_ENHANCEMENT_HU = (380, 640)
_CLINICAL_ENHANCEMENT_HU = (210, 310, 480)  # Minimum, mode and maximum, before partial volume averaging.
_MAX_PERIPHERAL_DECAY = 0.3
_THROMBUS_HU = (45, 70)
_PERIVASCULAR_HU = (0, 60)

# A sac can erode bone, but its contour there is visible only if soft tissue separates the two.
_MAX_BONE_FRACTION_WITH_CONTACT = 0.2
_MAX_BONE_FRACTION_WITH_GAP = 0.7
_MIN_PARENT_RADIUS_MM = 0.6
# Cavernous, petrous and vertebral aneurysms are less frequent than intradural ones, and none is in the neck.
_SITE_Z_MM = (-42, -36, -18, -11)
_SITE_Z_WEIGHTS = (0, 0.1, 0.4, 1)

# Below 0.5, so that the label of a vessel about one voxel wide stays connected.
_MIN_VESSEL_OCCUPANCY = 0.42
# Thick slices average two planes, and a voxel with one of them in the aneurysm is labeled despite rounding error.
_MIN_ANEURYSM_OCCUPANCY = 0.499


def simulate_scan(
    seed: int | Sequence[int],
    aneurysms: int = 1,
    field_of_view_mm: Sequence[float] | None = WHOLE_HEAD_MM,
    sizes_mm: Sequence[float] = SIZES_MM,
    distractors: Collection[str] | None = None,
    head_ct: Volume | None = None,
    tree: Tree | None = None,
    sacs: Sequence[LabeledSac] = (),
    vessels: bool = False,
) -> tuple[Volume, Volume]:
    """Simulate a head CTA. Equal arguments give equal results.

    Args:
        seed: Seeds every random parameter.
        aneurysms: The number of aneurysms to insert.
        field_of_view_mm: See `sample_scanner`. With None, a small field may receive fewer aneurysms, and some scans
            are defaced or skull-stripped.
        sizes_mm: The range of the maximum diameter of the inserted aneurysms.
        distractors: The names in `DISTRACTORS` to include. None samples them.
        head_ct: A non-contrast head CT with its origin at the circle of Willis, which replaces the synthetic head.
        tree: Real vessels, which replace the synthetic ones. Four scans in five also keep the tree's aneurysms.
        sacs: Real aneurysms that serve as shapes for the inserted ones, besides generated shapes.
        vessels: Whether to label all arteries and veins too. It does not change the image or the aneurysm label.

    Returns:
        The image as int16 HU, stored LPS, and a uint8 map of `LabelClass` values on the same grid. Without `vessels`
        that is the binary aneurysm mask.

    Raises:
        InputError: A distractor is unknown, or the aneurysms do not fit in `field_of_view_mm`.
    """
    rng = np.random.default_rng(seed)
    selected = _select_distractors(distractors, rng)
    scanner = sample_scanner(field_of_view_mm, rng)
    artery_hu = _sample_artery_hu(rng)
    head = Head(rng) if head_ct is None else RealHead(head_ct, rng)
    phantom = Phantom(head.render_hu(scanner.phantom_grid), scanner.phantom_grid)
    anatomy = _sample_vessels(phantom, head, tree, rng)
    lumen = _rasterize_lumen(phantom, anatomy, selected, rng)
    if "knobs" in selected:
        add_bony_prominences(phantom, rng)
        add_trabecular_clinoids(phantom, anatomy.centerline, artery_hu, rng)

    aneurysm_mask = np.zeros(phantom.grid.shape, np.uint8)
    for sac in anatomy.sacs:
        aneurysm_mask.put(sac.flat_indices[sac.occupancy > 0.5], 1)
    real_sac_count = len(find_lesions(Volume(aneurysm_mask, phantom.grid.affine))) if anatomy.sacs else 0
    insertions = insert_aneurysms(
        aneurysms,
        sizes_mm,
        _make_artery_sites(phantom, anatomy),
        Volume(lumen, phantom.grid.affine),
        phantom.hu,
        aneurysm_mask,
        _MAX_BONE_FRACTION_WITH_CONTACT if "contact" in selected else _MAX_BONE_FRACTION_WITH_GAP,
        rng,
        sacs,
    )
    if len(insertions) < aneurysms and field_of_view_mm is not None:
        raise InputError(
            f"{aneurysms} aneurysms of {sizes_mm[0]:g} to {sizes_mm[1]:g} mm do not fit in field_of_view_mm="
            f"{tuple(field_of_view_mm)}; request fewer or smaller aneurysms, or a larger field of view"
        )

    if "contact" not in selected:
        _add_perivascular_gap(phantom, lumen, rng.uniform(0.4, 0.9))
    if "blood" in selected:
        add_hemorrhage(phantom, anatomy.centerline, rng)
    veins = _add_venous_enhancement(phantom, head, anatomy, artery_hu, selected, rng)
    for insertion in insertions:
        if insertion.thrombus is not None:
            phantom.hu[insertion.box] += insertion.thrombus * (rng.uniform(*_THROMBUS_HU) - phantom.hu[insertion.box])
    _fill_lumen(phantom, lumen, artery_hu, rng).remove_from(veins)
    dense_regions = []
    if "calcium" in selected:
        dense_regions += add_calcifications(phantom, anatomy.centerline, artery_hu, rng)
    if "metal" in selected:
        dense_regions += add_metal(phantom, anatomy.centerline, aneurysm_mask, rng)
    for region in dense_regions:
        region.remove_from(lumen)
        region.remove_from(veins)

    image = scanner.make_volume(scanner.acquire_image(phantom.hu, rng))
    labels = Volume.zeros(image.grid, np.uint8)
    if vessels:
        labels.voxels[scanner.resample_to_scan(veins) >= _MIN_VESSEL_OCCUPANCY] = LabelClass.VEIN
        labels.voxels[scanner.resample_to_scan(lumen) >= _MIN_VESSEL_OCCUPANCY] = LabelClass.ARTERY
    _label_aneurysms(labels, scanner, aneurysm_mask, real_sac_count + len(insertions))
    if field_of_view_mm is None:
        if rng.random() < _SKULL_STRIPPED_PROBABILITY:
            erase_voxels(image, labels, sample_extracranial_mask(scanner.scan_grid, head, rng), rng)
        elif rng.random() < _DEFACED_PROBABILITY:
            erase_voxels(image, labels, sample_face_mask(scanner.scan_grid, rng), rng)
    return image, labels


def _select_distractors(names: Collection[str] | None, rng: np.random.Generator) -> set[str]:
    sampled = {name for name, probability in DISTRACTORS.items() if rng.random() < probability}
    if names is None:
        return sampled
    if unknown := set(names) - DISTRACTORS.keys():
        raise InputError(f"distractors must be among {', '.join(DISTRACTORS)}; got {', '.join(sorted(unknown))}")
    return set(names)


def _sample_artery_hu(rng: np.random.Generator) -> float:
    if rng.random() < _HIGH_ENHANCEMENT_PROBABILITY:
        return rng.uniform(*_HIGH_ENHANCEMENT_HU)
    return rng.triangular(*_CLINICAL_ENHANCEMENT_HU)


def _sample_vessels(phantom: Phantom, head: Head, tree: Tree | None, rng: np.random.Generator) -> Vessels:
    if tree is None:
        return sample_arteries(phantom, head, rng)
    connect_neck = rng.random() < _CONNECT_NECK_PROBABILITY or phantom.grid.corners_mm[:, 2].min() < _NECK_Z_MM
    return tree.sample_vessels(phantom, head, rng.random() < _KEEP_SACS_PROBABILITY, connect_neck, rng)


def _rasterize_lumen(phantom: Phantom, anatomy: Vessels, distractors: set[str], rng: np.random.Generator) -> np.ndarray:
    """Return the dense occupancy of the arteries, including the variants that `distractors` selects."""
    variants = []
    if "infundibula" in distractors:
        variants += sample_infundibula(anatomy.centerline, rng)
    if "loops" in distractors:
        variants += sample_loops(anatomy.centerline, rng)
    lumen = np.zeros(phantom.grid.shape, np.float32)
    for region in (*anatomy.lumen, rasterize_tubes(variants, phantom.grid)):
        region.add_to(lumen)
    return lumen


def _make_artery_sites(phantom: Phantom, anatomy: Vessels) -> ArterySites:
    """Weight the centerline as in patients: most aneurysms are on large arteries near the circle of Willis."""
    points_mm, radii_mm = anatomy.centerline
    weights = 0.12 + np.exp(-((np.linalg.norm(points_mm, axis=1) / 38) ** 4))
    weights *= np.minimum(radii_mm, 1.3) ** 3 * np.interp(points_mm[:, 2], _SITE_Z_MM, _SITE_Z_WEIGHTS)
    is_in_field = phantom.grid.contains_points(points_mm, margin_voxels=3 / phantom.grid.spacing_mm)
    weights[(radii_mm < _MIN_PARENT_RADIUS_MM) | ~is_in_field] = 0
    return ArterySites(points_mm, radii_mm, anatomy.is_bifurcation, weights)


def _add_perivascular_gap(phantom: Phantom, lumen: np.ndarray, gap_mm: float) -> None:
    """Replace the bone and air within about `gap_mm` of `lumen` with soft tissue."""
    if (box := find_bounding_box(lumen > 0)) is None:
        return
    grid = phantom.grid.crop(box)
    subsampled = Volume(lumen[box], grid.affine).subsample(1.0)
    proximity = Volume(blur_array(subsampled.voxels, gap_mm / subsampled.grid.spacing_mm), subsampled.affine)
    weights = resample(proximity, grid).numpy()
    is_near = weights > 0
    hu = phantom.hu[box][is_near]
    phantom.hu[box][is_near] = hu + np.minimum(4 * weights[is_near], 1) * (hu.clip(*_PERIVASCULAR_HU) - hu)


def _add_venous_enhancement(
    phantom: Phantom, head: Head, anatomy: Vessels, artery_hu: float, distractors: set[str], rng: np.random.Generator
) -> np.ndarray:
    """Add the veins and glands that `distractors` selects, and return the dense occupancy of the veins."""
    vein_hu = sample_vein_hu(artery_hu, rng)
    veins = np.zeros(phantom.grid.shape, np.float32)
    if "glands" in distractors:
        add_glands(phantom, artery_hu, rng)
        add_cavernous_sinuses(phantom, anatomy.centerline, artery_hu, vein_hu, rng).add_to(veins)
    if "veins" in distractors:
        for region in add_veins(phantom, head, anatomy, vein_hu, rng):
            region.add_to(veins)
    return veins


def _fill_lumen(phantom: Phantom, lumen: np.ndarray, artery_hu: float, rng: np.random.Generator) -> Region:
    """Enhance `lumen` heterogeneously, and less in the distal branches, which the contrast bolus reaches later."""
    region = Region.from_occupancy(lumen)
    positions_mm = phantom.get_positions(region)
    distal_weights = np.interp(np.linalg.norm(positions_mm, axis=1), (25, 70), (0, 1))
    distal_weights *= np.interp(positions_mm[:, 2], (-35, -10), (0, 1))
    texture = phantom.sample_texture(region, rng.uniform(8, 30), rng)
    factors = 1 + rng.uniform(0, 0.08) * texture - rng.uniform(0, _MAX_PERIPHERAL_DECAY) * distal_weights
    return phantom.fill_region(region, artery_hu * factors)


def _label_aneurysms(labels: Volume, scanner: Scanner, aneurysm_mask: np.ndarray, count: int) -> None:
    """Write the `count` largest components into `labels`. Resampling can separate fragments from a sac."""
    if count:
        resampled = Volume(scanner.resample_to_scan(aneurysm_mask) >= _MIN_ANEURYSM_OCCUPANCY, labels.affine)
        components = sorted(find_lesions(resampled), key=lambda lesion: -lesion.volume_mm3)
        rasterize_lesions(components[:count], labels.voxels)
