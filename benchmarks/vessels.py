"""Score the artery output against partial vessel labels.

    python benchmarks/vessels.py SUBSET [--heads DIR] [--bundle B]

SUBSET has the directories `images` and `vessels`. The labels omit many vessels, so Dice is computed within 3 mm of
the labeled arteries. `--heads` holds non-contrast scans, in which every artery voxel is a false positive.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from mglia_monai import Segmenter
from mglia_monai.io.filenames import derive_case_name, list_image_files
from mglia_monai.io.vessel_labels import VESSEL_MAP_CLASSES, read_vessel_classes
from mglia_monai.records.label_classes import LabelClass

_SCORED_DISTANCE_MM = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("subset", type=Path)
    parser.add_argument("--heads", type=Path)
    parser.add_argument("--bundle", type=Path)
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.bundle)
    for path in list_image_files(arguments.subset / "images"):
        vessels = segmenter.segment_vessels(path).reorient()
        is_predicted = VESSEL_MAP_CLASSES[vessels.voxels] == LabelClass.ARTERY
        classes = read_vessel_classes(arguments.subset / "vessels" / path.name, vessels).voxels
        is_artery = classes == LabelClass.ARTERY
        is_scored = ndimage.distance_transform_edt(~is_artery, vessels.grid.spacing_mm) <= _SCORED_DISTANCE_MM
        dice = 2 * np.sum(is_predicted & is_artery) / (np.sum(is_predicted & is_scored) + is_artery.sum())
        vein_fraction = is_predicted[classes == LabelClass.VEIN].mean()
        print(f"{derive_case_name(path)}: artery Dice {dice:.3f}; {vein_fraction:.2%} of vein voxels called artery")
    for path in list_image_files(arguments.heads) if arguments.heads else ():
        vessels = segmenter.segment_vessels(path)
        artery_count = np.sum(VESSEL_MAP_CLASSES[vessels.voxels] == LabelClass.ARTERY)
        print(f"{derive_case_name(path)}: {artery_count * vessels.grid.voxel_volume_mm3 / 1000:.2f} mL of artery")


if __name__ == "__main__":
    main()
