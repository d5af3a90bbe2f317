"""Prepare the public heads and vascular trees for `mglia simulate --heads OUT/heads --trees OUT/train/trees`.

    python scripts/prepare_anatomy.py --cta CTA --anatomy ANATOMY -o OUT

`CTA/atlas` has TopBrain vessel labels, and the names in `CTA/val/vessels` are its validation patients. `ANATOMY/heads`
has non-contrast head CTs, and `ANATOMY/trees/train` has IntrA trees, of which every fourth is for validation.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mglia_monai.anatomy.attenuation import AIR_THRESHOLD_HU
from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.geometry.boxes import find_bounding_box, get_box_bounds, make_box
from mglia_monai.geometry.grid import make_affine
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.shapes import TREE_ARTERY_VALUE, TREE_VEIN_VALUE
from mglia_monai.io.filenames import index_by_case_name, list_image_files
from mglia_monai.io.reader import read_scan, read_volume
from mglia_monai.io.writer import to_nifti
from mglia_monai.simulation.filters import blur_array
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import create_directory_atomically

VALIDATION_PERIOD = 4
CROP_MARGIN_VOXELS = 2

TOPBRAIN_FIRST_VEIN = 35
TOPBRAIN_SAGITTAL_SINUS = 40
TOPBRAIN_CAROTIDS = (4, 6)
# The centroid of TopBrain labels in the frame of the heads, in RAS millimeters, and each one's weight in the fit.
LANDMARKS = {
    1: ((0, -13, -16), 2),  # Basilar artery.
    2: ((16, -20, -1), 1),  # P1 and P2 segments.
    3: ((-16, -20, -1), 1),
    4: ((11.5, 4.5, -5), 6),  # Internal carotid arteries.
    6: ((-11.5, 4.5, -5), 6),
    5: ((25, 8, -2), 1),  # M1 segments.
    7: ((-25, 8, -2), 1),
    23: ((10, -27, -45), 0.5),  # Vertebral arteries.
    24: ((-10, -27, -45), 0.5),
    35: ((0, -42, 17), 2),  # Vein of Galen.
    37: ((0, -22, 22), 1),  # Internal cerebral veins.
}
SCALE_RANGE = (0.93, 1.05)

HEAD_SPACING_MM = 0.6
FLAT_AIR_HU = -1000
MAX_AIR_HU = -900
# Attenuation below each bound is rounded to a multiple of the step.
QUANTIZATION_STEPS_HU = {-200: 64, 150: 8, 700: 32, np.inf: 96}
MAX_SOFT_TISSUE_HU = 200
DENOISING_SIGMA_MM = 0.6
MAX_GAS_HU = -20
MIN_FAT_HU = -160
MIN_BONE_HU = 130
MIN_GAS_ML = 20
GAS_SEARCH_SPACING_MM = 1.2
GAS_SEARCH_DISTANCE_MM = 24


def compute_alignment(labels: Volume) -> np.ndarray:
    """Return the 4x4 similarity transform from the world frame of TopBrain `labels` to the frame of the heads.

    Raises:
        InputError: Fewer than three of `LANDMARKS`, or no carotid artery, are labeled.
    """
    indices = ndimage.value_indices(labels.voxels.astype(np.uint8), ignore_value=0)
    values = [value for value in LANDMARKS if value in indices]
    is_carotid = np.isin(values, TOPBRAIN_CAROTIDS)
    if len(values) < 3 or not is_carotid.any():
        raise InputError(f"alignment needs a carotid artery and three of the labels {list(LANDMARKS)}; got {values}")
    source_mm = labels.grid.voxel_to_world([np.mean(indices[value], axis=1) for value in values])
    target_mm = np.array([LANDMARKS[value][0] for value in values])
    weights = np.array([LANDMARKS[value][1] for value in values])
    source_offsets_mm = source_mm - np.average(source_mm, 0, weights)
    target_offsets_mm = target_mm - np.average(target_mm, 0, weights)
    rotation = Rotation.align_vectors(target_offsets_mm, source_offsets_mm, weights)[0].as_matrix()
    scale = np.sqrt((weights @ target_offsets_mm**2).sum() / (weights @ source_offsets_mm**2).sum())
    matrix = np.clip(scale, *SCALE_RANGE) * rotation
    # The carotid arteries alone set the translation, because their siphons must pass beside the sella.
    return make_affine(matrix, (target_mm - source_mm @ matrix.T)[is_carotid].mean(0))


def convert_atlas_tree(labels: Volume) -> Volume:
    """Return TopBrain `labels` as a tree in the frame of the heads. Only the affine moves, so nothing is resampled.

    The superior sagittal sinus is dropped: it would not follow another patient's skull, and the simulator adds one.
    """
    values = np.zeros(TOPBRAIN_SAGITTAL_SINUS + 1, np.uint8)
    values[1:TOPBRAIN_FIRST_VEIN] = TREE_ARTERY_VALUE
    values[TOPBRAIN_FIRST_VEIN:TOPBRAIN_SAGITTAL_SINUS] = TREE_VEIN_VALUE
    return Volume(values[labels.voxels.astype(np.uint8)], compute_alignment(labels) @ labels.affine)


def crop_to_foreground(volume: Volume, foreground: np.ndarray) -> Volume:
    """Return the bounding box of `foreground` in `volume`, with a margin where the volume has one."""
    start, stop = get_box_bounds(find_bounding_box(foreground) or ())
    return volume.crop(
        make_box((start - CROP_MARGIN_VOXELS).clip(0), np.minimum(stop + CROP_MARGIN_VOXELS, foreground.shape))
    )


def compact_head(ct: Volume) -> Volume:
    """Return `ct` as int16 that compresses well: cropped, downsampled, denoised, quantized, and with flat air."""
    grid = ct.grid.resize(np.rint(ct.grid.shape * np.minimum(ct.grid.spacing_mm / HEAD_SPACING_MM, 1)))
    hu = resample(ct, grid).numpy()
    # Noise dominates the file size, and the simulator adds its own. Edges of bone and air keep their sharpness.
    is_soft_tissue = ndimage.maximum_filter(np.abs(hu), 3) < MAX_SOFT_TISSUE_HU
    np.copyto(hu, blur_array(hu, DENOISING_SIGMA_MM / grid.spacing_mm), where=is_soft_tissue)
    steps_hu = np.select([hu < bound for bound in QUANTIZATION_STEPS_HU], list(QUANTIZATION_STEPS_HU.values()))
    quantized = np.where(hu < MAX_AIR_HU, FLAT_AIR_HU, np.rint(hu / steps_hu) * steps_hu).astype(np.int16)
    return crop_to_foreground(Volume(quantized, grid.affine), hu > AIR_THRESHOLD_HU)


def fill_intracranial_gas(ct: Volume) -> Volume | None:
    """Return `ct` with brain attenuation in place of postmortem gas, or None if it has under `MIN_GAS_ML`."""
    if (cranium := Cranium.from_scan(ct)) is None:
        return None
    coarse = ct.subsample(GAS_SEARCH_SPACING_MM)
    brain = resample(cranium.cavity, coarse.grid).numpy() > 0.9
    is_open = ~ndimage.binary_dilation(coarse.voxels > MIN_BONE_HU) | (coarse.voxels < MAX_GAS_HU)
    step_count = round(GAS_SEARCH_DISTANCE_MM / GAS_SEARCH_SPACING_MM)
    cavity = ndimage.binary_dilation(brain, iterations=step_count, mask=is_open)
    cavity |= ndimage.binary_closing(cavity, iterations=3)  # Calcified vessel walls block the dilation.
    is_gas = (resample(Volume(cavity, coarse.affine), ct.grid).numpy() > 0) & (ct.voxels < MAX_GAS_HU)
    is_gas &= ndimage.binary_dilation(ct.voxels < MIN_FAT_HU, iterations=2)  # Excludes fat.
    if is_gas.sum() * ct.grid.spacing_mm.prod() < 1000 * MIN_GAS_ML:
        return None
    is_gas = ndimage.binary_dilation(is_gas) & (ct.voxels < MIN_BONE_HU)  # Includes the partial volume at its edge.
    brain_hu = coarse.voxels[brain & (np.abs(coarse.voxels) < MIN_BONE_HU)]
    voxels = ct.voxels.copy()
    voxels[is_gas] = np.random.default_rng(0).choice(brain_hu[brain_hu > MAX_GAS_HU], is_gas.sum())
    return Volume(voxels, ct.affine)


def index_images(directory: Path) -> dict[str, Path]:
    """Return the image files of `directory` by case name, in name order.

    Raises:
        InputError: It has none.
    """
    if not (paths := list_image_files(directory)):
        raise InputError(f"{directory} has no image files; check --cta and --anatomy")
    return dict(sorted(index_by_case_name(paths).items()))


def write_volume(volume: Volume, path: Path) -> None:
    """Write `volume` with zlib, whose files are smaller than those of the package's faster writer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) as file:
        to_nifti(volume).to_stream(file)


