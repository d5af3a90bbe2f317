"""Telling the files that we generated from those that the user created or edited."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import read_json, write_json
from mglia_monai.utils.hashes import compute_file_hash

MANIFEST_FILE = ".generated-files.json"


class Manifest:
    """The hashes of the files generated in `directory`, by relative path. Release 0.4.0 wrote no manifest."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._path = directory / MANIFEST_FILE
        self._hashes: dict[str, str] = {}
        self.exists = self._path.is_file()
        # With a damaged manifest, every file counts as the user's and is preserved.
        with suppress(FileNotFoundError, InputError, TypeError, ValueError):
            self._hashes = dict(read_json(self._path))

    def is_generated(self, path: Path) -> bool:
        """Return whether `path` is a generated file that has not changed since."""
        expected_hash = self._hashes.get(self._get_key(path))
        return expected_hash is not None and path.is_file() and compute_file_hash(path) == expected_hash

    def record_files(self, paths: Iterable[Path]) -> None:
        """Store the current hashes of those `paths` that are files, in place of all previous ones."""
        self._hashes = {self._get_key(path): compute_file_hash(path) for path in paths if path.is_file()}
        write_json(self._path, self._hashes)

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self._directory).as_posix()


def find_backup_path(path: Path, *other_directories: Path) -> Path:
    """Return a sibling `edited-N_<name>` of `path` whose name exists neither there nor in `other_directories`."""
    names = (f"edited-{number}_{path.name}" for number in itertools.count(1))
    directories = (path.parent, *other_directories)
    return path.with_name(next(name for name in names if not any((root / name).exists() for root in directories)))
