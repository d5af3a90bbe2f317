"""Typed records and their file formats."""
