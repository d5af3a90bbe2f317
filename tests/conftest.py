"""Session-wide fixtures."""

import os
from pathlib import Path

import pytest
from hypothesis import settings
from support import run_training

from mglia_monai import Segmenter
from mglia_monai.io.writer import to_nifti
from mglia_monai.simulation.dataset import write_dataset
from mglia_monai.simulation.scan import simulate_scan

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_user_directories(tmp_path_factory):
    """Redirect the user's cache and state directories on Linux. `run_training` sets `cache_dir` on every platform."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def reference_data():
    if "MGLIA_TEST_DATA" not in os.environ:
        pytest.skip("MGLIA_TEST_DATA is not set to the reference data directory")
    return Path(os.environ["MGLIA_TEST_DATA"])


@pytest.fixture(scope="session")
def scan_and_label():
    """A small simulated scan with two aneurysms, as nibabel images."""
    return tuple(to_nifti(volume) for volume in simulate_scan(3, 2, (56, 48, 36), sizes_mm=(4, 9), distractors=()))


@pytest.fixture(scope="session")
def head():
    """A complete simulated head and its label, as `Volume`s."""
    return simulate_scan(5, sizes_mm=(4, 9), distractors=())


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    write_dataset(directory, cases=6, field_of_view_mm=(40, 40, 32), sizes_mm=(4, 9), distractors=())
    return directory


@pytest.fixture(scope="session")
def run(dataset, tmp_path_factory):
    """The output directory of a four-step training run, with overrides that its bundle must store."""
    overrides = {"network_def#channels": [8, 16, 16], "network_def#blocks": [1, 1, 2], "spacing_mm": 0.6}
    overrides |= {"max_epochs": 2, "val_interval": 1, "mining_interval": 1}
    return run_training(dataset, tmp_path_factory.mktemp("run"), **overrides)


@pytest.fixture(scope="session")
def segmenter():
    return Segmenter(device="cpu")
