"""Readers and writers for scans, labels and tables."""

from mglia_monai.io.reader import ScanReader

__all__ = ["ScanReader"]
