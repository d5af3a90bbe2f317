"""`mglia upgrade` rewrites a bundle of release 0.4.0 for hosts that do not run its `initialize` section."""

import nibabel as nib
import numpy as np
import pytest
import torch
from compatibility.helpers import (
    FIXTURE_DIRECTORY,
    HELD_OUT_CASE,
    assert_masks_match,
    get_mask_path,
    get_scan_path,
    read_files,
    read_json,
    run_mglia,
)
from monai.bundle import ConfigParser


@pytest.fixture
def upgraded_bundle(tmp_path):
    bundle = (FIXTURE_DIRECTORY / "bundle").copy(tmp_path / "bundle")
    run_mglia("upgrade", bundle)
    return bundle


def test_upgrade_keeps_backup_of_each_rewritten_file(upgraded_bundle):
    before = read_files(FIXTURE_DIRECTORY / "bundle")
    after = read_files(upgraded_bundle)
    rewritten = [path for path, content in before.items() if after[path] != content]
    assert {"inference.json", "train.json", "evaluate.json"} <= {path.name for path in rewritten}
    backups = [content for path, content in after.items() if path not in before]
    assert [path for path in rewritten if before[path] not in backups] == []


def test_upgrade_is_idempotent(upgraded_bundle):
    expected = read_files(upgraded_bundle)
    run_mglia("upgrade", upgraded_bundle)
    assert read_files(upgraded_bundle) == expected


def test_upgrade_replaces_package_copy_of_exported_bundle(tmp_path):
    bundle = (FIXTURE_DIRECTORY / "bundle").copy(tmp_path / "bundle")
    (bundle / "mglia_monai").mkdir()
    (bundle / "mglia_monai/process.py").touch()
    run_mglia("upgrade", bundle)
    assert (bundle / "mglia_monai/runtime/process.py").is_file()
    assert not (bundle / "mglia_monai/process.py").exists()
    assert (bundle / "backups/001/mglia_monai/process.py").is_file()


def test_config_parser_builds_upgraded_components_without_initialize(upgraded_bundle):
    parser = ConfigParser(read_json(upgraded_bundle / "configs/inference.json"))
    parser.update({"bundle_root": str(upgraded_bundle), "device": "cpu"})
    inferer = parser.get_parsed_content("inferer")
    postprocessing = parser.get_parsed_content("postprocessing")
    network = parser.get_parsed_content("network_def").eval()
    network.load_state_dict(torch.load(upgraded_bundle / "models/model.pt"))

    data = parser.get_parsed_content("preprocessing")({"image": str(get_scan_path(HELD_OUT_CASE))})
    with torch.no_grad():
        mask = postprocessing(data | {"pred": inferer(data["image"][None], network)[0]})["pred"]

    expected = nib.load(get_mask_path(FIXTURE_DIRECTORY / "expected/bundle", HELD_OUT_CASE))
    assert_masks_match(nib.Nifti1Image(np.asarray(mask[0]).astype(np.uint8), mask.affine.numpy()), expected)
