"""Write `format_1/`: files as release 0.4.0 stores them, and the values that it computes from them.

This script records how the fixtures were made. They stand for users' files, so a later release must not rewrite them.
With release 0.4.0 installed, and `format_1/` removed:

    PYTHONPATH=tests python -m compatibility.write_format_1
"""

import contextlib
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch
from compatibility.helpers import (
    CORRECTED_CASE,
    DATASET_DIRECTORY,
    DATASET_PLACEHOLDER,
    FIXTURE_DIRECTORY,
    HELD_OUT_CASE,
    MODEL_CASE,
    get_scan_path,
    replace_mask,
    replace_source_paths,
    run_mglia,
    run_workflow,
    store_expected_results,
    write_json,
)
from ignite.engine import Engine

import mglia_monai

_RELEASED_BUNDLE = Path(mglia_monai.__file__).parents[2] / "bundle"
_EXPECTED_DIRECTORY = FIXTURE_DIRECTORY / "expected"

# Paths are relative, since the bundle stores them and the default run directory's name depends on `dataset_dir`.
_SETTINGS = {
    "dataset_dir": "dataset",
    "cache_dir": "cache",
    "device": "cpu",
    "num_workers": 0,
    "network_def#channels": [8, 8],
    "network_def#blocks": [1, 1],
    "network_def#global_channels": [8, 8],
    "inferer#plan#core": 64,
    "loss#level_weights": [1.0],
    "sampler#size": [16, 16, 16],
    "sampler#context_size": [16, 16, 16],
    "sampler#graft#share": 0,
}


def write_archive(directory):
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(FIXTURE_DIRECTORY / f"{directory.name}.tar.xz", "w:xz", preset=9) as archive:
        archive.add(directory, directory.name, filter=remove_owner)


def write_dataset():
    options = ["--cases", 3, "--aneurysms", 1, 1, "--sizes", 4, 7, "--field-of-view", 32, 32, 32]
    run_mglia("simulate", "-o", DATASET_DIRECTORY, *options, "--distractors", "none")
    DATASET_DIRECTORY.copy("dataset")


def write_bundle():
    settings = _SETTINGS | {"max_epochs": 1, "steps_per_epoch": 500, "batch_size": 8, "val_fraction": 0}
    settings |= {"exclude": HELD_OUT_CASE}
    run_workflow("training", _RELEASED_BUNDLE / "configs/train.yaml", output_dir="trained", **settings)
    bundle = Path("trained/bundle").copy(FIXTURE_DIRECTORY / "bundle")
    run_mglia("segment", get_scan_path(HELD_OUT_CASE), "-o", "segmented", "--bundle", bundle, "--device", "cpu")
    store_expected_results(Path("segmented"), _EXPECTED_DIRECTORY / "bundle")


def write_interrupted_run():
    """Store the run directory after epoch 1 of 2, the configs that started it, and the weights after resuming."""
    source = Path("interrupted").resolve()
    template_files = ("train.yaml", "inference.json", "evaluate.json", "logging.conf", "multi_gpu_train.yaml")
    (source / "bundle/configs").mkdir(parents=True)
    for name in ("LICENSE", "configs/metadata.json", *(f"configs/{name}" for name in template_files)):
        (_RELEASED_BUNDLE / name).copy(source / "bundle" / name)
    settings = _SETTINGS | {"max_epochs": 2, "steps_per_epoch": 3, "batch_size": 4, "mining_interval": 1}
    settings |= {"lr_scheduler#warmup_steps": 2}
    write_json(source / "overrides.json", settings)
    fire_event = Engine.fire_event

    def interrupt_second_epoch(engine, event):
        if engine.state.epoch == 2:
            raise KeyboardInterrupt
        return fire_event(engine, event)

    with mock.patch.object(Engine, "fire_event", interrupt_second_epoch), contextlib.suppress(KeyboardInterrupt):
        run_workflow("training", source / "bundle/configs/train.yaml", **settings)
    (run_directory,) = Path("runs").iterdir()
    assert torch.load(run_directory / "checkpoint.pt")["epoch"] == 1
    # The names of TensorBoard's event files contain the host name.
    shutil.copytree(run_directory, source / "run" / run_directory.name, ignore=shutil.ignore_patterns("tensorboard"))
    replace_source_paths(source / "run" / run_directory.name, Path("dataset").resolve(), DATASET_PLACEHOLDER)
    run_workflow("training", source / "bundle/configs/train.yaml", **settings)
    torch.save(torch.load(run_directory / "checkpoint.pt")["network"], _EXPECTED_DIRECTORY / "resumed_weights.pt")
    write_archive(source)


def write_result_directory():
    """Store a complete result directory as an archive, since its meshes take over 1 MB uncompressed."""
    results = Path("results")
    run_mglia("segment", get_scan_path(MODEL_CASE), get_scan_path(CORRECTED_CASE), "-o", results, "--device", "cpu")
    replace_mask(results, CORRECTED_CASE)
    run_mglia("measure", results)
    replace_source_paths(results, DATASET_DIRECTORY, DATASET_PLACEHOLDER)
    write_archive(results)


if __name__ == "__main__":
    if mglia_monai.__version__ != "0.4.0":
        raise SystemExit(f"These fixtures require mglia-monai 0.4.0, but {mglia_monai.__version__} is installed.")
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        write_dataset()
        write_bundle()
        write_interrupted_run()
        write_result_directory()
