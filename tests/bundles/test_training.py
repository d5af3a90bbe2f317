"""Training from scratch through `train.yaml` and its overlays."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from result_builders import find_files_containing
from support import CONFIGS, read_rows, read_voxels, run_bundle, run_mglia, run_training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mglia_monai import InputError, Segmenter
from mglia_monai.metrics.operating_point import OperatingPoint


def read_events(run):
    return EventAccumulator(str(run / "tensorboard")).Reload()


def read_losses(run):
    return [event.value for event in read_events(run).Scalars("train_loss")]


def read_config(run, name):
    return json.loads((run / "bundle/configs" / f"{name}.json").read_text())


def test_run_writes_curves_images_and_best_weights(run):
    events = read_events(run)
    metadata = read_config(run, "metadata")
    assert len(events.Scalars("train_loss")) == 4
    assert events.Tags()["images"]
    expected_tags = {"val_dice", "val_recall", "val_lesions_found", "val_false_positives_per_scan"}
    assert expected_tags <= set(events.Tags()["scalars"])
    best = max(events.Scalars("val_score"), key=lambda event: (event.value, event.step))
    assert metadata["training_steps"] == 2 * best.step
    assert metadata["eval_metrics"]["val_score"] == pytest.approx(best.value)
    assert metadata["has_vessel_output"] is False
    assert "simulated" in metadata["trained_on"]
    assert metadata["trained_on"] in (run / "bundle/docs/README.md").read_text()


def test_run_directory_contains_no_dataset_path(run, dataset):
    assert find_files_containing(run, dataset.name) == []


def test_bundle_stores_overrides_and_training_fingerprints(run, dataset):
    assert read_config(run, "inference")["spacing_mm"] == read_config(run, "train")["spacing_mm"] == 0.6
    segmenter = Segmenter(run / "bundle")
    assert len(segmenter.network.encoder) == 3
    actual = {path.name[:8]: segmenter.segment(path).scan.is_training_scan for path in dataset.glob("imagesTr/*")}
    assert actual == {row["case"]: row["role"] == "training" for row in read_rows(run, "split.csv")}
    assert set(actual.values()) == {True, False}


def test_seed_determines_weights_on_simulated_scans(tmp_path):
    def train_weights(name, seed):
        settings = {"simulated_cases": 2, "simulated_field_of_view_mm": [64, 56, 40], "val_fraction": 0}
        # The dry run must not affect the weights either.
        settings |= {"max_epochs": 2, "mining_interval": 1, "check_before_training": name == "b"}
        return (run_training(None, tmp_path / name, seed=seed, **settings) / "bundle/models/model.pt").read_bytes()

    assert train_weights("a", 1) == train_weights("b", 1) != train_weights("c", 2)


@pytest.mark.parametrize("overlay", [None, "unet.yaml", "glia_net.yaml", "headxnet.yaml"])
def test_each_network_trains_and_segments(dataset, tmp_path, overlay):
    settings = {"sampler#size": [32] * 3, "inferer#plan#halo": 0, "inferer#plan#core": 32, "spacing_mm": 1.0}
    settings |= {"sampler#shares": {"lesion": 1}, "val_fraction": 0, "steps_per_epoch": 16}
    settings |= {"lr_scheduler#warmup_steps": 2, "check_before_training": True}
    settings |= {"inferer#close_up": False}  # After so few steps, no candidate reaches the refinement threshold.
    run_training(dataset, tmp_path, [overlay] if overlay else [], **settings)
    losses = read_losses(tmp_path)
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])

    scan_path = dataset / "imagesTr" / "sim0_000.nii.gz"
    overrides = {"dataset_dir": str(scan_path), "output_dir": str(tmp_path / "out"), "save_probability": True}
    run_bundle("inference", str(tmp_path / "bundle/configs/inference.json"), **overrides)
    probability = read_voxels(tmp_path / "out/sim0_000/sim0_000_prob.nii.gz")
    is_lesion = read_voxels(dataset / "labelsTr" / scan_path.name) == 1
    assert probability[is_lesion].mean() > probability[~is_lesion].mean()


def test_paper_configuration_takes_adam_step_on_paper_network(dataset, tmp_path):
    run_training(dataset, tmp_path, ["paper.yaml"], val_fraction=0, steps_per_epoch=1)
    network = Segmenter(tmp_path).network
    assert [len(level) for level in network.encoder] == [1, 1, 1, 1]
    # Adam's first step changes each parameter by the learning rate, and batch norm biases start at 0.
    bias = next(layer for layer in network.encoder.modules() if isinstance(layer, torch.nn.BatchNorm3d)).bias
    assert bias.detach().abs().median().item() == pytest.approx(0.0002, rel=0.01)


def test_out_of_fold_predictions_pool_into_one_evaluation(dataset, tmp_path):
    pooled = tmp_path / "pooled"
    for fold in range(2):
        run = run_training(dataset, tmp_path / f"fold{fold}", fold=fold, folds=2, **{"inferer#compiled": False})
        assert run_mglia("segment", dataset, "--fold", fold, "--folds", 2, "--bundle", run, "-o", pooled) == 0
    assert (
        run_mglia("evaluate", "--pred", pooled, "--truth", dataset, "--subset", "train", "-o", tmp_path / "scores") == 0
    )
    metrics = json.loads((tmp_path / "scores/metrics.json").read_text())
    assert (metrics["scan"]["count"], len(metrics["models"])) == (6, 2)
    assert metrics["left_out"]["trained_on"] == metrics["used_in_validation"] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dataset_dir": "nowhere"}, "nowhere does not exist"),
        ({"output_dir": str(CONFIGS.parents[1])}, "never overwrites"),
        ({"max_epoch": 1}, "did you mean 'max_epochs'"),
        ({"max_epochs": 0}, "max_epochs must be"),
        (
            {
                "check_before_training": True,
                "validate#key_metric#val_score": {"_target_": "MeanDice", "output_transform": "$len"},
            },
            "dry run of validation failed",
        ),
        (
            {"check_before_training": True, "network_def#blocks": "$[1, 1, 1, 2 if @dataset_dir else 1]"},
            "dry run of writing the bundle failed",
        ),
    ],
)
def test_invalid_setting_stops_run_before_first_step(dataset, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run_training(dataset, tmp_path, **overrides)
    assert not (tmp_path / "checkpoint.pt").exists()


def test_section_id_is_rejected_without_traceback(tmp_path):
    command = [sys.executable, "-m", "monai.bundle", "run", "train", "--config_file", CONFIGS / "train.yaml"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    assert "use 'training'" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_precision_training_on_gpu_lowers_loss(dataset, tmp_path):
    run_training(dataset, tmp_path, device="cuda", steps_per_epoch=60, batch_size=6, check_before_training=True)
    losses = read_losses(tmp_path)
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])


def test_bundle_has_selected_operating_point_and_refinement_within_training(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("mglia_monai.handlers.validation.MIN_LESION_COUNT", 1)
    monkeypatch.setattr("mglia_monai.handlers.validation.select_operating_point", lambda _: OperatingPoint(0.93, 4.0))
    settings = {"loss#level_weights": [1, 0.5, 0], "sampler#scale": 0.1, "sampler#rotate_degrees": 15}
    inference = read_config(run_training(dataset, tmp_path, **settings, **{"inferer#compiled": False}), "inference")
    assert (inference["threshold"], inference["min_volume_mm3"]) == (0.93, 4)
    assert [inference["inferer"]["close_up"][name] for name in ("level", "zoom", "turn_degrees")] == [1, 1.1, 15]
