"""The named scoring protocols."""

from dataclasses import dataclass

from mglia_monai.geometry.lesions import Lesion, find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.metrics.matching import CENTROID_RULE, DICE_RULE, MatchRule
from mglia_monai.utils.errors import InputError


@dataclass(frozen=True)
class ScoringProtocol:
    """How masks are converted to lesions, and how those are matched.

    Attributes:
        description: the text for `metrics.json` and `metrics.html`.
        rule: the definition of a true positive.
        closing_size: the edge length, in voxels, of the cube with which masks are closed for the lesion metrics.
        min_voxel_count: the lesion metrics ignore smaller components.
        assumed_spacing_mm: an isotropic spacing that replaces the grid's in HD95.
    """

    description: str
    rule: MatchRule = DICE_RULE
    closing_size: int = 1
    min_voxel_count: int = 1
    assumed_spacing_mm: float | None = None

    def extract_lesions(self, mask: Volume) -> tuple[list[Lesion], list[Lesion]]:
        """Return the components of `mask` for the voxel metrics, which are unmodified, and for the lesion metrics."""
        components = find_lesions(mask)
        closed_components = components if self.closing_size == 1 else find_lesions(mask, self.closing_size)
        return components, [lesion for lesion in closed_components if len(lesion.indices) >= self.min_voxel_count]


PROTOCOLS = {
    "default": ScoringProtocol(
        "Lesions and predictions are 26-connected components, matched one to one by descending Dice; "
        "a match needs a Dice of at least 0.1. HD95 uses the scan's voxel spacing."
    ),
    "glia-net": ScoringProtocol(
        "GLIA-Net's protocol. Masks are closed with a 7³ cube, and components of up to 10 voxels are dropped. A "
        "prediction matches every lesion whose equal-volume sphere overlaps its own. HD95 assumes 0.5 mm voxels.",
        rule=CENTROID_RULE,
        closing_size=7,
        min_voxel_count=11,
        assumed_spacing_mm=0.5,
    ),
}

POINT_PROTOCOL_DESCRIPTION = (
    "The labels are points. A 26-connected prediction matches a point that it contains or that is within 2 mm of it, "
    "one to one by ascending distance. Voxel metrics are undefined."
)


def get_protocol(name: str) -> ScoringProtocol:
    """Return the protocol called `name`.

    Raises:
        InputError: if there is none.
    """
    if name not in PROTOCOLS:
        raise InputError(f"`protocol` is '{name}'; pass {' or '.join(PROTOCOLS)}")
    return PROTOCOLS[name]
