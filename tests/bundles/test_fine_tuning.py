"""Training from a parent bundle, with `--finetune` and in MONAI Label's rounds."""

import json
import shutil

import pytest
import torch
from dataset_files import SAC, write_phantom_dataset
from support import CONFIGS, read_rows, run_bundle, run_training

from mglia_monai import InputError


def read_config(root, name):
    return json.loads((root / "configs" / f"{name}.json").read_text())


def read_weights(root):
    return (root / "models/model.pt").read_bytes()


@pytest.fixture
def set_scores(monkeypatch):
    """A function that makes successive validations return the given scores, without running the network."""

    def patch_validation(*scores):
        remaining = iter(scores)
        monkeypatch.setattr("monai.engines.SupervisedEvaluator._iteration", lambda *_: None)
        monkeypatch.setattr("mglia_monai.handlers.OverlayImageHandler.attach", lambda *_: None)
        monkeypatch.setattr("mglia_monai.handlers.DetectionMetric.update", lambda *_: None)
        monkeypatch.setattr("mglia_monai.handlers.DetectionMetric.compute", lambda _: {"val_score": next(remaining)})

    return patch_validation


@pytest.mark.parametrize("scores", [(0.6, 0.2, 0.5), (0.6, 0.6, 0.6)])
def test_initial_weights_are_kept_unless_beaten(dataset, run, tmp_path, set_scores, scores):
    set_scores(*scores)
    run_training(dataset, tmp_path, finetune=str(run), max_epochs=2, val_interval=1)
    assert read_weights(tmp_path / "bundle") == read_weights(run / "bundle")
    before, after = (read_config(root / "bundle", "metadata") for root in (run, tmp_path))
    assert (after["trained_on"], after["training_steps"]) == (before["trained_on"], before["training_steps"])
    assert read_rows(tmp_path, "validation.csv") == [
        {"metric": "val_score", "initial": "0.6", "trained": str(scores[2])}
    ]


def test_fine_tuning_on_one_patient_requires_val_fraction_0(tmp_path):
    dataset = write_phantom_dataset(tmp_path / "dataset", {"a": SAC})
    with pytest.raises(InputError, match=r"only one patient.*--val_fraction 0"):
        run_training(dataset, tmp_path / "run", finetune=True)
    assert not (tmp_path / "run/run.json").exists()  # It would reject the corrected command.


def test_best_epoch_is_kept_and_restored_after_bundle_is_deleted(dataset, run, tmp_path, set_scores):
    settings = {"finetune": str(run), "val_interval": 1, "lr_scheduler#t_total": 6}
    set_scores(0.3, 0.2, 0.6)
    expected = torch.load(run_training(dataset, tmp_path / "two", max_epochs=2, **settings) / "checkpoint.pt")[
        "network"
    ]
    set_scores(0.3, 0.2, 0.6, 0.4)
    output = run_training(dataset, tmp_path / "three", max_epochs=3, **settings)
    torch.testing.assert_close(torch.load(output / "bundle/models/model.pt"), dict(expected), rtol=0, atol=0)
    assert read_rows(output, "validation.csv") == [{"metric": "val_score", "initial": "0.3", "trained": "0.6"}]

    deleted = (output / "bundle").rename(tmp_path / "deleted")
    run_training(dataset, output, max_epochs=3, **settings)
    assert read_weights(output / "bundle") == read_weights(deleted)
    assert read_config(output / "bundle", "metadata") == read_config(deleted, "metadata")


