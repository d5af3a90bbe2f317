"""Migration of the configs that earlier releases stored in bundles and run directories."""

import re
from typing import Any

from mglia_monai.bundles.stock_components import wrap_stock_inferer
from mglia_monai.metrics.operating_point import OperatingPoint
from mglia_monai.utils.errors import InputError

_PACKAGE_PREFIX = "mglia_monai."

# The migration table. `_target_` paths are relative to `_PACKAGE_PREFIX`, and a new name of None drops the entry.
_TARGETS = {
    "bundles.adapting.adapt_config": "bundles.adapt_config",
    "bundles.loading.load_weights": "bundles.load_weights",
    "bundles.loading.read_metadata": "bundles.read_metadata",
    "bundles.running.check_invocation": "bundles.check_invocation",
    "bundles.running.own_config": "bundles.get_running_config",
    "bundles.running.own_root": "bundles.get_bundle_root",
    "data.SampleNumbers": "data.PatchIndexSampler",
    "data.ScanReader": "io.ScanReader",
    "data.audited": "data.validate_split",
    "data.inference_records": "data.list_inference_cases",
    "data.training_split": "data.split_dataset",
    "data.validation_loader": "data.create_validation_loader",
    "engines.ReplayingTrainer": "engines.CUDAGraphTrainer",
    "engines.RunFolder": "engines.RunDirectory",
    "engines.patch_batch": "engines.prepare_patch_batch",
    "engines.scan_batch": "engines.prepare_scan_batch",
    "evaluation.segment_and_evaluate": "apps.segment_and_evaluate",
    "handlers.Checkpointing": "handlers.CheckpointHandler",
    "handlers.DetectionScores": "handlers.DetectionMetric",
    "handlers.OverlayPictures": "handlers.OverlayImageHandler",
    "handlers.SilentChannelMuter": "handlers.BatchNormVarianceHandler",
    "handlers.TrainingProgress": "handlers.ProgressHandler",
    "handlers.Validation": "handlers.PeriodicValidationHandler",
    "handlers.WeightsGuard": "handlers.FiniteValueHandler",
    "inferers.CloseUp": "inferers.CandidateRefinement",
    "inferers.GLIAPlan": "inferers.GLIAWindowPlanner",
    "inferers.LatticePlan": "inferers.WindowPlanner",
    "inferers.OverviewContext": "inferers.DownsampledContext",
    "networks.Supervised": "networks.TrainingWrapper",
    "process.default_device": "runtime.get_default_device",
    "process.keep_freed_memory": "runtime.configure_allocator",
    "process.limit_threads": "runtime.limit_threads",
    "process.loader_start_method": "runtime.get_start_method",
    "process.loader_workers": "runtime.get_worker_count",
    "process.report_input_errors_plainly": "bundles.prepare_workflow",
    "ranks.is_first": "runtime.is_rank_zero",
    "ranks.join": "runtime.init_distributed",
    "ranks.replicated": "runtime.wrap_ddp",
    "simulation.dataset_or_simulated": "simulation.resolve_dataset_directory",
    "transforms.Graft": "insertion.AneurysmInserter",
}
_ARGUMENTS_BY_TARGET: dict[str, dict[str, str | None]] = {
    "data.PatchDataset": {"batch_size": None, "large_every": None},
    "data.split_dataset": {"record_in": "output_directory"},
    "engines.prepare_patch_batch": {"mirrors": "flip_count"},
    "handlers.CheckpointHandler": {"parts": "components"},
    "handlers.FalsePositiveMiner": {"keep": "max_count", "whole_scans": "scan_count", "per_scan": "max_count_per_scan"},
    "networks.TrainingWrapper": {"mosaic_share": "mosaic_probability"},
    "transforms.RandContrastd": {"noise_share": "noise_probability"},
    "transforms.RandPatch": {"crop_share": "crop_probability"},
    "transforms.RandWarpd": {"voxels": "displacement_voxels", "knots": "knot_count"},
}
_IDS = {"run_folder": "run_directory", "first_rank": "is_rank_zero"}
_ATTRIBUTES = {"@run_directory.parent": "@run_directory.parent_bundle"}
_REMOVED_SETTINGS = {"large_every": 0}  # With the only value whose behavior still exists.


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a config or an overlay with the names of this release. Migration is idempotent.

    Key order and list lengths are preserved: `check_invocation` reads the order, and MONAI has already taken the
    length of `initialize`. If a key is present in both spellings, the later value wins, since it is the override.

    Raises:
        InputError: if the config enables a feature that was removed.
    """
    for name, supported in _REMOVED_SETTINGS.items():
        if config.get(name, supported) != supported:
            raise InputError(f"`{name}` is {config[name]!r}, but this setting was removed. Delete it from the config.")
    migrated = {_rename_id(key): _migrate_value(value) for key, value in config.items() if key not in _REMOVED_SETTINGS}
    if "train" not in migrated:
        _bind_operating_point(migrated)
        _add_vessel_option(migrated)
    wrap_stock_inferer(migrated)
    return migrated


def _rename_id(config_id: str) -> str:
    """Rename the top-level part of an id such as `run_folder#output_dir`."""
    return re.sub(r"^\w+", lambda match: _IDS.get(match[0], match[0]), config_id)


def _migrate_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_migrate_value(item) for item in value]
    if isinstance(value, dict):
        return _migrate_component({key: _migrate_value(item) for key, item in value.items()})
    if isinstance(value, str) and value.startswith(("$", "@")):
        value = re.sub(r"(?<=@)\w+", lambda match: _rename_id(match[0]), value)
        return re.sub(r"@\w+\.\w+", lambda match: _ATTRIBUTES.get(match[0], match[0]), value)
    return value


def _migrate_component(component: dict[str, Any]) -> dict[str, Any]:
    target = component.get("_target_")
    if not isinstance(target, str) or not target.startswith(_PACKAGE_PREFIX):
        return component
    target = target.removeprefix(_PACKAGE_PREFIX)
    target = _TARGETS.get(target, target)
    renamed = _ARGUMENTS_BY_TARGET.get(target, {})
    arguments = {name: value for key, value in component.items() if (name := renamed.get(key, key)) is not None}
    return arguments | {"_target_": _PACKAGE_PREFIX + target}


def _add_vessel_option(config: dict[str, Any]) -> None:
    """Pass the top-level `save_vessels`, which earlier releases did not have, to `ResultWriter`."""
    handlers = config.get("handlers")
    for handler in handlers if isinstance(handlers, list) else []:
        if isinstance(handler, dict) and handler.get("_target_") == f"{_PACKAGE_PREFIX}handlers.ResultWriter":
            handler.setdefault("save_vessels", "@save_vessels")
            config.setdefault("save_vessels", False)


def _bind_operating_point(config: dict[str, Any]) -> None:
    """Move the literal `threshold` and `min_volume_mm3` of `LesionMaskd` to the top-level ids that overrides set."""
    postprocessing = config.get("postprocessing")
    for transform in postprocessing.get("transforms", []) if isinstance(postprocessing, dict) else []:
        if isinstance(transform, dict) and str(transform.get("_target_")).endswith("LesionMaskd"):
            for name in OperatingPoint._fields:
                if isinstance(transform.get(name), int | float):
                    config[name] = transform[name]
                    transform[name] = f"@{name}"
            return
