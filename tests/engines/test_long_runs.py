"""Resuming, extending and protecting a run's directory."""

import itertools
import json
import math
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from filelock import FileLock
from support import CONFIGS, build_bundle_arguments, make_training_settings, run_training, save_nifti
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mglia_monai import InputError
from mglia_monai.losses import CombinedLoss

SETTINGS = {"val_fraction": 0, "lr_scheduler#warmup_steps": 0}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "cache" not in path.parts}


@pytest.fixture(scope="module")
def finished_run(dataset, tmp_path_factory):
    return run_training(dataset, tmp_path_factory.mktemp("finished"), **SETTINGS)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_run_killed_ten_times_equals_uninterrupted_run(dataset, tmp_path):
    settings = {"max_epochs": 24, "steps_per_epoch": 3, "val_interval": 4, "network_def#dropout": 0.2}
    settings |= {"inferer#compiled": False, "spacing_mm": 1.0, "mined_share": 0.5}

    def start_run(name):
        """Return the process, and an iterator of the times of its progress lines. The first follows the imports."""
        overrides = make_training_settings(dataset, tmp_path / name) | settings
        command = [sys.executable, "-u", *build_bundle_arguments("training", [CONFIGS / "train.yaml"], overrides)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        return process, (time.monotonic() for line in process.stdout if line.startswith(("Scans:", "Epoch")))

    process, line_times = start_run("uninterrupted")
    epoch_duration_s = np.diff(list(line_times)).mean()
    process.communicate()
    rng = random.Random(0)
    checkpoint_path = tmp_path / "killed" / "checkpoint.pt"
    saved_epochs = set()
    for _ in range(10):
        process, line_times = start_run("killed")
        list(itertools.islice(line_times, rng.randint(1, 3)))
        time.sleep(rng.uniform(0, epoch_duration_s))
        process.kill()
        process.communicate()
        saved_epochs.add(torch.load(checkpoint_path)["epoch"] if checkpoint_path.exists() else 0)
    process, _ = start_run("killed")
    process.communicate()

    assert process.returncode == 0
    assert len(saved_epochs - {0, 24}) >= 4
    expected, actual = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("uninterrupted", "killed"))
    torch.testing.assert_close(actual["network"], expected["network"], atol=0, rtol=0)
    assert actual["mined"] == expected["mined"] != []
    for name in ("bundle/models/model.pt", "bundle/configs/metadata.json"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()


def test_other_settings_or_data_are_rejected_and_run_is_preserved(dataset, run_copy, tmp_path):
    expected = read_files(run_copy)
    moved_dataset = shutil.copytree(dataset, tmp_path / "moved")
    run_training(moved_dataset, run_copy, **SETTINGS)
    with pytest.raises(InputError, match=r"other settings \(max_epochs, loss#w_cross\).* was 8\.0 and is 1"):
        run_training(moved_dataset, run_copy, max_epochs=2, **SETTINGS, **{"loss#w_cross": 1})
    for name in ("imagesTr", "labelsTr"):
        next(moved_dataset.glob(f"{name}/sim0_000*")).unlink()
    with pytest.raises(InputError, match="other scans or labels"):
        run_training(moved_dataset, run_copy, **SETTINGS)
    assert expected.items() <= read_files(run_copy).items()


def test_finished_run_is_extended_on_longer_schedule(dataset, run_copy, monkeypatch):
    learning_rates = []
    monkeypatch.setattr(
        "mglia_monai.handlers.FiniteValueHandler._check_loss",
        lambda _, engine: learning_rates.append(engine.optimizer.param_groups[0]["lr"]),
    )
    shutil.rmtree(run_copy / "tensorboard")
    run_training(dataset, run_copy, max_epochs=3, **SETTINGS)
    losses = EventAccumulator(str(run_copy / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.step for event in losses] == [3, 4, 5, 6]
    assert learning_rates == pytest.approx([0.006 * (1 + math.cos(math.pi * step / 6)) / 2 for step in (2, 3, 4, 5)])
    assert json.loads((run_copy / "bundle/configs/metadata.json").read_text())["training_steps"] == 6
    with pytest.raises(InputError, match="max_epochs was 3 and is 2"):
        run_training(dataset, run_copy, max_epochs=2, **SETTINGS)


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "nan", "foreign"])
def test_damaged_checkpoint_is_rejected(dataset, run_copy, damage):
    path = run_copy / "checkpoint.pt"
    content = path.read_bytes()
    middle = len(content) // 2
    if damage == "truncated":
        path.write_bytes(content[:middle])
    elif damage == "zeroed":
        path.write_bytes(content[:middle] + bytes(4096) + content[middle + 4096 :])
    elif damage == "nan":
        state = torch.load(path)
        next(iter(state["network"].values())).fill_(math.nan)
        torch.save(state, path)
    else:
        torch.save({"epoch": 1}, path)
    with pytest.raises(InputError, match=r"checkpoint\.pt .*delete it to train again"):
        run_training(dataset, run_copy, **SETTINGS)


def test_locked_directory_is_rejected(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("mglia_monai.engines.run_directory._LOCK_TIMEOUT_S", 0)
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another training run is using"):
        run_training(dataset, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_non_finite_loss_stops_run_and_preserves_last_checkpoint(dataset, tmp_path, monkeypatch):
    factors = iter([1, 1, 1, np.nan])
    compute_loss = CombinedLoss.forward
    monkeypatch.setattr(CombinedLoss, "forward", lambda *arguments: compute_loss(*arguments) * next(factors))
    with pytest.raises(SystemExit, match="the loss is nan at step 4"):
        run_training(dataset, tmp_path, max_epochs=3, val_fraction=0)
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    assert checkpoint["epoch"] == 1
    assert all(tensor.isfinite().all() for tensor in checkpoint["network"].values())
    assert json.loads((tmp_path / "bundle/configs/metadata.json").read_text())["training_steps"] == 2


def test_label_round_never_replaces_shipped_weights(tmp_path):
    path = str(save_nifti(tmp_path / "a.nii", np.zeros((2, 2, 2))))
    with pytest.raises(InputError, match="shipped weights"):
        run_training(None, tmp_path, output_dir=None, **{"train#dataset#data": [{"image": path, "label": path}]})
