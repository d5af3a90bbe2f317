"""A bundle's `metadata.json`."""

import copy
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mglia_monai.bundles.quoting import map_text
from mglia_monai.bundles.weights import find_weights_path
from mglia_monai.utils.files import read_json, write_json
from mglia_monai.utils.hashes import compute_file_hash

METADATA_FILE = "configs/metadata.json"

PACKAGES_BY_VERSION_KEY = {"monai_version": "monai", "pytorch_version": "torch", "numpy_version": "numpy"}

REFERENCES = (
    "Hou et al., CTA image segmentation method for intracranial aneurysms based on MGLIA net. "
    "Scientific Reports 15, 10593 (2025), doi 10.1038/s41598-025-95143-2",
    "Bo et al., Patterns 2021, doi 10.1016/j.patter.2020.100197 (GLIA-Net, which MGLIA-Net builds on)",
)

_UNSTATED_AUTHORS = "Not stated (trained by a user of mglia-monai)"
_OUTPUT_CLASSES_BY_CHANNEL_COUNT = {1: ("aneurysm",), 2: ("background", "aneurysm"), 3: ("aneurysm", "artery", "vein")}
_VERSION_HASH_LENGTH = 8


def read_metadata(bundle_root: str | Path) -> dict[str, Any]:
    """Return the bundle's metadata. If the weights were replaced after it was written, `trained_on` says so."""
    metadata = map_text(read_json(Path(bundle_root) / METADATA_FILE), lambda text: text.removeprefix(" "))
    weights_sha256 = compute_file_hash(find_weights_path(bundle_root))
    if metadata.get("weights_sha256") != weights_sha256:
        metadata["weights_sha256"] = weights_sha256
        metadata["trained_on"] = "unknown data (the bundle's weights were replaced)"
    return metadata


def write_metadata(bundle_root: Path, metadata: dict[str, Any]) -> None:
    """Write the metadata so that none of its text is a directive: MONAI parses this file as part of the config."""

    def escape_directives(text: str) -> str:
        return re.sub(r"^(?=[$@%])|(?<=[@%])(?=#|::)", " ", text)

    write_json(bundle_root / METADATA_FILE, map_text(metadata, escape_directives))


def get_default_identity(weights_sha256: str) -> dict[str, str]:
    """Return the entries that distinguish a user's weights from every release of the shipped bundle."""
    return {"version": f"0.0.0+{weights_sha256[:_VERSION_HASH_LENGTH]}"} | describe_authors(_UNSTATED_AUTHORS)


def describe_authors(authors: str) -> dict[str, str]:
    """Return the `authors` and `copyright` entries for weights that `authors` trained."""
    return {"authors": authors, "copyright": f"Weights: {authors}. Code and configs: the mglia-monai authors."}


def get_package_versions() -> dict[str, str]:
    """Return the installed versions of the packages for which the model zoo's schema has keys."""
    return {key: version(package).split("+")[0] for key, package in PACKAGES_BY_VERSION_KEY.items()}


def get_output_channel_count(config: dict[str, Any]) -> int:
    """Return the number of output channels of the config's `network_def`."""
    count = config["network_def"].get("out_channels", 1)
    while isinstance(count, str) and count.startswith("@"):
        count = config.get(count[1:])
    return count if isinstance(count, int) else 1


def describe_network(template: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of the metadata `template` that describe the network's channels, updated for `config`."""
    data_format = copy.deepcopy(template["network_data_format"])
    if isinstance(windows_hu := config["windows_hu"], list | tuple):
        names = {str(index): f"{low} to {high} HU" for index, (low, high) in enumerate(windows_hu)}
        data_format["inputs"]["image"] |= {"num_channels": len(names), "channel_def": names}
    count = get_output_channel_count(config)
    classes = _OUTPUT_CLASSES_BY_CHANNEL_COUNT.get(count, ("aneurysm", *["unused"] * (count - 1)))
    # `channel_def` stays the values of the mask for any number of channels: MONAI Label takes its segments from it.
    data_format["outputs"]["pred"] |= {"num_channels": count, "logit_channels": list(classes)}
    return {"network_data_format": data_format, "pred_classes": f"One logit channel for each of: {', '.join(classes)}"}
