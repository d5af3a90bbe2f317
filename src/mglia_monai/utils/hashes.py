"""SHA-256 hashes of files and identifiers."""

import hashlib
from pathlib import Path


def compute_file_hash(path: Path) -> str:
    """Return the SHA-256 of the file's bytes as 64 hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_short_hash(text: str) -> str:
    """Return 12 hexadecimal digits. The first is a letter, so that a spreadsheet does not parse them as a number."""
    digest = hashlib.sha256(text.encode()).hexdigest()
    return "abcdef"[int(digest[-8:], 16) % 6] + digest[:11]
