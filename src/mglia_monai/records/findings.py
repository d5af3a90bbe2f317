"""The measurements of a lesion, and the `findings` of `findings.json`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from mglia_monai.records.json_values import parse_boolean, parse_number, parse_optional, parse_text, parse_vector

_PARSERS: dict[str, Callable[[Any], Any]] = {
    "center_ras_mm": parse_vector,
    "neck_center_ras_mm": parse_vector,
    "neck_normal_ras": parse_vector,
    "cut_by_edge": parse_boolean,
    "unmeasured": parse_text,
}


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """The morphometry of one lesion, as `docs/measurements.md` defines it.

    Positions and directions are in RAS, and each name ends with its unit. If any value is None, `unmeasured` gives the
    reason. The field names are public both in Python and as JSON keys, so the two have the same spelling.
    """

    center_ras_mm: tuple[float, ...]
    max_diameter_mm: float
    volume_mm3: float
    neck_diameter_mm: float | None = None
    height_mm: float | None = None
    width_mm: float | None = None
    aspect_ratio: float | None = None
    dome_to_neck_ratio: float | None = None
    parent_diameter_mm: float | None = None
    size_ratio: float | None = None
    dome_area_mm2: float | None = None
    surface_area_mm2: float
    undulation_index: float
    nonsphericity_index: float | None = None
    mean_hu: float
    neck_center_ras_mm: tuple[float, ...] | None = None
    neck_normal_ras: tuple[float, ...] | None = None
    cut_by_edge: bool
    unmeasured: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finding(Measurements):
    """One lesion of a result's mask.

    Attributes:
        score: its maximum probability; None if the model did not segment it.
    """

    score: float | None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Parse an entry of `findings`, ignoring unknown keys."""
        values: dict[str, Any] = {}
        for field in fields(cls):
            parse = _PARSERS.get(field.name, parse_number)
            if field.default is None or field.name == "score":
                values[field.name] = parse_optional(content.get(field.name), parse)
            else:
                values[field.name] = parse(content[field.name])
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        """Return the entry of `findings`, with `score` as its first key."""
        values = {"score": self.score} | vars(self)
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
