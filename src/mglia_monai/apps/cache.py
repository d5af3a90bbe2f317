"""`mglia cache`: listing and clearing the scan cache."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path

from mglia_monai.data.cache import CACHE_FILE_PATTERN, SCANS_DIRECTORY, get_cache_root
from mglia_monai.utils.errors import InputError


def list_cache(cache_directory: str | Path | None = None) -> None:
    """Print the name, the size and the modification time of each entry, and the total size.

    Args:
        cache_directory: the `cache_dir` of training runs; by default, the user's cache directory.

    Raises:
        InputError: if `cache_directory` is given and is not a directory.
    """
    directory = _get_scans_directory(cache_directory)
    entries = _list_entries(directory)
    for name, paths in entries.items():
        modified = datetime.fromtimestamp(max(path.stat().st_mtime for path in paths))
        print(f"{modified:%Y-%m-%d %H:%M}  {_count_bytes(paths) / 1e6:8.1f} MB  {name}")
    print(f"{directory} contains {_format_total(entries)}.")


def clear_cache(cache_directory: str | Path | None = None) -> None:
    """Delete every entry, and print their total size. Files that the cache did not write are kept.

    The arguments and errors are as in `list_cache`.
    """
    directory = _get_scans_directory(cache_directory)
    entries = _list_entries(directory)
    total = _format_total(entries)
    for paths in entries.values():
        for path in paths:
            path.unlink(missing_ok=True)
    print(f"Deleted {total} from {directory}.")


def _get_scans_directory(cache_directory: str | Path | None) -> Path:
    root = get_cache_root(cache_directory)
    if cache_directory is not None and not root.is_dir():
        raise InputError(f"the cache directory {root} does not exist; pass the `cache_dir` of a training run")
    return root / SCANS_DIRECTORY


def _list_entries(directory: Path) -> dict[str, list[Path]]:
    entries = defaultdict(list)
    for path in sorted(directory.glob("*")):
        if match := CACHE_FILE_PATTERN.fullmatch(path.name):
            entries[match["entry"]].append(path)
    return entries


def _count_bytes(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _format_total(entries: dict[str, list[Path]]) -> str:
    noun = "entry" if len(entries) == 1 else "entries"
    return f"{len(entries)} {noun} ({sum(map(_count_bytes, entries.values())) / 1e6:.1f} MB)"
