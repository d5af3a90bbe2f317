"""The source table, `sources.csv`, which maps the case names of an output directory to the paths of their scans.

Paths often contain patient names. So the table is stored in the user's state directory, readable only by its owner, and
the output directory holds only random identifiers. A copy or an archive of the output directory then has no path.

The first write in each account and at each location creates a table, and appends its identifier. An account uses the
last of them that it has, so moving or copying a directory loses no row, and writing to a copy leaves the original's.
"""

import logging
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from platformdirs import user_state_path

from mglia_monai.data.cases import get_source_path
from mglia_monai.io.tables import read_table
from mglia_monai.records.case import Case
from mglia_monai.records.case_files import SOURCES_FILE, is_result_directory
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_csv, write_text
from mglia_monai.utils.hashes import compute_short_hash

logger = logging.getLogger(__name__)

_COLUMNS = ("case", "path")
_IDENTIFIER_FILE = ".sources-id"
_IDENTIFIER_PATTERN = re.compile(r"[0-9a-f]{32}")
_OWNER_ONLY_DIRECTORY_MODE = 0o700
_OWNER_ONLY_FILE_MODE = 0o600


def find_source_table(directory: Path) -> Path | None:
    """Return the path of the source table of `directory`, or None if this user has none.

    A copied or moved directory uses the table of its original until it is written to. Without a private table, a
    `sources.csv` in a result directory counts, as release 0.4.0 wrote it there.
    """
    for identifier in reversed(_read_identifiers(directory)):
        if table := next(_get_tables_directory().glob(f"{identifier}-*/{SOURCES_FILE}"), None):
            return table
    table = directory / SOURCES_FILE
    return table if table.is_file() and is_result_directory(directory) else None


def read_sources(directory: Path) -> dict[str, str]:
    """Return the source path of each case of `directory`, by case name.

    Raises:
        InputError: if the table cannot be parsed, or has two paths for one case.
    """
    rows = _read_rows(find_source_table(directory), directory)
    return {case_name: row["path"] for case_name, row in rows.items() if row["path"]}


def write_sources(directory: Path, source_paths: Mapping[str, str]) -> None:
    """Add or update the paths of cases in the source table of `directory`. Other rows and columns are preserved."""
    _write_table(directory, find_source_table(directory), source_paths)


def restore_sources(directory: Path, source_paths: Mapping[str, str]) -> None:
    """Record the paths of those cases that the source table of `directory` lacks, or whose scans have moved."""
    listed_paths = read_sources(directory)
    restored_paths = {
        case_name: path
        for case_name, path in source_paths.items()
        if case_name not in listed_paths or not Path(listed_paths[case_name]).exists()
    }
    if restored_paths:
        write_sources(directory, restored_paths)


def upgrade_source_table(directory: Path) -> Path:
    """Return the path of the private source table of `directory`, after moving a table of release 0.4.0 there.

    Raises:
        InputError: if this user has no table for `directory`.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory; pass the output directory of a command")
    shared_table = directory / SOURCES_FILE
    table = find_source_table(directory) or shared_table
    if not table.is_file():
        raise InputError(
            f"this account has no source table for {directory}; to rebuild it, repeat the command that wrote the "
            f"directory, which skips finished work, or copy another account's table to {shared_table}"
        )
    if table == shared_table:
        return _write_table(directory, table, {}) or table
    if shared_table.is_file():
        logger.warning("%s is not used. If it contains paths, remove it before sharing the directory.", shared_table)
    return table


def collect_source_paths(cases: Iterable[Case]) -> dict[str, str]:
    """Return by case name the source path of each case that has one, and of each of its candidate series."""
    all_cases = [entry for case in cases for entry in (case, *case.get("candidates", []))]
    return {case["case"]: get_source_path(case) for case in all_cases if case.get("source") or case.get("image")}


def _write_table(directory: Path, previous_table: Path | None, source_paths: Mapping[str, str]) -> Path | None:
    """Write the private table, and return its path, or None if the state directory is not writable."""
    rows = _read_rows(previous_table, directory)
    for case_name, path in source_paths.items():
        rows[case_name] = rows.get(case_name, {}) | {"case": case_name, "path": path}
    columns = list(dict.fromkeys([*_COLUMNS, *(column for row in rows.values() for column in row if column)]))
    identifiers = _read_identifiers(directory)
    new_identifier = uuid.uuid4().hex
    tables_for_location = (_get_private_table_path(directory, identifier) for identifier in identifiers)
    if previous_table is not None and previous_table in tables_for_location:
        table = previous_table
    else:
        table = _get_private_table_path(directory, new_identifier)
    try:
        table.parent.mkdir(mode=_OWNER_ONLY_DIRECTORY_MODE, parents=True, exist_ok=True)
        write_csv(table, columns, (rows[case_name] for case_name in sorted(rows)))
        table.chmod(_OWNER_ONLY_FILE_MODE)
    except OSError as error:
        logger.warning(
            "Cannot write the source table %s: %s. Set XDG_STATE_HOME to a writable directory, and repeat the command.",
            table,
            error.strerror,
        )
        return None
    if table != previous_table:
        write_text(directory / _IDENTIFIER_FILE, "\n".join([*identifiers, new_identifier]))
    if previous_table == directory / SOURCES_FILE:
        previous_table.unlink()
        logger.warning("%s can identify patients, so it has been moved to %s.", previous_table, table)
    return table


def _read_rows(table: Path | None, directory: Path) -> dict[str, dict[str, str]]:
    """Return the rows by case name. Relative paths, which only a person writes, are resolved against `directory`."""
    rows: dict[str, dict[str, str]] = {}
    for row in read_table(table, _COLUMNS) if table else ():
        if row["path"]:
            row["path"] = str((directory / Path(row["path"]).expanduser()).absolute())
        previous_path = rows.setdefault(row["case"], row)["path"]
        if previous_path != row["path"]:
            raise InputError(
                f"{table} has two paths for the case '{row['case']}': '{previous_path}' and '{row['path']}'; "
                "delete one row, or restore the case name if a spreadsheet changed it"
            )
    return rows


def _read_identifiers(directory: Path) -> list[str]:
    path = directory / _IDENTIFIER_FILE
    return _IDENTIFIER_PATTERN.findall(path.read_text(encoding="ascii", errors="replace")) if path.is_file() else []


def _get_tables_directory() -> Path:
    return user_state_path("mglia-monai", appauthor=False) / "sources"


def _get_private_table_path(directory: Path, identifier: str) -> Path:
    location_hash = compute_short_hash(ascii(str(directory.resolve())))
    return _get_tables_directory() / f"{identifier}-{location_hash}" / SOURCES_FILE
