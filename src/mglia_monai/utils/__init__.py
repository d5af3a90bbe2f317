"""Utilities that import only the standard library."""
