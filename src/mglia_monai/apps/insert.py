"""`mglia insert`: a labeled dataset from aneurysm-free CTA."""

import functools
import logging
from collections import Counter
from pathlib import Path

import numpy as np

from mglia_monai.apps.segment import Segmenter
from mglia_monai.data.generated_dataset import write_generated_case, write_generated_description
from mglia_monai.data.inputs import list_inference_cases
from mglia_monai.data.suitability import validate_scan
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.inserter import AneurysmInserter
from mglia_monai.insertion.placement import SIZES_MM
from mglia_monai.insertion.scan import find_artery_sites, insert_into_scan
from mglia_monai.io.filenames import index_by_case_name, list_image_files
from mglia_monai.io.reader import read_scan
from mglia_monai.io.vessel_labels import VESSEL_MAP_CLASSES, read_vessel_classes
from mglia_monai.records.case import INSERTED, Case
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError, wrap_read_errors
from mglia_monai.utils.files import create_directory_atomically, require_empty_directory

logger = logging.getLogger(__name__)

_DEFAULT_CASES_PER_SCAN = 5
_ANEURYSM_COUNTS = (2, 6)  # Minimum and maximum per case.
_DISTRACTOR_PROBABILITY = 0.25


def write_inserted_dataset(
    images: Path,
    output_directory: Path,
    vessel_directory: Path | None = None,
    sac_directory: Path | None = None,
    case_count: int | None = None,
    seed: int = 0,
) -> None:
    """Write a dataset of real scans with inserted aneurysms.

    Args:
        images: an aneurysm-free CTA, or a directory of them, in any format that `mglia segment` reads.
        output_directory: a new or empty directory for the dataset.
        vessel_directory: holds vessel labels named `<case>` or `<case>_vessels`. For a scan without one, the shipped
            network segments the vessels.
        sac_directory: holds tree label maps whose aneurysms serve as shapes, besides generated ones.
        case_count: the number of cases, which take the scans in turn; by default five per scan.
        seed: the same seed and inputs give the same dataset.

    Raises:
        InputError: if `output_directory` is not empty, or a scan is unsuitable or has no room for an aneurysm.
    """
    require_empty_directory(output_directory)
    scans = list_inference_cases(images)
    if repeated := [name for name, count in Counter(scan["case"] for scan in scans).items() if count > 1]:
        raise InputError(f"Several scans in {images} have the case name {', '.join(repeated)}; rename them.")
    vessel_paths = _match_vessel_labels(scans, vessel_directory)
    case_count = case_count or _DEFAULT_CASES_PER_SCAN * len(scans)
    if case_count < len(scans):
        logger.warning("--cases is %d, so only the first %d of %d scans are used.", case_count, case_count, len(scans))
    inserter = AneurysmInserter(1.0, SIZES_MM, _DISTRACTOR_PROBABILITY, sac_directory)
    get_segmenter = functools.cache(Segmenter)
    patients: dict[str, str] = {}
    with create_directory_atomically(output_directory) as directory:
        for scan_index, case in enumerate(scans[:case_count]):
            with wrap_read_errors(f"case {case['case']}"):
                if "problem" in case:
                    raise InputError(case["problem"])
                scan = read_scan(case["image"])
                validate_scan(scan)
            if case["case"] in vessel_paths:
                classes = read_vessel_classes(vessel_paths[case["case"]], scan)
            else:
                vessels = get_segmenter().segment_vessels(case["image"]).reorient()
                classes = Volume(VESSEL_MAP_CLASSES[vessels.voxels], vessels.affine)
            names = {f"{case['case']}_{index:03d}": index for index in range(scan_index, case_count, len(scans))}
            _write_cases(directory, names, scan.reorient(), classes, inserter, seed)
            patients |= dict.fromkeys(names, case.get("patient") or case["case"])
        write_generated_description(directory, "Inserted aneurysms in real CTA", INSERTED, patients, "partial")
    logger.info("The dataset of %d cases is in %s.", case_count, output_directory)


def _match_vessel_labels(scans: list[Case], vessel_directory: Path | None) -> dict[str, Path]:
    """Return the vessel label of each case that has one."""
    if vessel_directory is None:
        return {}
    # The second pattern finds the files that `mglia segment --save-vessels` writes.
    files = index_by_case_name([*list_image_files(vessel_directory), *vessel_directory.glob("*/*_vessels.nii.gz")])
    names = [scan["case"] for scan in scans]
    paths = {name: path for name in names if (path := files.get(f"{name}_vessels") or files.get(name))}
    if not paths:
        raise InputError(f"--vessels {vessel_directory} has no label for any scan; name each file after its scan.")
    if unlabeled := [name for name in names if name not in paths]:
        logger.info("No vessel label was found for %s, so the network segments the vessels.", ", ".join(unlabeled))
    return paths


def _write_cases(
    directory: Path, indices: dict[str, int], scan: Volume, classes: Volume, inserter: AneurysmInserter, seed: int
) -> None:
    """Write one case of `scan` for each name in `indices`, whose values seed the cases."""
    sites = find_artery_sites(Volume(classes.voxels == LabelClass.ARTERY, classes.affine))
    for name, index in indices.items():
        rng = np.random.default_rng([seed, index])
        count = int(rng.integers(*_ANEURYSM_COUNTS, endpoint=True))
        image, label = insert_into_scan(scan, classes.voxels, sites, count, inserter, rng)
        lesions = find_lesions(Volume(label.voxels == LabelClass.ANEURYSM, label.affine))
        if not lesions:
            raise InputError(
                f"No aneurysm could be inserted into case {name}: its arteries are not enhanced, or its vessel label "
                "does not lie on them. Correct the label, or remove the scan."
            )
        label.voxels[label.voxels == LabelClass.UNLABELED] = LabelClass.BACKGROUND
        write_generated_case(directory, name, image, label)
        logger.info("%s: aneurysms of %s mm.", name, ", ".join(f"{lesion.max_diameter_mm:.1f}" for lesion in lesions))
