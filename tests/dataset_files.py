"""Builders of small datasets: empty files where only names matter, and 24 mm phantoms where voxels do."""

import json

import numpy as np
from support import make_sphere, save_nifti

SHAPE = (24, 24, 24)
SAC = make_sphere(SHAPE, (8, 12, 15), 2)
ARTERY = np.zeros(SHAPE, bool)
ARTERY[14:17, 5:19, 11:14] = True
HEAD = make_sphere(SHAPE, (12, 12, 12), 10)
PHANTOM_HU = np.select([SAC | ARTERY, HEAD], [400, 40], -1000).astype(np.int16)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def create_decathlon_files(root, case_names, image_suffix=""):
    create_files(root, *(f"imagesTr/{name}{image_suffix}.nii.gz" for name in case_names))
    return create_files(root, *(f"labelsTr/{name}.nii.gz" for name in case_names))


def write_phantom_dataset(root, labels, description=None, directories=("imagesTr", "labelsTr"), affine=None):
    """Write a distinct scan for each of `labels`, which maps case names to label arrays."""
    for index, (name, label) in enumerate(labels.items()):
        save_nifti(root / directories[0] / f"{name}.nii", PHANTOM_HU + np.int16(index), affine)
        save_nifti(root / directories[1] / f"{name}.nii", np.asarray(label, np.uint8), affine)
    if description is not None:
        (root / "dataset.json").write_text(json.dumps(description))
    return root


def get_case_names(cases):
    return sorted(case["case"] for case in cases)
