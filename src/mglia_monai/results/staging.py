"""Replacing a case directory atomically, so that a killed job or a full disk leaves the old result or the new one."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_PREFIX = ".partial-"
_OWNER_LOCK_FILE = "owner"


@contextmanager
def create_staging_directory(root: Path, root_lock: BaseFileLock) -> Iterator[Path]:
    """Yield an empty hidden directory under `root`, which is removed unless it is passed to `replace_directory`.

    Args:
        root: the result directory.
        root_lock: the lock that all jobs on `root` share.
    """
    job_directory = root / f"{_PREFIX}{uuid.uuid4().hex[:8]}"
    owner_lock = FileLock(job_directory / _OWNER_LOCK_FILE)
    try:
        with root_lock:
            (job_directory / "new").mkdir(parents=True)
            owner_lock.acquire()
        yield job_directory / "new"
    finally:
        with root_lock:
            owner_lock.release()
            _remove_job_directory(job_directory)


def replace_directory(staging_directory: Path, target: Path) -> None:
    """Rename `staging_directory` to `target`, which may exist. The caller must hold the root's lock."""
    if target.exists():
        backup_directory = staging_directory.parent / "old"
        backup_directory.mkdir()
        target.rename(backup_directory / target.name)
    staging_directory.rename(target)


def remove_stale_directories(root: Path) -> None:
    """Remove the staging directories of killed jobs. The caller must hold the root's lock."""
    for job_directory in root.glob(f"{_PREFIX}*"):
        with suppress(Timeout):  # A running job holds its owner lock.
            with FileLock(job_directory / _OWNER_LOCK_FILE, timeout=0):
                pass
            _remove_job_directory(job_directory)


def _remove_job_directory(job_directory: Path) -> None:
    for backup in job_directory.glob("old/*"):
        target = job_directory.parent / backup.name
        if not target.exists():  # `replace_directory` was interrupted between its two renames.
            backup.rename(target)
    shutil.rmtree(job_directory, ignore_errors=True)
