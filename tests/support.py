"""Input builders and product runners that several test modules share."""

import csv
import itertools
import socket
import sys
from pathlib import Path
from unittest import mock

import monai.bundle
import nibabel as nib
import numpy as np

from mglia_monai.cli import main
from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.errors import unwrap_input_errors

CONFIGS = get_shipped_bundle() / "configs"
ORIENTATIONS = [
    np.column_stack([order, flips])
    for order in itertools.permutations(range(3))
    for flips in itertools.product((1, -1), repeat=3)
]


def run_bundle(run_id, config_file, **overrides):
    """Run `python -m monai.bundle run` in this process, preserving pytest's logging setup and exception hook."""
    with unwrap_input_errors(), mock.patch.object(sys, "excepthook"):
        monai.bundle.run(run_id, config_file=config_file, logging_file=False, **overrides)


def make_training_settings(dataset, output_directory):
    """Return the overrides for one epoch of two small steps on the CPU."""
    return {
        "max_epochs": 1,
        "steps_per_epoch": 2,
        "batch_size": 2,
        "sampler#size": [16] * 3,
        "device": "cpu",
        "num_workers": 0,
        "check_before_training": False,
        "dataset_dir": dataset and str(dataset),
        "output_dir": str(output_directory),
        "cache_dir": str(output_directory / "cache"),
    }


def run_training(dataset, output_directory, overlays=(), **overrides):
    """Run the shipped `train.yaml` with `make_training_settings`, and return `output_directory`."""
    config_files = [str(CONFIGS / name) for name in ("train.yaml", *overlays)]
    run_bundle("training", config_files, **make_training_settings(dataset, output_directory) | overrides)
    return output_directory


def build_bundle_arguments(run_id, config_files, settings):
    """Return the arguments, after those of `python` or `torchrun`, that run `config_files` with `settings`."""
    options = [argument for name, value in settings.items() for argument in (f"--{name}", str(value))]
    return ["-m", "monai.bundle", "run", run_id, "--config_file", str([str(path) for path in config_files]), *options]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_mglia(*arguments):
    """Run the `mglia` command in this process, and return its exit status."""
    return main([str(argument) for argument in arguments])


def save_nifti(path, voxels, affine=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def read_rows(directory, name="findings.csv"):
    return list(csv.DictReader((directory / name).read_text(encoding="utf-8-sig").splitlines()))


def read_voxels(path):
    return np.asarray(nib.load(path).dataobj)


def make_sphere(shape, center, radius):
    """Return a boolean mask of a sphere, with `center` and `radius` in voxels."""
    return np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - center, axis=-1) <= radius


def make_random_mask(seed, shape=(24, 20, 16), count=4):
    """Return a boolean mask of `count` random spheres, which may touch each other and the array's edges."""
    rng = np.random.default_rng(seed)
    mask = np.zeros(shape, bool)
    for _ in range(count):
        mask |= make_sphere(shape, rng.uniform(0, shape), rng.uniform(1, 4.5))
    return mask
