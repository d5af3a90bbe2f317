"""Training and inference under `torchrun` give the results of a single process."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from monai.bundle import ConfigParser
from support import CONFIGS, build_bundle_arguments, find_free_port, make_training_settings, read_rows, run_mglia

TIMEOUT_SECONDS = 300


def run_two_ranks(run_id, config_files, settings):
    """Return the exit status of `torchrun`."""
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2"]
    rendezvous = ["--master_addr=127.0.0.1", f"--master_port={find_free_port()}"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    command = [sys.executable, *launcher, *rendezvous, *build_bundle_arguments(run_id, config_files, settings)]
    return subprocess.run(command, env=environment, timeout=TIMEOUT_SECONDS, check=False).returncode


def train_on_two_ranks(dataset, directory, validation_count, overlays=()):
    """Train into `directory / "run"`, and save each rank's final weights as `directory / "rank<N>.pt"`."""
    rows = [
        f"{path},{dataset / 'labelsTr' / path.name},{'val' if index < validation_count else 'train'}"
        for index, path in enumerate(sorted(dataset.glob("imagesTr/*")))
    ]
    (directory / "cases.csv").write_text("\n".join(["image,label,subset", *rows]))
    save_expression = f"$torch.save(@network.state_dict(), r'{directory}/rank%d.pt' % torch.distributed.get_rank())"
    # The low threshold gives a barely trained network predictions to score.
    overlay = {"finalize": [save_expression], "postprocessing#transforms#0#threshold": 0.01}
    (directory / "overlay.json").write_text(json.dumps(overlay))
    settings = make_training_settings(directory / "cases.csv", directory / "run") | {
        "max_epochs": 2,
        "steps_per_epoch": 8,
        "mining_interval": 1,
        "inferer#close_up": False,
        "tune_threshold": False,
        "spacing_mm": 1.0,
        "inferer#compiled": False,
    }
    config_files = [CONFIGS / "train.yaml", *overlays, CONFIGS / "multi_gpu_train.yaml", directory / "overlay.json"]
    assert run_two_ranks("training", config_files, settings) == 0


def assert_ranks_have_bundle_weights(directory):
    bundle_weights = torch.load(directory / "run/bundle/models/model.pt")
    for rank in range(2):
        torch.testing.assert_close(dict(torch.load(directory / f"rank{rank}.pt")), bundle_weights, atol=0, rtol=0)


def test_two_ranks_train_equal_weights_and_report_single_process_metrics(dataset, tmp_path):
    train_on_two_ranks(dataset, tmp_path, validation_count=3)

    assert_ranks_have_bundle_weights(tmp_path)
    assert len(list(tmp_path.glob("run/tensorboard/*"))) == 1
    bundle = tmp_path / "run/bundle"
    parser = ConfigParser(json.loads((bundle / "configs/train.json").read_text()))
    parser["bundle_root"] = str(bundle)
    parser["dataset_dir"] = str(tmp_path / "cases.csv")
    parser["cache_dir"] = str(tmp_path / "run/cache")
    parser["output_dir"] = str(tmp_path / "single_process")
    parser.get_parsed_content("network").load_state_dict(torch.load(bundle / "models/model.pt"))
    evaluator = parser.get_parsed_content("validate#evaluator")
    evaluator.run()
    actual = json.loads((bundle / "configs/metadata.json").read_text())["eval_metrics"]
    assert actual == pytest.approx(evaluator.state.metrics, rel=1e-3)
    assert actual["val_recall"] > 0


def test_two_ranks_train_with_unused_parameters_and_fewer_validation_scans_than_ranks(dataset, tmp_path):
    train_on_two_ranks(dataset, tmp_path, validation_count=1, overlays=[CONFIGS / "paper.yaml"])

    assert_ranks_have_bundle_weights(tmp_path)


def test_two_ranks_partition_inference_and_write_one_table(dataset, tmp_path):
    scans = shutil.copytree(dataset / "imagesTr", tmp_path / "scans", ignore=shutil.ignore_patterns("*[345].nii.gz"))
    (scans / "truncated.nii").touch()  # It is assigned to rank 1.
    settings = {"dataset_dir": scans, "output_dir": tmp_path / "two_ranks"}

    assert run_two_ranks("inference", [CONFIGS / "inference.json"], settings) != 0
    with pytest.raises(SystemExit):
        run_mglia("segment", scans, "-o", tmp_path / "single_process")

    actual, expected = (
        [(row["case"], row["status"], row["volume_mm3"]) for row in read_rows(tmp_path / name)]
        for name in ("two_ranks", "single_process")
    )
    assert actual == expected
    assert len({row[0] for row in actual}) == 4
