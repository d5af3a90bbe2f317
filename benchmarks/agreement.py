"""Compare default inference with `--exhaustive` in eager float32: python benchmarks/agreement.py [DATASET ...]

It segments simulated scans with whole-head, cropped and long fields of view, and then each dataset's test cases.
"""

import argparse
from collections.abc import Iterable, Iterator

import numpy as np
from common import QUICK_HELP, print_row

from mglia_monai import Segmenter
from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.data.case_labels import read_case_label
from mglia_monai.data.selection import list_ground_truth_cases
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.reader import read_scan
from mglia_monai.io.writer import to_nifti
from mglia_monai.metrics.comparison import Comparison
from mglia_monai.metrics.matching import count_overlap_voxels
from mglia_monai.runtime import configure_allocator
from mglia_monai.simulation.scan import DISTRACTORS, simulate_scan
from mglia_monai.simulation.scanner import WHOLE_HEAD_MM

_SEED = 7002
_FIELDS_OF_VIEW_MM = (*[WHOLE_HEAD_MM] * 4, (170, 210, 300), (170, 210, 70), (90, 110, 120))
_QUICK_FIELD_OF_VIEW_MM = (48, 48, 40)
_ANEURYSM_COUNT = 40  # Enough that some are at the rare locations near the skull base.
_SIZES_MM = (2, 9)
# The circle of Willis relative to the centroid of the cranial cavity, and the location classes relative to that.
_CIRCLE_OF_WILLIS_OFFSET_MM = (0, 22, -22)
_MIN_DISTAL_DISTANCE_MM = 40
_MAX_POSTERIOR_A_MM = -10
_MAX_BASAL_S_MM = -14


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*")
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    options = parser.parse_args()
    configure_allocator()
    default = Segmenter()
    exhaustive = Segmenter(exhaustive=True)
    exhaustive.inferer.compiled = False
    exhaustive.inferer.amp = False
    print_row(
        "Scans",
        "True positives of `--exhaustive`",
        "Distal, posterior, basal",
        "Lost by default inference",
        "Minimum lesion Dice",
        "Minimum scan Dice",
    )
    simulated_scans = (
        simulate_scan([_SEED, index], 2 if options.quick else _ANEURYSM_COUNT, field_of_view_mm, _SIZES_MM, DISTRACTORS)
        for index, field_of_view_mm in enumerate([_QUICK_FIELD_OF_VIEW_MM] if options.quick else _FIELDS_OF_VIEW_MM)
    )
    compare_segmenters("simulated", simulated_scans, default, exhaustive)
    for dataset in options.datasets:
        compare_segmenters(dataset, read_labeled_scans(dataset), default, exhaustive)


def compare_segmenters(
    name: str, labeled_scans: Iterable[tuple[Volume, Volume]], default: Segmenter, exhaustive: Segmenter
) -> None:
    """Print how well the masks of `default` agree with those of `exhaustive` on (scan, label) pairs."""
    lesion_dice: list[float] = []
    scan_dice = []
    positions_mm = []
    for scan, label in labeled_scans:
        ground_truth = find_lesions(label.reorient())
        reference = exhaustive.segment(to_nifti(scan)).lesions
        actual = default.segment(to_nifti(scan)).lesions
        reference_matches = Comparison(ground_truth, reference).ground_truth_matches
        actual_matches = Comparison(ground_truth, actual).ground_truth_matches
        mutual_matches = Comparison(reference, actual).ground_truth_matches
        for index, match in reference_matches.items():
            mutual_match = mutual_matches.get(match.prediction_index)
            lesion_dice.append((mutual_match.dice or 0) if mutual_match and index in actual_matches else 0)
        if (cranium := Cranium.from_scan(scan.reorient())) and cranium.is_complete:
            centroid_mm = cranium.cavity.grid.voxel_to_world(np.argwhere(cranium.cavity.voxels)).mean(0)
            origin_mm = centroid_mm + _CIRCLE_OF_WILLIS_OFFSET_MM
            positions_mm += [ground_truth[index].center_mm - origin_mm for index in reference_matches]
        voxel_count = sum(len(lesion.indices) for lesion in reference + actual)
        scan_dice.append(2 * count_overlap_voxels(reference, actual).sum() / voxel_count if voxel_count else 1)
    offsets_mm = np.reshape(positions_mm, (-1, 3))
    location_counts = (
        np.sum(np.linalg.norm(offsets_mm, axis=1) > _MIN_DISTAL_DISTANCE_MM),
        np.sum(offsets_mm[:, 1] < _MAX_POSTERIOR_A_MM),
        np.sum(offsets_mm[:, 2] < _MAX_BASAL_S_MM),
    )
    print_row(
        f"{len(scan_dice)} {name}",
        len(lesion_dice),
        ", ".join(map(str, location_counts)),
        lesion_dice.count(0),
        f"{min(lesion_dice, default=1):.3f}",
        f"{min(scan_dice):.3f}",
    )


def read_labeled_scans(dataset: str) -> Iterator[tuple[Volume, Volume]]:
    """Yield the scan and the aneurysm mask of each test case."""
    for case in list_ground_truth_cases(dataset):
        scan = read_scan(case["image"])
        yield scan, read_case_label(case, scan).aneurysm_mask


if __name__ == "__main__":
    main()
