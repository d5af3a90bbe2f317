"""Deciding by content whether a scan is the one that a stored result was made from."""

from functools import cached_property

from mglia_monai.io.reader import Source, compute_content_hash, read_scan
from mglia_monai.records.findings_file import FindingsFile


class ScanIdentity:
    """The hashes of a scan, each computed on first use. Computing one raises `InputError` for an unreadable scan.

    Args:
        source: the scan.
        fingerprint: its fingerprint, if it has already been read.
    """

    def __init__(self, source: Source, fingerprint: str | None = None) -> None:
        self._source = source
        self._fingerprint = fingerprint

    @property
    def fingerprint(self) -> str:
        """The hash of the voxels, which is the same in every file format."""
        if self._fingerprint is None:
            self._fingerprint = read_scan(self._source).compute_fingerprint()
        return self._fingerprint

    @cached_property
    def _content_hash(self) -> str:
        return compute_content_hash(self._source)

    def has_same_files(self, stored: FindingsFile) -> bool:
        """Return whether `stored` was made from files with these bytes. False if the fingerprint is already known."""
        return self._fingerprint is None and self._content_hash == stored.provenance.input_sha256

    def matches_result(self, stored: FindingsFile) -> bool:
        """Return whether `stored` was made from this scan. The voxels are decoded only if the files' bytes differ."""
        return self.has_same_files(stored) or self.fingerprint == stored.scan.fingerprint
