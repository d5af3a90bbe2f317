"""Writing the datasets that `mglia simulate` and `mglia insert` generate, in the Decathlon layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.writer import to_nifti, write_nifti
from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.files import replace_atomically, write_csv, write_json


def write_generated_case(directory: Path, name: str, image: Volume, label: Volume, suffix: str = ".nii.gz") -> None:
    """Write one scan and its label of `LabelClass` values into the dataset at `directory`."""
    for volume, path in zip((image, label), _get_relative_paths(name, suffix).values(), strict=True):
        with replace_atomically(directory / path) as temporary_path:
            write_nifti(to_nifti(volume), temporary_path)


def write_generated_description(
    directory: Path,
    title: str,
    origin: bool | str,
    patients: Mapping[str, str],
    vessel_labels: Literal["complete", "partial"] | None,
    suffix: str = ".nii.gz",
) -> None:
    """Write `dataset.json` and `patients.csv`.

    Args:
        directory: the dataset's root directory.
        title: the dataset's name.
        origin: the value of `Case["simulated"]`.
        patients: the patient of each case name.
        vessel_labels: whether the labels have all vessels or some; None if they have only aneurysms.
        suffix: of the image files.
    """
    classes = [LabelClass.BACKGROUND, LabelClass.ANEURYSM]
    description: dict[str, Any] = {"name": title, "simulated": origin, "modality": {"0": "CT"}}
    if vessel_labels is not None:
        classes += [LabelClass.ARTERY, LabelClass.VEIN]
        description["vessel_labels"] = vessel_labels
    description["labels"] = {str(label_class.value): label_class.name.lower() for label_class in classes}
    description["numTraining"] = len(patients)
    description["training"] = [_get_relative_paths(name, suffix) for name in patients]
    write_json(directory / "dataset.json", description)
    rows = [{"case": name, "patient": patient} for name, patient in patients.items()]
    write_csv(directory / "patients.csv", ("case", "patient"), rows)


def _get_relative_paths(name: str, suffix: str) -> dict[str, str]:
    return {"image": f"imagesTr/{name}{suffix}", "label": f"labelsTr/{name}{suffix}"}