def write_tree(tree: Volume, name: str, is_validation: bool, output_directory: Path) -> None:
    """Write `tree`, cropped, into its split of `output_directory`."""
    cropped = crop_to_foreground(Volume(tree.voxels.astype(np.uint8), tree.affine), tree.voxels > 0)
    write_volume(cropped, output_directory / ("validation" if is_validation else "train") / "trees" / f"{name}.nii.gz")


def prepare_anatomy(cta_directory: Path, anatomy_directory: Path, output_directory: Path) -> None:
    """Write `train/trees`, `validation/trees` and `heads` into `output_directory`."""
    validation_names = index_images(cta_directory / "val" / "vessels").keys()
    for name, path in index_images(cta_directory / "atlas").items():
        write_tree(convert_atlas_tree(read_volume(path)), name, name in validation_names, output_directory)
    for index, (name, path) in enumerate(index_images(anatomy_directory / "trees" / "train").items()):
        write_tree(read_volume(path), name, index % VALIDATION_PERIOD == 0, output_directory)
    for name, path in index_images(anatomy_directory / "heads").items():
        head = compact_head(read_scan(path).reorient())
        write_volume(head, output_directory / "heads" / f"{name}.nii.gz")
        if (filled := fill_intracranial_gas(head)) is not None:
            write_volume(filled, output_directory / "heads" / f"{name}_filled.nii.gz")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cta", type=Path, required=True, metavar="DIR", help="has atlas/ and val/")
    parser.add_argument("--anatomy", type=Path, required=True, metavar="DIR", help="has heads/ and trees/train/")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help="a new directory")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"--output {arguments.output} already exists; use a new directory")
    try:
        with create_directory_atomically(arguments.output) as directory:
            prepare_anatomy(arguments.cta, arguments.anatomy, directory)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
