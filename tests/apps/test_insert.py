import numpy as np
import pytest
from scipy import ndimage
from support import read_rows, read_voxels, run_mglia, save_nifti

from mglia_monai.data.layouts import list_cases
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.vessel_labels import read_vessel_classes
from mglia_monai.utils.errors import InputError

AFFINE = np.diag([0.6, 0.6, 0.6, 1])
INDICES = np.indices((120, 64, 64))
IS_ARTERY = np.hypot(INDICES[1] - 32, INDICES[2] - 32) < 3
IS_VEIN = np.hypot(INDICES[1] - 8, INDICES[2] - 8) < 3


@pytest.fixture
def inputs(tmp_path):
    hu = ndimage.gaussian_filter(40.0 + 300 * IS_ARTERY + 120 * IS_VEIN, 0.8)
    hu += np.random.default_rng(0).normal(0, 8, hu.shape)
    save_nifti(tmp_path / "images" / "head.nii.gz", hu.astype(np.int16), AFFINE)
    save_nifti(tmp_path / "vessels" / "head.nii.gz", (5 * IS_ARTERY + 36 * IS_VEIN).astype(np.uint8), AFFINE)
    return tmp_path


def test_insert_writes_a_reproducible_dataset_that_passes_check(inputs):
    for name in ("first", "second"):
        options = ("--vessels", inputs / "vessels", "--cases", 2, "--seed", 3)
        assert run_mglia("insert", inputs / "images", "-o", inputs / name, *options) == 0
    original = read_voxels(inputs / "images" / "head.nii.gz")
    cases = list_cases(inputs / "first")
    assert [case["simulated"] for case in cases] == ["inserted"] * 2
    assert {row["patient"] for row in read_rows(inputs / "first", "patients.csv")} == {"head"}
    for case in cases:
        hu = read_voxels(case["image"])
        label = read_voxels(case["label"])
        assert (hu - original)[(label == 1) & ~IS_ARTERY].mean() > 100
        np.testing.assert_array_equal(label == 3, IS_VEIN)
        assert np.isin(label[IS_ARTERY], (1, 2)).all()
        np.testing.assert_array_equal(hu, read_voxels(case["image"].replace("first", "second")))
    assert run_mglia("check", inputs / "first") == 0


def test_insert_rejects_labels_off_the_arteries_and_writes_nothing(inputs, capsys):
    save_nifti(inputs / "vessels" / "head.nii.gz", np.roll(IS_ARTERY, 20, 2).astype(np.uint8), AFFINE)
    assert run_mglia("insert", inputs / "images", "-o", inputs / "output", "--vessels", inputs / "vessels") == 1
    assert "does not lie on them" in capsys.readouterr().err
    assert not (inputs / "output").exists()


@pytest.mark.parametrize("value", [3, 200])
def test_vessel_label_with_unknown_values_is_an_error(tmp_path, value):
    path = save_nifti(tmp_path / "vessels.nii.gz", (value * IS_ARTERY).astype(np.uint8), AFFINE)
    with pytest.raises(InputError, match=f"values from 0 to {value}"):
        read_vessel_classes(path, Volume(IS_ARTERY, AFFINE))