def test_stock_metrics_score_initial_and_trained_weights(dataset, tmp_path):
    metrics = {
        "validate#key_metric": {"val_mean_dice": {"_target_": "MeanDice"}},
        "validate#additional_metrics": {"val_score": {"_target_": "mglia_monai.handlers.DetectionMetric"}},
    }
    # This learning rate degrades the weights in two steps.
    run_training(dataset, tmp_path, finetune=True, rate_share=30, check_before_training=True, **metrics)
    rows = {row["metric"]: row for row in read_rows(tmp_path, "validation.csv")}
    assert float(rows["val_mean_dice"]["initial"]) > max(0.3, float(rows["val_mean_dice"]["trained"]))
    assert float(rows["val_mean_dice"]["initial"]) == pytest.approx(float(rows["val_dice"]["initial"]), abs=0.2)
    weights = [torch.load(root / "models/model.pt") for root in (tmp_path / "bundle", CONFIGS.parent)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("is_improved", [True, False])
def test_label_round_replaces_weights_only_if_improved(run, dataset, tmp_path, set_scores, is_improved):
    set_scores(0.5, 0.6 if is_improved else 0.4)
    root = shutil.copytree(run / "bundle", tmp_path / "bundle #1")
    studies = shutil.copytree(dataset, tmp_path / "studies #1")
    cases = [
        {"image": str(path), "label": str(studies / "labelsTr" / path.name)} for path in studies.glob("imagesTr/*")
    ]
    overrides = {"train#dataset#data": cases, "validate#dataset#data": [], "train#trainer#max_epochs": 1}
    run_bundle("run", str(root / "configs/train.json"), bundle_root=str(root), num_workers=0, device="cpu", **overrides)
    assert "sim0_" not in (root / "rounds/001/bundle/configs/train.json").read_text()
    assert (read_weights(root) != read_weights(run / "bundle")) == is_improved
    before, after = (read_config(path, "metadata") for path in (run / "bundle", root))
    if is_improved:
        assert after["trained_on"].startswith(f"{before['trained_on']}, then on 6 ")
        assert after["fingerprints"]["validation"] == before["fingerprints"]["validation"] != []
        assert after["eval_metrics"] == {}
        assert read_weights(root / "rounds/001/before") == read_weights(run / "bundle")
    else:
        assert after == before


def test_fine_tuning_inherits_weights_history_terms_and_threshold(dataset, tmp_path):
    parent = CONFIGS.parent
    root = run_training(dataset, tmp_path, finetune=True, val_fraction=0, data_terms="Ask Ward 9.") / "bundle"
    old, new = (torch.load(path / "models/model.pt")["encoder.1.0.body.0.weight"] for path in (parent, root))
    assert 0 < (new - old).norm() < 0.1 * old.norm()
    before, after = (read_config(path, "metadata") for path in (parent, root))
    assert after["trained_on"].startswith(before["trained_on"] + ", then on 6 simulated")
    assert set(after["fingerprints"]["training"]) > set(before["fingerprints"]["training"])
    parent_terms = (parent / "docs/data_license.txt").read_text().strip()
    assert (root / "docs/data_license.txt").read_text() == f"{parent_terms}\n\nAsk Ward 9.\n"
    assert read_config(root, "inference")["threshold"] == read_config(parent, "inference")["threshold"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.006, 0.02]),
        ({"finetune": True}, [0.0006, 0.002]),
        ({"finetune": True, "optimizer#lr": 0.003}, [0.003, 0.002]),
    ],
)
def test_fine_tuning_on_few_scans_lowers_default_learning_rates(dataset, tmp_path, settings, expected):
    run_training(dataset, tmp_path, val_fraction=0, **settings)
    groups = torch.load(tmp_path / "checkpoint.pt")["optimizer"]["param_groups"]
    assert [group["initial_lr"] for group in groups] == pytest.approx(expected)


def test_fine_tuning_takes_parent_model_unless_command_contradicts_it(dataset, tmp_path):
    settings = {"network_def#out_channels": 3, "network_def#channels": [8, 16, 16], "network_def#blocks": [1, 1, 1]}
    parent = run_training(dataset, tmp_path / "parent", val_fraction=0, spacing_mm=0.6, **settings) / "bundle"
    root = run_training(dataset, tmp_path / "tuned", finetune=str(parent), val_fraction=0) / "bundle"
    assert read_config(root, "inference") == read_config(parent, "inference")
    assert read_config(root, "metadata")["training_steps"] == 4
    assert read_config(root, "metadata")["network_data_format"]["outputs"]["pred"]["num_channels"] == 3
    assert read_config(root, "metadata")["has_vessel_output"] is False  # The dataset has no vessel labels.
    with pytest.raises(InputError, match=r"`spacing_mm` is 0\.7 in this run and 0\.6 in the bundle"):
        run_training(dataset, tmp_path / "other", finetune=str(parent), spacing_mm=0.7)
