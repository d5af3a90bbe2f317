"""The settings of a training run that are derived from its other settings, its parent bundle or its directory."""

import logging
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from mglia_monai.bundles.configs import find_differences, find_references, read_config, select_definitions
from mglia_monai.bundles.migration import migrate_config
from mglia_monai.bundles.quoting import unquote_text
from mglia_monai.bundles.run_settings import (
    LABEL_SPLIT_TARGET,
    PROCESS_COUNT_KEY,
    RUNTIME_IDS,
    find_parent_bundle,
    is_label_round,
    read_run_file,
)
from mglia_monai.bundles.stock_components import match_windows_to_patches
from mglia_monai.bundles.workflow import (
    get_bundle_root,
    get_running_config,
    get_running_overrides,
    replace_running_config,
)
from mglia_monai.metrics.operating_point import OperatingPoint
from mglia_monai.utils.bundle_paths import find_bundle
from mglia_monai.utils.errors import InputError

NETWORK_IDS = ("network_def", "spacing_mm", "windows_hu")
"""The entries that weights depend on, together with every entry that they reference."""

_METRIC_INPUTS = "$monai.handlers.from_engine(['pred', 'label'])"

logger = logging.getLogger(__name__)


def adapt_config() -> None:
    """Complete the running training config.

    A run that an earlier release began continues with its stored settings. Any other run takes its model from its
    parent bundle, and limits candidate refinement to what it trains.

    Raises:
        InputError: if an override has no effect on the parent bundle's model.
    """
    config = get_running_config()
    if (resumed_config := _restore_stored_settings(config)) is not None:
        replace_running_config(resumed_config)
        return
    parent_root = find_bundle(get_bundle_root()) if is_label_round(config) else find_parent_bundle(config)
    if parent_root is not None:
        config = _inherit_model(config, parent_root)
    match_windows_to_patches(config, _read_defaults().get("inferer", {}))
    if isinstance(config["inferer"], dict) and (refinement := config["inferer"].get("close_up")):
        refinement |= _limit_refinement(refinement, config)
    if is_label_round(config) and isinstance(config["train"]["dataset"]["data"], list):
        _route_label_cases(config)
    _set_metric_inputs(config["validate"])
    replace_running_config(config)


def _read_defaults() -> dict[str, Any]:
    return read_config(Path(get_bundle_root()), "train")


def _restore_stored_settings(config: dict[str, Any]) -> dict[str, Any] | None:
    """Return the config of an earlier release's run in `output_dir`, unless this command contradicts it.

    The defaults of `train.yaml` change between releases, so only what the command sets is compared.
    """
    output_directory = unquote_text(config["output_dir"])
    run_file = read_run_file(Path(output_directory).expanduser()) if isinstance(output_directory, str) else None
    if run_file is None or (stored := migrate_config(run_file["settings"])) == run_file["settings"]:
        return None
    del stored[PROCESS_COUNT_KEY]
    # `max_epochs` may extend the run, and `RunDirectory` checks it.
    explicit_ids = find_differences(config, _read_defaults()).keys() | get_running_overrides().keys()
    current_ids = [*RUNTIME_IDS, *(explicit_ids & {"max_epochs"})]
    restored = stored | {name: config[name] for name in current_ids if name in config}
    parser = ConfigParser(config)
    restored_parser = ConfigParser(restored)
    if any(find_differences(parser.get(name), restored_parser.get(name)) for name in explicit_ids):
        return None
    logger.info("An earlier release began this run, so it continues with the settings in its run.json.")
    return restored


def _inherit_model(config: dict[str, Any], parent_root: Path) -> dict[str, Any]:
    """Return `config` with the parent's model, except for the entries that this command sets."""
    defaults = _read_defaults()
    parent_training = read_config(parent_root, "train")
    parent_inference = read_config(parent_root, "inference")
    # The inference config describes the weights, and has the operating point that validation selected for them.
    inherited = select_definitions(parent_training, ["inferer"])
    inherited |= select_definitions(parent_inference, [*NETWORK_IDS, *OperatingPoint._fields])
    if inherited["network_def"]["_target_"] != config["network_def"]["_target_"]:
        inherited |= select_definitions(parent_training, ["sampler", "batch_size"]) | inherited  # Its patch size.
    explicit_names = {name for name in config if find_differences(config[name], defaults.get(name))}
    adapted = config | {name: value for name, value in inherited.items() if name not in explicit_names}
    if ignored := sorted(explicit_names & (find_references(config) - find_references(adapted))):
        raise InputError(
            f"`{ignored[0]}` is {config[ignored[0]]!r}, but the model of {parent_root} does not have this setting. "
            f"Remove the `--{ignored[0]}` override, or train without `--finetune`."
        )
    return adapted


def _limit_refinement(refinement: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return a level that the loss supervises, and a scale and rotation within the sampler's augmentation."""
    settings: dict[str, Any] = {}
    level_weights = config["loss"].get("level_weights", [1])
    if isinstance(level_weights, list | tuple) and isinstance(refinement.get("level"), int):
        supervised_levels = (level for level, weight in enumerate(level_weights[: refinement["level"] + 1]) if weight)
        settings["level"] = max(supervised_levels, default=0)
    for name, sampler_name, identity in (("zoom", "scale", 1), ("turn_degrees", "rotate_degrees", 0)):
        requested = refinement.get(name)
        trained = config["sampler"].get(sampler_name, 0)
        if isinstance(requested, int | float) and isinstance(trained, int | float):
            settings[name] = min(requested, identity + trained)
    return settings


def _route_label_cases(config: dict[str, Any]) -> None:
    """Pass MONAI Label's lists through the dataset checks. Without validation cases, compare on the training cases."""
    training = config["train"]["dataset"]
    validation = config["validate"]["dataset"]
    config["split"] = {
        "_target_": LABEL_SPLIT_TARGET,
        "train": training["data"],
        "validate": validation["data"] if isinstance(validation["data"], list) else [],
        "cache": "@cache",
    }
    training["data"] = "$@split['train']"
    validation["data"] = "$@split['validate']"
    if config.get("validate_initial_weights", True):
        validation["data"] += " or @split['train']"
    if config.get("tune_threshold"):
        config["tune_threshold"] = "$bool(@split['validate'])"


def _set_metric_inputs(validation: dict[str, Any]) -> None:
    """Pass the predicted mask and the label to each stock metric that has no `output_transform`."""
    for group in (validation.get("key_metric"), validation.get("additional_metrics")):
        for metric in group.values() if isinstance(group, dict) else ():
            if isinstance(metric, dict) and not str(metric.get("_target_")).startswith("mglia_monai."):
                metric.setdefault("output_transform", _METRIC_INPUTS)
