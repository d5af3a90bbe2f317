"""The settings that identify a training run, and their stored form in `run.json`."""

import json
from pathlib import Path
from typing import Any

from mglia_monai.bundles.quoting import unquote_text
from mglia_monai.data.selection import RUN_FILE
from mglia_monai.utils.bundle_paths import find_bundle
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import read_json

LABEL_SPLIT_TARGET = "mglia_monai.data.split_label_cases"
PROCESS_COUNT_KEY = "the number of processes"

RUNTIME_IDS = (
    "dataset_dir",
    "output_dir",
    "cache_dir",
    "bundle_root",
    "device",
    "num_workers",
    "rank_timeout_minutes",
    "check_before_training",
)
"""The settings that may change between the invocations of one run. The data is compared by content."""


def select_run_settings(config: dict[str, Any], process_count: int) -> dict[str, Any]:
    """Return the entries of a training config that identify its run, as JSON stores them."""
    settings = {name: value for name, value in config.items() if name not in RUNTIME_IDS}
    return json.loads(json.dumps(settings | {PROCESS_COUNT_KEY: process_count}))


def read_run_file(run_directory: Path) -> dict[str, Any] | None:
    """Return the content of the directory's `run.json`, not migrated, or None if no run has begun there."""
    path = run_directory / RUN_FILE
    if not path.is_file():
        return None
    content = read_json(path)
    if not isinstance(content, dict) or not all(isinstance(content.get(key), dict) for key in ("settings", "data")):
        raise InputError(f"{path} does not describe a training run. Choose another `output_dir`.")
    return content


def is_label_round(config: dict[str, Any]) -> bool:
    """Return whether MONAI Label started this run: it passes a list of cases, and no `output_dir`."""
    has_case_list = isinstance(config["train"]["dataset"]["data"], list)
    return config["output_dir"] is None and (has_case_list or has_label_split(config))


def has_label_split(config: dict[str, Any]) -> bool:
    """Return whether `adapt_config` has moved MONAI Label's cases into the config's `split`."""
    return isinstance(config.get("split"), dict) and config["split"].get("_target_") == LABEL_SPLIT_TARGET


def find_parent_bundle(config: dict[str, Any]) -> Path | None:
    """Return the root of the bundle that `finetune` names, or None if the run starts from random weights."""
    finetune = unquote_text(config.get("finetune"))
    return find_bundle(None if finetune is True else str(finetune)) if finetune else None
