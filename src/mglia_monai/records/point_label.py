"""Point labels: aneurysms that are annotated by a position instead of a mask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PointLabel:
    """One aneurysm of a point table.

    Attributes:
        position_mm: a point in the sac, in RAS.
        diameter_mm: the maximum diameter, if it was annotated.
        location: the name of the parent artery, if it was annotated.
    """

    position_mm: tuple[float, float, float]
    diameter_mm: float | None = None
    location: str | None = None
