"""Rewriting a stored bundle's configs, for hosts that build components without running `initialize`."""

import logging
import shutil
from pathlib import Path

import yaml

from mglia_monai.bundles.configs import parse_config_file
from mglia_monai.bundles.export import PACKAGE_DIRECTORY, copy_package
from mglia_monai.bundles.migration import migrate_config
from mglia_monai.bundles.numbering import find_next_numbered_path
from mglia_monai.utils.bundle_paths import find_bundle
from mglia_monai.utils.files import copy_file, write_json, write_text

logger = logging.getLogger(__name__)


def upgrade_bundle(bundle: str | Path) -> list[Path]:
    """Migrate a bundle's config files in place, after copying them to its `backups/NNN/`.

    An exported bundle's copy of the package is replaced too, since the migrated configs name this release's classes.

    Args:
        bundle: a bundle's root directory, or the output directory of a training run.

    Returns:
        The files that were rewritten; empty if the bundle is up to date.

    Raises:
        InputError: if a config cannot be parsed or migrated. No file is modified then.
    """
    bundle_root = find_bundle(bundle)
    migrated_configs = {}
    for path in sorted((bundle_root / "configs").iterdir()):
        if path.suffix in (".json", ".yaml", ".yml") and path.name != "metadata.json" and not path.name.startswith("."):
            config = parse_config_file(path)
            if (migrated := migrate_config(config)) != config:
                migrated_configs[path] = migrated
    if not migrated_configs:
        logger.info("The configs of %s are up to date.", bundle_root)
        return []

    backup_directory = find_next_numbered_path(bundle_root / "backups")
    for path in migrated_configs:
        copy_file(path, backup_directory / "configs" / path.name)
    if (bundle_root / PACKAGE_DIRECTORY).is_dir():
        shutil.move(bundle_root / PACKAGE_DIRECTORY, backup_directory)
        copy_package(bundle_root)
    for path, config in migrated_configs.items():
        if path.suffix == ".json":
            write_json(path, config)
        else:
            write_text(path, yaml.safe_dump(config, sort_keys=False))
    names = ", ".join(path.name for path in migrated_configs)
    logger.info("Upgraded %s in %s. The previous files are in %s.", names, bundle_root, backup_directory)
    return list(migrated_configs)
