"""Compare networks and training configurations at equal CPU time: python benchmarks/comparison.py DATASET OUTPUT

Each row is a real `run training` on one core, with a learning rate schedule that follows the CPU time used. It is
scored on the dataset's validation patients, at the threshold selected there. Rows run in parallel, one per core.
Finished rows are stored in OUTPUT, so the same command resumes after an interruption.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import joblib
from common import print_row, run_python
from ignite.engine import Engine, Events
from monai.bundle import ConfigWorkflow

from mglia_monai.data import split_dataset
from mglia_monai.runtime.process import get_usable_cpu_count
from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.files import read_json, write_json

# Overrides for train.yaml, except `overlay`, which names a second config, and `scan_count`, which limits the dataset.
_ROWS: dict[str, dict[str, Any]] = {
    "MGLIA-Net": {},
    "Without its global branch": {"network_def#gate_floor": 1, "loss#w_global": 0},
    "With the paper's configuration": {"overlay": "paper"},
    "3D U-Net": {"overlay": "unet"},
    "HeadXNet": {"overlay": "headxnet"},
    "GLIA-Net": {"overlay": "glia_net"},
    "Eight scans, from scratch": {"scan_count": 8},
    "Eight scans, fine-tuned": {"scan_count": 8, "finetune": True},
}
_UNREACHED_EPOCH = 10**6
_MIN_BUDGET_FRACTION = 1e-6
_WORKER_OPTION = "--worker"
_SCORES_FILE = "scores.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=30, help="the CPU time of each training run")
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS))
    options = parser.parse_args()

    def compute_row(name: str) -> tuple:
        directory = options.output / name
        if not (directory / _SCORES_FILE).is_file():
            shutil.rmtree(directory, ignore_errors=True)  # A schedule that follows CPU time cannot resume.
            paths = {"dataset_dir": str(options.dataset), "output_dir": str(directory)}
            arguments = json.dumps([_ROWS[name] | paths | {"num_workers": 0}, options.minutes])
            run_python(__file__, _WORKER_OPTION, arguments, OMP_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
        scores = read_json(directory / _SCORES_FILE)
        return (
            name,
            scores["steps"],
            f"{scores['val_lesions_found']:.0f} of {scores['val_lesions']:.0f}",
            f"{scores['val_false_positives_per_scan']:.2f}",
            f"{scores['val_dice']:.2f}",
        )

    print_row("Model", "Steps", "True positives", "False positives per scan", "Pooled Dice")
    parallel = joblib.Parallel(get_usable_cpu_count(), prefer="threads", return_as="generator")
    for row in parallel(map(joblib.delayed(compute_row), options.rows)):
        print_row(*row)


def train_for_duration(settings: dict[str, Any], minutes: float) -> None:
    """Train with the `settings` of a row for `minutes` of CPU time, and write the validation metrics."""
    config_names = filter(None, ("train", settings.pop("overlay", None)))
    config_paths = [str(get_shipped_bundle() / "configs" / f"{name}.yaml") for name in config_names]
    if scan_count := settings.pop("scan_count", None):
        settings["exclude"] = [case["case"] for case in split_dataset(settings["dataset_dir"])["train"][scan_count:]]
    workflow = ConfigWorkflow(
        config_paths, workflow_type="train", max_epochs=_UNREACHED_EPOCH, val_interval=_UNREACHED_EPOCH, **settings
    )
    workflow.initialize()
    trainer = workflow.trainer
    scheduler = workflow.parser.get_parsed_content("lr_scheduler")
    step_end_times = []

    @trainer.on(Events.ITERATION_COMPLETED)
    def update_schedule(engine: Engine) -> None:
        step_end_times.append(time.process_time())
        budget_fraction = (step_end_times[-1] - step_end_times[0]) / (60 * minutes)
        scheduler.t_total = engine.state.iteration / max(budget_fraction, _MIN_BUDGET_FRACTION)
        if budget_fraction >= 1:
            engine.state.max_epochs = engine.state.epoch
            engine.terminate_epoch()

    trainer.run()
    metrics = workflow.parser.get_parsed_content("validate#evaluator").state.metrics
    write_json(Path(settings["output_dir"]) / _SCORES_FILE, metrics | {"steps": len(step_end_times)})


if __name__ == "__main__":
    if sys.argv[1:2] == [_WORKER_OPTION]:
        train_for_duration(*json.loads(sys.argv[2]))
    else:
        main()
