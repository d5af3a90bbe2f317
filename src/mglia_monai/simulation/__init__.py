"""Simulated head CTA with aneurysm and vessel labels, optionally composed on real heads and arterial trees.

Positions in this package are RAS millimeters with the origin at the circle of Willis. Anatomical templates describe
the right side, and are mirrored for the left.
"""

from mglia_monai.simulation.dataset import resolve_dataset_directory

__all__ = ["resolve_dataset_directory"]
