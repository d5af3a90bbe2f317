"""Atomic file and directory writes, and JSON and CSV helpers."""

import csv
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mglia_monai.utils.errors import InputError

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def replace_atomically(path: Path, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds, and is deleted otherwise.

    Args:
        path: the destination. Its parent directories are created.
        durable: call `fsync` before the rename, so that a power failure also leaves the old file or the new one.

    Yields:
        A hidden sibling of `path` with the same suffixes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary directory with the name of `path`, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".temporary-") as parent:
        temporary_directory = Path(parent) / path.name
        temporary_directory.mkdir()
        yield temporary_directory
        temporary_directory.replace(path)


def require_empty_directory(path: Path) -> None:
    """Raise `InputError` if the output directory `path` exists and has any entry."""
    if path.exists() and any(path.iterdir()):
        raise InputError(f"the output directory {path} is not empty; use a new or empty directory")


def copy_file(source: Path, path: Path) -> None:
    """Copy the content of `source` to `path`, atomically and durably."""
    with replace_atomically(path, durable=True) as temporary_path:
        shutil.copyfile(source, temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically, as UTF-8 and without newline translation."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as indented JSON.

    Raises:
        ValueError: if `content` contains a non-finite number.
    """
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a CSV file atomically, for spreadsheets: with a byte-order mark, and with formulas escaped.

    Args:
        path: the destination.
        columns: the header row.
        rows: values by column. A missing value or None gives an empty cell, and other keys are ignored.
    """
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            writer.writerow(_escape_formula(row.get(column)) for column in columns)


def read_json(path: Path) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32.

    Raises:
        InputError: if the file is not valid JSON.
    """
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct or restore the file.") from error


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
