"""The license files of a bundle: the code's license, and the terms that the weights inherit from their data."""

import re
from pathlib import Path

from mglia_monai.utils.files import write_text

DATA_TERMS_FILE = "docs/data_license.txt"

SYNTHETIC_DATA_TERMS = "The training scans were simulated, and add no terms to the licence."
"""Stored bundles contain this sentence, by which their weights are recognized as unrestricted."""

_CODE_LICENSE_FILE = "docs/code_license.txt"
_APACHE_TITLE = "Apache License"


def read_data_terms(bundle_root: Path) -> str:
    """Return the terms of the bundle's training data; empty if it states none."""
    path = bundle_root / DATA_TERMS_FILE
    return path.read_text(encoding="utf-8").strip() if path.is_file() else ""


def write_licenses(bundle_root: Path, template_root: Path, data_terms: str) -> None:
    """Write `data_terms`, and the code's license from the bundle at `template_root`."""
    write_text(bundle_root / DATA_TERMS_FILE, data_terms + "\n")
    path = template_root / _CODE_LICENSE_FILE
    code_license = (path if path.is_file() else template_root / "LICENSE").read_text(encoding="utf-8")
    write_text(bundle_root / "LICENSE", code_license)
    separate_weights_license(bundle_root)


def separate_weights_license(bundle_root: Path) -> None:
    """Move the Apache text out of `LICENSE` if the data's terms restrict the weights.

    MONAI's `push_to_hf_hub` labels the complete repository `apache-2.0` if `LICENSE` contains that text. For the same
    reason the new `LICENSE` refers to the data's terms and does not include them.
    """
    data_terms = read_data_terms(bundle_root)
    if data_terms == SYNTHETIC_DATA_TERMS or not has_apache_license(bundle_root):
        return
    write_text(bundle_root / _CODE_LICENSE_FILE, (bundle_root / "LICENSE").read_text(encoding="utf-8"))
    is_non_commercial = re.search(r"non-?\s?commercial|\bBY-NC\b", data_terms, re.IGNORECASE)
    scope = "are for non-commercial use only, under" if is_non_commercial else "are subject to"
    write_text(
        bundle_root / "LICENSE",
        f"The weights in models/ {scope} the terms in {DATA_TERMS_FILE}.\n"
        "Those terms also apply to weights that are fine-tuned from them.\n\n"
        f"The license in {_CODE_LICENSE_FILE} covers only the configs and the Python code.\n",
    )


def has_apache_license(bundle_root: Path) -> bool:
    """Return whether the bundle's `LICENSE` contains the Apache text."""
    return _APACHE_TITLE in (bundle_root / "LICENSE").read_text(encoding="utf-8")
