"""A bundle that release 0.4.0 trained gives the same results through every documented route."""

import os
import site
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import monai.bundle
import nibabel as nib
import pytest
import torch
from compatibility.helpers import (
    DATASET_DIRECTORY,
    FIXTURE_DIRECTORY,
    HELD_OUT_CASE,
    assert_case_matches,
    assert_masks_match,
    assert_values_match,
    get_mask_path,
    get_scan_path,
    read_files,
    read_findings_file,
    read_json,
    run_mglia,
    run_workflow,
)

import mglia_monai
from mglia_monai import Segmenter

EXPECTED_DIRECTORY = FIXTURE_DIRECTORY / "expected/bundle"
SCAN_PATH = get_scan_path(HELD_OUT_CASE)


@pytest.fixture
def bundle(tmp_path):
    return (FIXTURE_DIRECTORY / "bundle").copy(tmp_path / "bundle")


def assert_result_matches(result):
    assert_masks_match(result.mask, nib.load(get_mask_path(EXPECTED_DIRECTORY, HELD_OUT_CASE)))
    expected = read_findings_file(EXPECTED_DIRECTORY, HELD_OUT_CASE)["findings"]
    assert_values_match([asdict(finding) for finding in result.findings], expected)


def test_segment_command_gives_expected_result_and_does_not_modify_bundle(bundle, tmp_path):
    run_mglia("segment", SCAN_PATH, "-o", tmp_path / "results", "--bundle", bundle, "--device", "cpu")
    assert_case_matches(tmp_path / "results", EXPECTED_DIRECTORY, HELD_OUT_CASE)
    assert read_files(bundle) == read_files(FIXTURE_DIRECTORY / "bundle")


def test_segmenter_gives_expected_result(bundle):
    assert_result_matches(Segmenter(bundle, device="cpu").segment(SCAN_PATH))


def test_ensemble_of_identical_bundles_gives_expected_result(bundle, tmp_path):
    result = Segmenter([bundle, bundle.copy(tmp_path / "second")], device="cpu").segment(SCAN_PATH)
    assert result.model["name"].startswith("mean of 2")
    assert_result_matches(result)


def test_inference_workflow_gives_expected_result_in_new_process(bundle, tmp_path):
    # With `-S`, no editable install of another checkout can supply the modules of an earlier release.
    search_path = [str(Path(mglia_monai.__file__).parents[1]), *site.getsitepackages()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    command = [sys.executable, "-S", "-m", "monai.bundle", "run", "inference", "--device", "cpu"]
    command += ["--config_file", bundle / "configs/inference.json", "--dataset_dir", SCAN_PATH]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert_case_matches(tmp_path / "results", EXPECTED_DIRECTORY, HELD_OUT_CASE)


def test_evaluation_workflow_scores_only_held_out_case(bundle, tmp_path):
    settings = {"dataset_dir": str(DATASET_DIRECTORY), "subset": "train", "device": "cpu"}
    run_workflow("evaluation", bundle / "configs/evaluate.json", output_dir=str(tmp_path / "scores"), **settings)
    assert_case_matches(tmp_path / "scores/predictions", EXPECTED_DIRECTORY, HELD_OUT_CASE)
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert metrics["left_out"]["trained_on"] == ["sim0_000", "sim0_001"]
    assert (metrics["scan"]["count"], metrics["lesion"]["found"]) == (1, 1)


def test_monai_loads_network_with_stored_weights(bundle):
    with mock.patch.object(sys, "excepthook"), mock.patch("monai.bundle.workflows._apply_logging_file"):
        network = monai.bundle.load(bundle.name, bundle_dir=bundle.parent, device="cpu")
    torch.testing.assert_close(network.state_dict(), torch.load(bundle / "models/model.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("config_source", ["current", "stored"])
def test_finetune_starts_from_stored_weights(bundle, tmp_path, capsys, config_source):
    run_mglia("bundle")
    shipped_bundle = capsys.readouterr().out.strip()
    config_files = {"current": f"{shipped_bundle}/configs/train.yaml", "stored": bundle / "configs/train.json"}
    settings = {"dataset_dir": str(DATASET_DIRECTORY), "cache_dir": str(tmp_path / "cache"), "device": "cpu"}
    settings |= {"max_epochs": 1, "steps_per_epoch": 2, "batch_size": 2, "num_workers": 0, "val_fraction": 0}
    settings |= {"sampler#size": [16, 16, 16], "loss#level_weights": [1.0], "output_dir": str(tmp_path / "run")}
    run_workflow("training", config_files[config_source], finetune=str(bundle), **settings)

    finetuned = tmp_path / "run/bundle"
    before, after = (torch.load(root / "models/model.pt")["encoder.1.0.body.0.weight"] for root in (bundle, finetuned))
    assert 0 < (after - before).norm() < 0.1 * before.norm()
    parent_step_count = read_json(bundle / "configs/metadata.json")["training_steps"]
    assert read_json(finetuned / "configs/metadata.json")["training_steps"] == parent_step_count + 2
    assert Segmenter(finetuned, device="cpu").segment(SCAN_PATH).findings


def test_exported_bundle_gives_expected_result(bundle, tmp_path):
    run_mglia("export", "--bundle", bundle, "-o", tmp_path / "export")
    (exported,) = (tmp_path / "export").glob("*/")
    assert {path.name for path in (exported / "models").iterdir()} == {"model.pt", "model.ts", "model.onnx"}
    assert_result_matches(Segmenter(exported, device="cpu").segment(SCAN_PATH))
