"""Voxel-level, lesion-level and scan-level metrics."""
