"""Reading a case's label with its dataset's classes, and detecting labels that cannot be correct."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from mglia_monai.data.description import DESCRIPTION_FILE
from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.filenames import is_image_file
from mglia_monai.io.label_names import classify_names, is_aneurysm_name, is_generic_name
from mglia_monai.io.labels import (
    LABEL_VALUES_OPTION,
    LabelMap,
    LabelValues,
    read_label_image,
    read_label_map,
    require_values_present,
)
from mglia_monai.records.case import Case
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError

# The upper percentile tolerates thrombus and partial volume; the lower one tolerates calcification and coils.
_LESION_PERCENTILES = (10, 90)
_MIN_LUMEN_HU = 100
_MAX_LUMEN_HU = 900
_MIN_MEDIAN_ARTERY_HU = 75

_BINARY_MASK_VALUES = {1, 255}


def read_case_label(case: Case, image: Volume) -> LabelMap:
    """Read the label of `case` onto the grid of `image.reorient()`, with the classes of its dataset.

    Raises:
        InputError: as `read_label_map` does, and if the label has a value that its `dataset.json` does not declare.
    """
    return read_label_map(
        str(case["label"]), image, case.get("label_values"), classifier=partial(_classify_values, case)
    )


def validate_label_values(cases: Sequence[Case], label_values: Mapping[str, LabelValues]) -> None:
    """Check the label values of a dataset as a whole.

    Args:
        cases: cases of one dataset.
        label_values: by case name, the values of each label that was read.

    Raises:
        InputError: if a requested value occurs nowhere, or if unexplained values differ between the cases.
    """
    if cases[0].get("has_requested_values"):
        require_values_present(cases[0]["label_values"], label_values.values(), LABEL_VALUES_OPTION)
    elif not cases[0].get("class_values") and cases[0].get("label_values") is None:
        examples = {value: name for name, values in label_values.items() for value in values.unnamed}
        if len(examples) > 1 and examples.keys() != _BINARY_MASK_VALUES:
            listing = ", ".join(f"{value} (in {examples[value]})" for value in sorted(examples))
            raise InputError(
                f"the labels have different values, which may be different classes: {listing}; "
                f"select the aneurysm values with {LABEL_VALUES_OPTION}"
            )


def find_shared_labels(cases: Sequence[Case]) -> dict[str, str]:
    """Return an error message, by case name, for each case whose label file also marks aneurysms in another case."""
    cases_by_label = defaultdict(list)
    for case in cases:
        # One DICOM Segmentation may reference several series, and it is matched to each by its own metadata.
        if (label := case.get("label")) and not (case.get("study") and Path(label).suffix.lower() in ("", ".dcm")):
            cases_by_label[Path(label).resolve()].append(case)
    return {
        case["case"]: "the same label file marks aneurysms in more than one scan"
        for path, group in cases_by_label.items()
        if len(group) > 1 and path.is_file() and _has_aneurysm(path, group[0])
        for case in group
    }


def is_enhanced_lesion(image: Volume, lesion: Lesion) -> bool:
    """Return whether part of `lesion`, which is on the grid of `image`, has the attenuation of an enhanced lumen."""
    low_hu, high_hu = np.percentile(image.voxels[lesion.array_index], _LESION_PERCENTILES)
    return bool(high_hu >= _MIN_LUMEN_HU and low_hu <= _MAX_LUMEN_HU)


def find_misplaced_label_error(image: Volume, label: LabelMap) -> str | None:
    """Return an error message if `label`, which is on the grid of `image`, lies off the enhanced vessels.

    That is the case if none of its aneurysms is enhanced, or if most of its artery voxels are not.
    """
    advice = "check that the label belongs to this scan and is not flipped or shifted"
    lesions = find_lesions(label.aneurysm_mask)
    if lesions and not any(is_enhanced_lesion(image, lesion) for lesion in lesions):
        median_hu = np.median(np.concatenate([image.voxels[lesion.array_index] for lesion in lesions]))
        return f"its labeled aneurysms lie off the enhanced vessels (median {median_hu:.0f} HU); {advice}"
    if label.classes.voxels.max() >= LabelClass.ARTERY:
        artery_hu = image.voxels.T[LabelClass.ARTERY.value == label.classes.voxels.T]
        if artery_hu.size and (median_hu := np.median(artery_hu)) < _MIN_MEDIAN_ARTERY_HU:
            return f"its labeled arteries lie off the enhanced vessels (median {median_hu:.0f} HU); {advice}"
    return None


def _classify_values(case: Case, names: Mapping[int, str]) -> Mapping[int, int]:
    declared = case.get("class_values", {})
    values = case.get("label_values")
    if not declared:
        # Only dataset.json declares vessel classes: a segment named "parent artery" covers a few millimeters.
        classes = classify_names(names, LABEL_VALUES_OPTION, values)
        return {
            value: classes[value] for value in classes if classes[value] in (LabelClass.ANEURYSM, LabelClass.IGNORED)
        }
    if case.get("has_requested_values"):
        return declared
    if values is None and all(names.values()):  # The only declared class is aneurysm, and each segment has a name.
        return _classify_values({}, names)
    if undeclared := sorted(names.keys() - declared.keys()):
        raise InputError(
            f"it has the label values {', '.join(map(str, undeclared))}, which {DESCRIPTION_FILE} does not declare; "
            f"add them to its `labels`, or select the aneurysm values with {LABEL_VALUES_OPTION}"
        )
    for value, name in names.items():
        if not is_generic_name(name) and is_aneurysm_name(name) != (declared[value] == LabelClass.ANEURYSM):
            raise InputError(
                f"the name of its segment {value} ({name}) does not match that value's class in {DESCRIPTION_FILE}; "
                f"correct one of them, or select the aneurysm values with {LABEL_VALUES_OPTION}"
            )
    return declared


def _has_aneurysm(path: Path, case: Case) -> bool:
    if not is_image_file(path):
        return True
    try:
        label = read_label_image(path, case.get("label_values"), classifier=partial(_classify_values, case))
    except InputError:
        return False  # Reading the case reports this error.
    return bool(label.aneurysm_mask.voxels.any())
