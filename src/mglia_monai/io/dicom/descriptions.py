"""Classification of a series by its `SeriesDescription` and `ImageType`, into a fixed vocabulary."""

import functools
import re
from collections.abc import Sequence
from enum import StrEnum


class Keyword(StrEnum):
    """What a description says about its series. Unlike the description, the values are safe to write."""

    ARTERIAL = "arterial"
    UNENHANCED = "non-contrast"
    OTHER_PHASE = "venous, delayed or dynamic"
    PROJECTION = "projection"
    SUBTRACTION = "subtraction"
    BONE = "bone"
    SOFT_KERNEL = "soft kernel"
    SHARP_KERNEL = "sharp kernel"
    HEAD = "head"
    NECK = "neck"


def _compile_words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])")


_PROJECTION = r"m(?:in)?ips?|maximum|minimum|projections?|vrt?|ssd|cpr|curved"
_SUBTRACTION = r"sub|subtr[a-z]*|dsa|bone ?remov[a-z]*|bone ?free"
_PATTERNS = {
    Keyword.ARTERIAL: _compile_words(r"cta|\w*angio\w*|art|arteri\w*|cow|carotid\w*"),
    Keyword.UNENHANCED: _compile_words(
        r"non[- ]?(?:con|enh)\w*|unenhanced|n[ce]ct|nc|wo|w/o|without|pre|precon\w*|nativ\w*|plain|mask|vnc|c-(?!\w)"
    ),
    Keyword.OTHER_PHASE: _compile_words(
        r"ctv|ven|veno\w*|venös\w*|delay\w*|late|ctp|perf\w*|monitor\w*|locator|tracker|test ?bolus"
    ),
    Keyword.PROJECTION: _compile_words(_PROJECTION),
    Keyword.SUBTRACTION: _compile_words(_SUBTRACTION),
    Keyword.BONE: _compile_words(r"bone|knochen"),
    Keyword.SOFT_KERNEL: _compile_words(r"soft|smooth|std|standard"),
    Keyword.SHARP_KERNEL: _compile_words(r"sharp|edge|detail"),
    Keyword.HEAD: _compile_words(r"head|brain|skull|cerebr\w*|cranial|kopf|schädel"),
    Keyword.NECK: _compile_words(r"neck|hals|cervical"),
}

# Phrases that contain a keyword, but do not say that the series is of that type.
_REFORMAT = rf"(?:{_PROJECTION}|{_SUBTRACTION}|mpr|3d)"
_REFORMAT_LIST = rf"{_REFORMAT}(?:(?:[ ,/&+]|and|or|und)+{_REFORMAT})*"
_NEUTRAL_PHRASES = _compile_words(
    r"sub[- ]?(?:mm|milli\w*|\d[\d.,]* ?mm)"
    rf"|(?:for|to|für|zur|pour|para|no|non|not|un|without|w/o|pre|before)[- ]*{_REFORMAT_LIST}"
    rf"|{_REFORMAT_LIST}[- ]*(?:source|src|input|base|basis)"
    r"|pre[- ]?(?:op\w*|surg\w*|treat\w*|coil\w*|clip\w*|embol\w*|stent\w*|interv\w*|proc\w*)"
    r"|(?:w|with)(?:[ /&+-]|and)+(?:wo|w/o|without)|(?:wo|w/o|without)(?:[ /&+-]|and)+(?:w|with)"
    r"|pre(?:[ /&+-]|and)+post"
)


@functools.lru_cache(maxsize=256)
def classify_description(description: str) -> tuple[Keyword, ...]:
    """Return the keywords that a `SeriesDescription` implies.

    >>> [str(keyword) for keyword in classify_description("CTA_Head pre-op (for MIP and VRT)")]
    ['arterial', 'head']
    """
    text = _NEUTRAL_PHRASES.sub(" ", description.lower().replace("_", " "))
    return tuple(keyword for keyword, pattern in _PATTERNS.items() if pattern.search(text))


def classify_image_type(image_type: Sequence[str]) -> tuple[Keyword, ...]:
    """Return `PROJECTION` and `SUBTRACTION` if the values of `ImageType` imply them."""
    text = " ".join(image_type).lower()
    return tuple(keyword for keyword in (Keyword.PROJECTION, Keyword.SUBTRACTION) if _PATTERNS[keyword].search(text))
