"""The values of `mask_origin` in `findings.json`."""

from enum import StrEnum


class MaskOrigin(StrEnum):
    """Who made a result's mask."""

    MODEL = "model"
    CORRECTED = "corrected"
    """A person edited or accepted the previous mask."""
    GIVEN = "given"
    """The user supplied the mask to `mglia measure`."""
