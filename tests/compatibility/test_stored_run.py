"""A training run that release 0.4.0 began resumes, with its stored `train.yaml` or with the current one."""

import shutil

import pytest
import torch
from compatibility.helpers import (
    DATASET_DIRECTORY,
    DATASET_PLACEHOLDER,
    FIXTURE_DIRECTORY,
    read_json,
    replace_source_paths,
)
from support import CONFIGS, run_bundle
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mglia_monai import InputError

# The distance from the expected weights, as a fraction of the second epoch's update.
MAX_RELATIVE_ERROR = 0.05


def flatten_parameters(state_dict):
    """Concatenate the trainable tensors. The larger changes of batch norm statistics would mask their errors."""
    return torch.cat([state_dict[name].flatten() for name in sorted(state_dict) if name.endswith(("weight", "bias"))])


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The stored bundle, overrides and run, unpacked beside the dataset in the working directory."""
    monkeypatch.chdir(tmp_path)  # The default run directory's name is a hash that covers the relative `dataset_dir`.
    DATASET_DIRECTORY.copy(tmp_path / "dataset")
    shutil.unpack_archive(FIXTURE_DIRECTORY / "interrupted.tar.xz", tmp_path)
    return tmp_path / "interrupted"


@pytest.fixture
def run_directory(source, tmp_path):
    """The interrupted run, under its default name."""
    path = next((source / "run").copy(tmp_path / "runs").iterdir())
    replace_source_paths(path, DATASET_PLACEHOLDER, tmp_path / "dataset")
    return path


def test_current_config_rejects_override_that_contradicts_stored_run(source, run_directory):
    overrides = read_json(source / "overrides.json") | {"output_dir": str(run_directory), "batch_size": 12}
    with pytest.raises(InputError, match="batch_size was 4 and is 12"):
        run_bundle("training", str(CONFIGS / "train.yaml"), **overrides)


def test_current_config_without_output_dir_names_stored_run(source, run_directory, caplog, monkeypatch):
    monkeypatch.setattr("mglia_monai.engines.CUDAGraphTrainer.run", lambda _: None)
    run_bundle("training", str(CONFIGS / "train.yaml"), **read_json(source / "overrides.json"))
    assert f"add `--output_dir {run_directory.relative_to(source.parent)}`" in caplog.text


@pytest.mark.parametrize(("config_source", "has_output_dir"), [("stored", True), ("stored", False), ("current", True)])
def test_interrupted_run_resumes_and_reaches_expected_weights(source, run_directory, config_source, has_output_dir):
    overrides = read_json(source / "overrides.json")
    if has_output_dir:
        run_directory = run_directory.rename(run_directory.with_name("named"))
        overrides["output_dir"] = str(run_directory)
    configs = source / "bundle/configs" if config_source == "stored" else CONFIGS

    run_bundle("training", str(configs / "train.yaml"), **overrides)

    # A restart is deterministic and would reach the same weights, so only the logged steps distinguish it.
    assert list(run_directory.parent.iterdir()) == [run_directory]
    losses = EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.step for event in losses] == [4, 5, 6]
    initial = flatten_parameters(torch.load(next(source.glob("run/*/checkpoint.pt")))["network"])
    expected = flatten_parameters(torch.load(FIXTURE_DIRECTORY / "expected/resumed_weights.pt"))
    actual = flatten_parameters(torch.load(run_directory / "bundle/models/model.pt"))
    assert (actual - expected).norm() / (expected - initial).norm() < MAX_RELATIVE_ERROR
