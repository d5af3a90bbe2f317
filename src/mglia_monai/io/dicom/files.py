"""Access to the files of a DICOM file set, on disk or in a ZIP archive.

An archive member has the virtual path `<archive>.zip/<member>`. Members are decompressed in memory, so that no patient
data is written to a temporary file.
"""

import functools
import hashlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from mglia_monai.utils.errors import InputError

MAX_DECOMPRESSED_FILE_BYTES = 2**31
"""The limit for one archive member, and for one file in the deflated transfer syntax."""

# CT images compress by a factor of 2 to 5. Masks and phantoms compress far more, but are small.
_MAX_COMPRESSION_RATIO = 100
_RATIO_EXEMPT_BYTES = 2**29

# `zipfile` does not bound the output of the other methods while it decompresses.
_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTION_FLAG = 0x1
_ENTRY_SIGNATURE = b"PK\x01\x02"
_DAMAGED_ARCHIVE = "the ZIP archive is truncated or damaged"
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError)


class _Archive:
    """An open ZIP archive whose declared sizes are within the limits."""

    def __init__(self, path: Path) -> None:
        try:
            self.zip_file = zipfile.ZipFile(path)
        except PermissionError:
            raise
        except _ARCHIVE_ERRORS:
            raise InputError(_DAMAGED_ARCHIVE) from None
        # `zipfile` does not count the entries, so it accepts a damaged length that absorbs the entries after it.
        if any(_ENTRY_SIGNATURE in entry.comment + entry.extra for entry in self.zip_file.infolist()):
            raise InputError(_DAMAGED_ARCHIVE)
        entries = [entry for entry in self.zip_file.infolist() if not entry.filename.endswith("/")]
        _validate_entries(entries, path.stat().st_size)
        self.members: dict[str, zipfile.ZipInfo] = {}
        for entry in entries:
            components = [part for part in re.split(r"[/\\]", entry.filename) if part not in ("", ".", "..")]
            if components and not any(part.startswith(".") for part in components):
                name = "/".join(components)
                while name in self.members:  # An archive may hold several members of one name.
                    name += "_"
                self.members[name] = entry

    def read_member(self, name: str, size: int | None = None) -> bytes:
        """Return the first `size` bytes of a member, or all of them after verifying their CRC."""
        entry = self.members[name]
        try:
            with self.zip_file.open(entry) as member:
                return member.read(entry.file_size + 1 if size is None else size)
        except _ARCHIVE_ERRORS:
            raise InputError(_DAMAGED_ARCHIVE) from None


def is_archive(path: Path) -> bool:
    """Return whether `path` is a file named `*.zip`."""
    return path.suffix.lower() == ".zip" and path.is_file()


def is_archive_member(path: str | Path) -> bool:
    """Return whether `path` is a virtual path into an archive."""
    return _find_archive_path(Path(path)) is not None


def is_existing_file(path: str | Path) -> bool:
    """Return whether `path` is a file on disk or a member of a readable archive."""
    try:
        return Path(path).is_file() or _find_member(Path(path)) is not None
    except InputError, OSError:
        return False


def get_container(path: Path) -> Path:
    """Return the absolute path of the archive that holds `path`, or else of its parent directory."""
    return (_find_archive_path(path) or path.parent).absolute()


def open_file(path: str | Path) -> BinaryIO:
    """Open a file or an archive member for reading.

    Raises:
        InputError: if the archive or the member is damaged.
        OSError: if the file cannot be opened.
    """
    path = Path(path)
    if member := _find_member(path):
        archive, name = member
        return io.BytesIO(archive.read_member(name))
    return path.open("rb")


def read_prefix(path: Path, size: int) -> bytes:
    """Return up to `size` bytes from the start of a file or an archive member, without decompressing the rest."""
    if member := _find_member(path):
        archive, name = member
        return archive.read_member(name, size)
    with path.open("rb") as file:
        return file.read(size)


def compute_file_digest(path: str | Path) -> str:
    """Return the SHA-256 of a file or an archive member, in hexadecimal."""
    with open_file(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def walk_files(paths: Iterable[Path]) -> Iterator[tuple[Path, str | None]]:
    """Yield each file in `paths` once, recursing into directories and archives.

    Hidden entries are skipped: they are the `._` metadata and the trash of macOS, not part of an export.

    Yields:
        A file and None, or a directory or archive that cannot be listed and the cause.
    """
    visited: set[str] = set()

    def walk(path: Path) -> Iterator[tuple[Path, str | None]]:
        is_directory = path.is_dir()
        # Only directories can form a cycle, and resolving each file would cost as much as reading its header.
        key = str(path.resolve()) if is_directory else os.path.abspath(path)  # noqa: PTH100
        if key in visited:
            return
        visited.add(key)
        if not is_directory and not is_archive(path):
            yield path, None
            return
        try:
            if is_directory:
                children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
            else:
                children = [path / name for name in sorted(_open_archive(path).members)]
        except InputError as error:
            yield path, str(error)
        except OSError as error:
            yield path, f"a directory or archive cannot be opened ({error.strerror})"
        else:
            for child in children:
                yield from walk(child)

    for path in paths:
        yield from walk(path)


def _validate_entries(entries: list[zipfile.ZipInfo], archive_bytes: int) -> None:
    """Raise an `InputError` unless all `entries` can be decompressed within the limits."""
    total_bytes = sum(entry.file_size for entry in entries)
    max_bytes = max((entry.file_size for entry in entries), default=0)
    if any(entry.flag_bits & _ENCRYPTION_FLAG for entry in entries):
        cause = "is encrypted"
    elif methods := {entry.compress_type for entry in entries} - set(_SUPPORTED_METHODS):
        cause = f"uses compression method {min(methods)}, and only Deflate is supported"
    elif max_bytes > MAX_DECOMPRESSED_FILE_BYTES:
        cause = f"has a member of {max_bytes} bytes, and the limit is {MAX_DECOMPRESSED_FILE_BYTES}"
    elif total_bytes > max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * archive_bytes):
        cause = f"expands to {total_bytes} bytes, and the limit is {_MAX_COMPRESSION_RATIO} times its size"
    else:
        return
    raise InputError(f"the ZIP archive {cause}; extract it and pass the directory")


def _find_archive_path(path: Path) -> Path | None:
    if ".zip" not in str(path).lower():
        return None
    return next(filter(is_archive, path.parents), None)


def _find_member(path: Path) -> tuple[_Archive, str] | None:
    if (archive_path := _find_archive_path(path)) is None:
        return None
    archive = _open_archive(archive_path)
    name = path.relative_to(archive_path).as_posix()
    return (archive, name) if name in archive.members else None


def _open_archive(path: Path) -> _Archive:
    status = path.stat()
    # A forked worker must not share the file offset of its parent, and a replaced archive is opened again.
    return _open_cached_archive(path, (os.getpid(), status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=4)  # Parsing the central directory for each member would take quadratic time.
def _open_cached_archive(path: Path, version: tuple[int, ...]) -> _Archive:
    return _Archive(path)
