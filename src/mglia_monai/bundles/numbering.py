"""The numbered subdirectories of a bundle: `rounds/NNN` and `backups/NNN`."""

from pathlib import Path


def find_next_numbered_path(directory: Path) -> Path:
    """Return the path in `directory` whose three-digit number follows the highest existing one."""
    numbers = [int(path.name) for path in directory.glob("*") if path.name.isdecimal()]
    return directory / f"{max(numbers, default=0) + 1:03d}"
