import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from support import make_sphere, read_rows, run_mglia, run_training, save_nifti

from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.io.reader import read_scan, read_volume

AFFINE = nib.affines.from_matvec(0.5 * np.eye(3), (-20, -10, -10))
SMALL_SCAN = ("--field-of-view", 48, 48, 40, "--distractors", "none")


def save_tree(path, affine=AFFINE):
    """Save a straight artery with a sac of 6 mm."""
    artery = np.broadcast_to(make_sphere((1, 40, 40), (0, 20, 20), 3), (80, 40, 40))
    save_nifti(path, np.where(artery, 1, 2 * make_sphere((80, 40, 40), (40, 28, 20), 6)).astype(np.uint8), affine)


def test_composite_dataset_keeps_sacs_and_records_patients_and_license(tmp_path):
    save_tree(tmp_path / "trees/Ann.nii.gz")
    save_tree(tmp_path / "trees/Bob.nii.gz")
    dataset = tmp_path / "dataset"
    options = ("--cases", 4, "--aneurysms", 0, 0, "--trees", tmp_path / "trees", *SMALL_SCAN)
    assert run_mglia("simulate", "-o", dataset, *options) == 0
    assert [row["patient"] for row in read_rows(dataset, "patients.csv")] == ["Ann", "Bob"] * 2
    sacs = [
        (sac, read_scan(dataset / "imagesTr" / path.name))
        for path in dataset.glob("labelsTr/*")
        for sac in find_lesions(read_volume(path))
    ]
    assert 2 <= len(sacs) <= 4
    assert all(4 < sac.max_diameter_mm < 9 and np.median(scan.voxels[sac.array_index]) > 180 for sac, scan in sacs)
    run = run_training(dataset, tmp_path / "run", val_fraction=0)
    assert "4 composite scans" in json.loads((run / "bundle/configs/metadata.json").read_text())["trained_on"]
    assert "whose terms apply" in (run / "bundle/docs/data_license.txt").read_text()


def test_real_head_and_tree_receive_requested_aneurysms(tmp_path, reference_data):
    for name, source in (("heads", "heads/female.nii.gz"), ("trees", "trees/train/AN120.nii.gz")):
        (tmp_path / name).mkdir()
        shutil.copy(reference_data / "anatomy" / source, tmp_path / name)
    options = ("--aneurysms", 2, 2, "--heads", tmp_path / "heads", "--trees", tmp_path / "trees", *SMALL_SCAN)
    assert run_mglia("simulate", "-o", tmp_path / "dataset", "--cases", 1, *options) == 0
    assert 2 <= len(find_lesions(read_volume(tmp_path / "dataset/labelsTr/sim0_000.nii.gz"))) <= 4


@pytest.mark.parametrize("option", ["--heads", "--trees"])
def test_source_with_distant_origin_is_rejected(tmp_path, capsys, option):
    save_tree(tmp_path / "source/far.nii.gz", nib.affines.from_matvec(np.eye(3), (200, 0, 0)))
    assert (
        run_mglia("simulate", "-o", tmp_path / "dataset", "--cases", 3, option, tmp_path / "source", *SMALL_SCAN) == 1
    )
    message = capsys.readouterr().err
    assert "far.nii.gz" in message
    assert "circle of Willis" in message
