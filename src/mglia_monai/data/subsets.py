"""Subset names and their alternative spellings."""

import difflib

from mglia_monai.io.tables import compact_name
from mglia_monai.utils.errors import InputError

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"

_SPELLINGS = {
    **dict.fromkeys(("train", "training", "tr"), TRAIN),
    **dict.fromkeys(("validation", "validate", "val", "valid", "eval"), VALIDATION),
    "test": TEST,
}
_PLACEHOLDERS = ("", "na", "nan", "none", "null")
_MIN_MISSPELLING_SIMILARITY = 0.8


def normalize_subset_name(text: str) -> str:
    """Return `TRAIN`, `VALIDATION` or `TEST` for a spelling of them, and otherwise `text` in lower case."""
    return _SPELLINGS.get(compact_name(text).removesuffix("set"), text.lower())


def parse_subset_name(text: str) -> str:
    """Return the normalized subset name of a table's cell.

    Raises:
        InputError: if `text` is a placeholder or resembles a training or validation name. It would otherwise
            become a test subset.
    """
    name = normalize_subset_name(text)
    if not is_test_subset(name):
        return name
    key = compact_name(text)
    if key in _PLACEHOLDERS:
        raise InputError(f"the subset {text!r} is a placeholder; use {TRAIN}, {VALIDATION} or a test subset's name")
    spellings = [spelling for spelling in (TRAIN, "training", VALIDATION) if spelling[0] == key[0]]
    matches = difflib.get_close_matches(key, spellings, cutoff=_MIN_MISSPELLING_SIMILARITY)
    if matches or key.startswith(TRAIN):
        raise InputError(
            f"the subset {text!r} resembles {[*matches, TRAIN][0]!r}; "
            "correct it, or give this test subset a distinct name"
        )
    return name


def is_test_subset(name: str) -> bool:
    """Return whether the normalized subset `name` is neither `TRAIN` nor `VALIDATION`."""
    return name not in (TRAIN, VALIDATION)
