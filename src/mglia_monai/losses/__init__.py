"""The training objective."""

from mglia_monai.losses.combined import CombinedLoss

__all__ = ["CombinedLoss"]
