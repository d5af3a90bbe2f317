"""Writing a complete bundle."""

import copy
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from monai.bundle import ConfigParser
from torch import Tensor

from mglia_monai.bundles.configs import read_config, select_definitions
from mglia_monai.bundles.licenses import DATA_TERMS_FILE, write_licenses
from mglia_monai.bundles.metadata import (
    METADATA_FILE,
    REFERENCES,
    describe_network,
    get_default_identity,
    get_package_versions,
    write_metadata,
)
from mglia_monai.bundles.model_card import MODEL_CARD_FILE, complete_model_card
from mglia_monai.bundles.overrides import CASE_LIST_IDS
from mglia_monai.bundles.quoting import unquote_text
from mglia_monai.bundles.run_settings import has_label_split
from mglia_monai.bundles.weights import WEIGHTS_FILE, save_weights
from mglia_monai.utils.files import copy_file, read_json, write_json, write_text
from mglia_monai.utils.hashes import compute_file_hash

COPIED_CONFIG_FILES = ("configs/logging.conf", "configs/multi_gpu_train.yaml")

WEIGHTS_DEPENDENT_FILES = (
    WEIGHTS_FILE,
    METADATA_FILE,
    "configs/inference.json",
    MODEL_CARD_FILE,
    DATA_TERMS_FILE,
    "LICENSE",
)
"""The weights, and the files that describe them."""

# The settings that name a user's paths, cases or machine.
_PRIVATE_IDS = ("dataset_dir", "output_dir", "cache_dir", "finetune", "exclude", "bundle_root", "device", "num_workers")


def write_bundle(
    bundle_root: Path,
    template_root: Path,
    config: dict[str, Any],
    state_dict: Mapping[str, Tensor],
    metadata_entries: dict[str, Any],
    data_terms: str,
    inference_entries: dict[str, Any] | None = None,
) -> None:
    """Write weights as a bundle that contains no path or case name.

    Args:
        bundle_root: the directory to write.
        template_root: the bundle that supplies the files and entries that the other arguments do not.
        config: the flattened training config.
        state_dict: the weights.
        metadata_entries: the entries of `metadata.json` that describe these weights, at least `trained_on`.
        data_terms: the terms of the training data.
        inference_entries: entries of `inference.json` that differ from those of `config`.
    """
    save_weights(state_dict, bundle_root)
    configs = {name: read_config(template_root, name) for name in ("inference", "evaluate", "train")}
    configs["train"] = remove_private_settings(config, configs["train"])
    configs["inference"] = _merge_definitions(configs["inference"], select_definitions(configs["train"]))
    configs["inference"] |= inference_entries or {}
    for name, content in configs.items():
        write_json(bundle_root / "configs" / f"{name}.json", content)
    for name in COPIED_CONFIG_FILES:
        copy_file(template_root / name, bundle_root / name)
    write_licenses(bundle_root, template_root, data_terms)

    weights_sha256 = compute_file_hash(bundle_root / WEIGHTS_FILE)
    metadata = read_json(template_root / METADATA_FILE)
    metadata |= describe_network(metadata, config) | get_package_versions() | get_default_identity(weights_sha256)
    metadata |= {"references": list(REFERENCES), "has_vessel_output": False} | metadata_entries
    metadata["weights_sha256"] = weights_sha256
    metadata["data_source"] = metadata["trained_on"]
    metadata["changelog"] = {metadata["version"]: f"Trained on {metadata['trained_on']}"}
    write_text(bundle_root / MODEL_CARD_FILE, complete_model_card("", metadata, configs["inference"]))
    write_metadata(bundle_root, metadata)


def replace_weights(bundle_root: Path, trained_root: Path, backup_directory: Path) -> None:
    """Copy the `WEIGHTS_DEPENDENT_FILES` of `trained_root` into `bundle_root`, after a backup of the previous ones."""
    for name in WEIGHTS_DEPENDENT_FILES:
        copy_file(bundle_root / name, backup_directory / name)
    for name in {*WEIGHTS_DEPENDENT_FILES, *(f"docs/{path.name}" for path in (trained_root / "docs").iterdir())}:
        copy_file(trained_root / name, bundle_root / name)


def remove_private_settings(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `config` in which paths, case names and the device have their values from `defaults`."""
    parser = ConfigParser(copy.deepcopy(config))
    default_parser = ConfigParser(copy.deepcopy(defaults))
    for name in config:
        if name in _PRIVATE_IDS or name.endswith("_dir"):
            parser[name] = default_parser.get(name)
    if "train" in config:
        # A `train.json` of an earlier release has the paths of its own run as defaults.
        parser.update(dict.fromkeys(("dataset_dir", "cache_dir", "exclude")))
        for name in CASE_LIST_IDS:
            if isinstance(parser[name], list) or has_label_split(config):
                parser[name] = default_parser[name]
        if has_label_split(config):
            parser.update({name: default_parser.get(name) for name in ("split", "tune_threshold")})
        # MONAI Label adds a `CheckpointLoader`.
        parser["train#handlers"] = [handler for handler in parser["train#handlers"] if "load_path" not in handler]
    return _remove_absolute_paths(parser.get())


def _remove_absolute_paths(value: Any) -> Any:
    """Replace the paths that overlays and overrides have set in other entries by None."""
    if isinstance(value, dict):
        return {key: _remove_absolute_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_remove_absolute_paths(item) for item in value]
    if isinstance(value, str | Path):
        text = unquote_text(value).removeprefix("file:")
        if PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute() or text.startswith("~/"):
            return None
    return value


def _merge_definitions(config: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return `config` updated with `definitions`. New entries come first, since a config ends with its run id."""
    return {name: value for name, value in definitions.items() if name not in config} | config | definitions
