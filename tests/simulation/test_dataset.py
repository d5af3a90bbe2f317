import json

import nibabel as nib
import numpy as np
import pytest
from support import read_voxels, run_mglia

SMALL_FIELD = ("--field-of-view", 48, 48, 36)


def test_simulate_is_seeded_and_rejects_nonempty_directory(tmp_path, capsys):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert run_mglia("simulate", "-o", tmp_path / name, "--cases", 2, "--seed", seed, *SMALL_FIELD) == 0
    first, repeated, reseeded = (sorted((tmp_path / name / "imagesTr").iterdir()) for name in "abc")
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in repeated]
    assert len({read_voxels(path).tobytes() for path in first + reseeded}) == 4
    np.testing.assert_array_equal(nib.load(first[0]).affine, nib.load(tmp_path / "a/labelsTr" / first[0].name).affine)
    assert run_mglia("simulate", "-o", tmp_path / "a") == 1
    assert "not empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected_names", "expected_vessel_labels"),
    [([], ["background", "aneurysm"], None), (["--vessels"], ["background", "aneurysm", "artery", "vein"], "complete")],
)
def test_label_values_match_dataset_json(tmp_path, options, expected_names, expected_vessel_labels):
    assert run_mglia("simulate", "-o", tmp_path, "--cases", 1, "--distractors", "veins", *SMALL_FIELD, *options) == 0
    description = json.loads((tmp_path / "dataset.json").read_text())
    assert description["labels"] == {str(value): name for value, name in enumerate(expected_names)}
    assert description.get("vessel_labels") == expected_vessel_labels
    labels = read_voxels(tmp_path / description["training"][0]["label"])
    assert np.unique(labels).tolist() == list(range(len(expected_names)))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--sizes", 9, 3], "--sizes"),
        (["--distractors", "veins", "stents"], "got stents"),
        (["--heads", "missing"], "heads must be a directory with image files; got missing"),
        (["--sizes", 38, 40], "do not fit"),
    ],
)
def test_invalid_option_is_named_in_error(tmp_path, capsys, monkeypatch, options, expected_message):
    monkeypatch.setattr("mglia_monai.insertion.placement._MAX_ATTEMPTS", 100)
    assert run_mglia("simulate", "-o", tmp_path, "--cases", 1, "--field-of-view", 32, 32, 32, *options) == 1
    assert expected_message in capsys.readouterr().err
