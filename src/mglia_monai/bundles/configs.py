"""Reading a bundle's configs, and queries on their content."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from monai.bundle import ConfigParser, ReferenceResolver

from mglia_monai._version import __version__
from mglia_monai.bundles.migration import migrate_config
from mglia_monai.utils.errors import InputError, summarize_error

CONFIG_TYPES = ("inference", "train", "evaluate")

SHARED_IDS = ("network_def", "inferer", "postprocessing")
"""The entries that a training config defines for inference, together with every entry that they reference."""

# YAML comes first: a `train.json` beside a `train.yaml` is generated from it, for `monai.bundle.load`.
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def find_config_file(bundle_root: Path, config_type: str) -> Path | None:
    """Return the path of the bundle's config of one of the `CONFIG_TYPES`, or None if it has none."""
    paths = (bundle_root / "configs" / f"{config_type}{suffix}" for suffix in _CONFIG_SUFFIXES)
    return next((path for path in paths if path.is_file()), None)


def read_config(bundle_root: Path, config_type: str) -> dict[str, Any]:
    """Return the bundle's config of one of the `CONFIG_TYPES`, migrated to this release.

    Raises:
        InputError: if the file is missing or cannot be parsed.
    """
    path = find_config_file(bundle_root, config_type)
    if path is None:
        raise InputError(f"The bundle {bundle_root} has no configs/{config_type}.json. Restore it from a copy.")
    return migrate_config(parse_config_file(path))


def parse_config_file(path: Path) -> dict[str, Any]:
    """Return the content of a JSON or YAML config, without migrating it."""
    try:
        config = ConfigParser.load_config_file(path)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot parse {path}: {summarize_error(error)}. Correct or restore the file.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} holds a {type(config).__name__}, but a config is a mapping. Restore the file.")
    return config


def find_references(config: Any) -> set[str]:
    """Return the top-level ids that a config value references with `@`."""
    if isinstance(config, str):
        return {name.split(ReferenceResolver.sep)[0] for name in ReferenceResolver.match_refs_pattern(config)}
    if isinstance(config, dict):
        return find_references(list(config.values()))
    if isinstance(config, list | tuple):
        return set().union(*map(find_references, config))
    return set()


def select_definitions(config: dict[str, Any], config_ids: Iterable[str] = SHARED_IDS) -> dict[str, Any]:
    """Return the top-level entries `config_ids` and all that they reference, in the config's order."""
    selected: set[str] = set()
    pending = set(config_ids)
    while pending:
        selected |= pending
        pending = find_references([config.get(name) for name in pending]) - selected
    return {name: value for name, value in config.items() if name in selected}


def find_differences(first: Any, second: Any, config_id: str = "") -> dict[str, tuple[Any, Any]]:
    """Return the pairs of values that differ between two configs, by their id as an override spells it."""
    if isinstance(first, dict) and isinstance(second, dict):
        differences: dict[str, tuple[Any, Any]] = {}
        for key in first | second:
            differences |= find_differences(first.get(key), second.get(key), f"{config_id}#{key}".lstrip("#"))
        return differences
    return {} if _normalize(first) == _normalize(second) else {config_id: (first, second)}


def _normalize(value: Any) -> Any:
    """Remove the differences that only parsing makes: tuples for lists, and `::` for `#` in references."""
    return json.loads(ReferenceResolver.normalize_id(json.dumps(value, default=str)))


def compute_settings_hash(config: dict[str, Any]) -> str:
    """Return the SHA-256 of everything in an inference config, apart from the weights, that determines a result."""
    settings = {name: value for name, value in select_definitions(config).items() if name != "device"}
    return hashlib.sha256(json.dumps([__version__, settings], sort_keys=True).encode()).hexdigest()


def get_threshold(config: dict[str, Any]) -> float | None:
    """Return the score threshold that an inference config applies, or None if its postprocessing has none."""
    threshold = select_definitions(config, ["postprocessing"]).get("threshold")
    return float(threshold) if isinstance(threshold, int | float) else None
