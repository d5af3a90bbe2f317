"""The paper's size classes of aneurysms, by maximum diameter."""

from bisect import bisect_left

from mglia_monai.geometry.lesions import Lesion

SIZE_CLASSES = ("small", "medium", "large")

_UPPER_BOUNDS_MM = (3, 7)


def classify_diameter(diameter_mm: float) -> str:
    """Return `small` up to 3 mm, `medium` up to 7 mm, and `large` above that."""
    return SIZE_CLASSES[bisect_left(_UPPER_BOUNDS_MM, diameter_mm)]


def classify_lesion(lesion: Lesion) -> str:
    """Return the size class of `lesion.max_diameter_mm`, rounded to the two decimals that are reported."""
    return classify_diameter(round(lesion.max_diameter_mm, 2))
