"""Classification of label classes by their names.

Names are matched against closed vocabularies. A name with any other word is ambiguous, since that word can change its
meaning: "aneurysm clip" is no aneurysm, and a segment named "AComA" usually is one.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from mglia_monai.records.label_classes import LabelClass
from mglia_monai.utils.errors import InputError


class _NameType(Enum):
    ANEURYSM = auto()
    ARTERY = auto()
    NAMED_ARTERY = auto()
    ABBREVIATED_ARTERY = auto()
    VEIN = auto()
    IGNORED = auto()
    OTHER_ANATOMY = auto()
    GENERIC = auto()
    UNKNOWN = auto()


_ANEURYSM_WORD = re.compile(r"an[eé]?[uv]r[iy]sm[a-z]*|(?<![a-z])(?:[ur]?ias?|sacs?)(?![a-z])|(?:颅内|脑)?动脉瘤")
_UNRUPTURED = re.compile(r"(?:non|not)[\W_]*ruptured")
_WORD = re.compile(r"(?<![a-z])[amp][1-4](?:[amp][1-4])?|3rd|[^\W\d_]+")
_GENERIC_WORD = re.compile(
    r"[a-z]|seg|segments?|segmentation|labels?|class|region|roi|voi|mask|tissue|lesions?|findings?|foreground|target"
    r"|object|annotation|gt|ground|truth|reference|manual|corrected|final|new|copy|reader|rater|mm|score|of|the|at|on"
    r"|left|right|lt|rt|3rd|third|morphologically|abnormal|altered|structure"
)
_ABBREVIATION = r"(?:[iemap]ca|ba|va|[ap]co[am]|[ap]comm?a?|sca|[ap]ica|acha|oa|(?:[amp][1-4])+)"
_LOCATION = (
    rf"(?:{_ABBREVIATION}|anterior|middle|posterior|superior|inferior|internal|external|common|cerebral|cerebellar"
    r"|communicating|carotid|basilar|vertebral|ophthalmic|choroidal|pericallosal|(?:supra|infra|para)?clinoid"
    r"|cavernous|intracranial|distal|proximal)"
)
_ANEURYSM_QUALIFIER = (
    rf"(?:{_LOCATION}|artery|arterial|tip|apex|terminus|bifurcation|siphon|sidewall|circulation|brain|(?:un)?ruptured"
    r"|saccular|fusiform|berry|blister|dissecting|giant|large|medium|small|incidental|first|second|dome|lumen)"
)
_ARTERY = r"arter(?:y|ies)"
_VESSEL = r"(?:(?:blood |cerebral )?vessels?|vasculature|vascular)"

# The first pattern that matches the whole name applies.
_NAME_PATTERNS = {
    _NameType.GENERIC: "",
    _NameType.ANEURYSM: rf"(?:{_ANEURYSM_QUALIFIER} )*aneurysm(?: (?:aneurysm|{_ANEURYSM_QUALIFIER}))*",
    _NameType.IGNORED: r"ignored?",
    _NameType.ARTERY: rf"(?:aneurysm )?parent {_ARTERY}(?: aneurysm)?|(?:(?:cerebral |intracranial )?{_ARTERY} ?)+",
    _NameType.NAMED_ARTERY: rf"(?:{_LOCATION} )+{_ARTERY}",
    _NameType.ABBREVIATED_ARTERY: (
        rf"{_ABBREVIATION}(?: {_ABBREVIATION})*|basilar|(?:internal |external |common )?carotid"
    ),
    _NameType.VEIN: (
        rf"(?:(?:{_LOCATION}|basal|cortical|jugular) )*veins?(?: galen| rosenthal| vein)?|vog|sts|sss|icvs?|bvr"
        r"|(?:(?:superior|inferior|sagittal|straight|transverse|sigmoid|cavernous|petrosal|venous|dural) )+sinus(?:es)?"
    ),
    _NameType.OTHER_ANATOMY: (
        rf"(?:no|non|not|without) aneurysm|(?:aneurysm )?parent {_VESSEL}(?: aneurysm)?"
        rf"|(?:(?:background|bones?|skull|brain|air|{_VESSEL}) ?)+"
    ),
}
_LABEL_CLASSES = {
    _NameType.ANEURYSM: LabelClass.ANEURYSM,
    _NameType.ARTERY: LabelClass.ARTERY,
    _NameType.NAMED_ARTERY: LabelClass.ARTERY,
    _NameType.ABBREVIATED_ARTERY: LabelClass.ARTERY,
    _NameType.VEIN: LabelClass.VEIN,
    _NameType.IGNORED: LabelClass.IGNORED,
}


def is_aneurysm_name(name: str) -> bool:
    """Return whether the class `name` unambiguously means an aneurysm."""
    return _classify_name(name) is _NameType.ANEURYSM


def is_generic_name(name: str) -> bool:
    """Return whether `name` says nothing about its class, such as "" or "Segment_1"."""
    return _classify_name(name) is _NameType.GENERIC


def classify_names(
    names: Mapping[int, str], option: str, aneurysm_values: Sequence[int] | None = None, is_dataset: bool = False
) -> dict[int, LabelClass]:
    """Return the class of each label value.

    Args:
        names: the name of each nonzero value; empty for an unnamed value.
        option: the option with which the user gives `aneurysm_values`, for the error message.
        aneurysm_values: the values that mean aneurysm, whatever their names. By default the names determine them, and
            a single value with a generic name means aneurysm.
        is_dataset: whether `names` describes a whole dataset. There, several abbreviations such as "ICA" are vessel
            classes; in a single file they may be aneurysms that are named after their locations.

    Raises:
        InputError: if `aneurysm_values` is None and any name is ambiguous.
    """
    name_types = {value: _classify_name(name) for value, name in names.items()}
    classes = {value: _LABEL_CLASSES.get(name_type, LabelClass.BACKGROUND) for value, name_type in name_types.items()}
    if aneurysm_values is not None:
        deselected = {value: LabelClass.BACKGROUND for value in classes if classes[value] is LabelClass.ANEURYSM}
        return classes | deselected | dict.fromkeys(aneurysm_values, LabelClass.ANEURYSM)

    types = list(name_types.values())
    if types == [_NameType.GENERIC]:
        return dict.fromkeys(names, LabelClass.ANEURYSM)
    ambiguous_types = {_NameType.GENERIC, _NameType.UNKNOWN}
    artery_types = {_NameType.NAMED_ARTERY, _NameType.ABBREVIATED_ARTERY}
    if _NameType.ANEURYSM not in types and _NameType.VEIN not in types:
        ambiguous_types |= artery_types
    elif not is_dataset or sum(name_type in artery_types for name_type in types) < 2:
        ambiguous_types.add(_NameType.ABBREVIATED_ARTERY)
    if ambiguous_types.intersection(types):
        listing = ", ".join(f"{value} ({name})" if name else str(value) for value, name in names.items())
        ambiguous = ", ".join(str(value) for value in names if name_types[value] in ambiguous_types)
        raise InputError(
            f"it has the label values {listing}, and the class of {ambiguous} is ambiguous; "
            f"select the aneurysm values with {option}"
        )
    return classes


def _classify_name(name: str) -> _NameType:
    text = _UNRUPTURED.sub("unruptured", unicodedata.normalize("NFKC", name).lower())
    words = _WORD.findall(_ANEURYSM_WORD.sub(" aneurysm ", text))
    text = " ".join(word for word in words if not _GENERIC_WORD.fullmatch(word))
    matches = (name_type for name_type, pattern in _NAME_PATTERNS.items() if re.fullmatch(pattern, text))
    return next(matches, _NameType.UNKNOWN)
