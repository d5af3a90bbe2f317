"""Convert TopBrain's CTA to the aneurysm-free training scans of the shipped weights.

    python scripts/prepare_cta.py CTA OUT

CTA has the directories `train` and `clipped`, each with `images` and `vessels`. OUT becomes a dataset whose labels
hold arteries and veins, and no aneurysm.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

from mglia_monai.data.generated_dataset import write_generated_case, write_generated_description
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.filenames import index_by_case_name, list_image_files
from mglia_monai.io.reader import read_scan
from mglia_monai.io.vessel_labels import read_vessel_classes

_BRAIN_HU = 38
_BRAIN_NOISE_HU = 13
_BONE_HU_PER_VOXEL = 450  # How steeply restored bone rises beyond the clipping level.


def restore_clipped_values(hu: np.ndarray, is_vessel: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return int16 HU with noisy brain in place of the lower clipping level, and dense bone in place of the upper."""
    noise = ndimage.gaussian_filter(rng.standard_normal(hu.shape, np.float32), 0.7)
    noise /= noise.std()
    is_floor = hu == hu.min()
    # The attenuation falls from the clipping level to that of brain within about one voxel.
    floor_depth = ndimage.gaussian_filter(is_floor.astype(np.float32), 0.7)
    brain_hu = np.interp(floor_depth, (0.4, 0.95), (hu.min(), _BRAIN_HU)) + _BRAIN_NOISE_HU * noise
    is_bone = (hu == hu.max()) & ~is_vessel
    bone_depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(is_bone).clip(max=2.5), 0.7)
    bone_hu = hu + _BONE_HU_PER_VOXEL * (bone_depth - 0.35).clip(0) * (1 + 0.05 * noise)
    return np.rint(np.select([is_floor, is_bone], [np.minimum(brain_hu, hu), bone_hu], hu)).astype(np.int16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cta", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    patients = {}
    for subset in ("train", "clipped"):
        for name, path in index_by_case_name(list_image_files(arguments.cta / subset / "images")).items():
            image: Volume = read_scan(path).reorient()
            classes = read_vessel_classes(arguments.cta / subset / "vessels" / path.name, image)
            if subset == "clipped":
                image = Volume(restore_clipped_values(image.voxels, classes.voxels > 0, rng), image.affine)
            write_generated_case(arguments.output_directory, name, image, classes)
            patients[name] = name
    write_generated_description(arguments.output_directory, "TopBrain CTA", False, patients, "partial")


if __name__ == "__main__":
    main()
