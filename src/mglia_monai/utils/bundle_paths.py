"""Locating the shipped bundle and bundles that the user names."""

from pathlib import Path

from mglia_monai.utils.errors import InputError


def get_shipped_bundle() -> Path:
    """Return the shipped bundle's root directory: inside an installed package, or beside `src/` in a checkout."""
    package_directory = Path(__file__).resolve().parents[1]
    installed_directory = package_directory / "shipped"
    return installed_directory if installed_directory.is_dir() else package_directory.parents[1] / "bundle"


def find_bundle(bundle: str | Path | None) -> Path:
    """Resolve `bundle` to a bundle's root directory.

    Args:
        bundle: a bundle's root directory, a training run's output directory, or None for the shipped bundle.

    Raises:
        InputError: if the directory has no inference config.
    """
    directory = get_shipped_bundle() if bundle is None else Path(bundle).expanduser().resolve()
    for root_directory in (directory, directory / "bundle"):
        if (root_directory / "configs" / "inference.json").is_file():
            return root_directory
    raise InputError(
        f"{directory} is not a bundle: it has no configs/inference.json. "
        "Pass a bundle's root directory or the output directory of a training run."
    )
