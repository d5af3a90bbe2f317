"""Opening one bundle, or an ensemble of bundles, for inference."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.utils import ensure_tuple

from mglia_monai.bundles.configs import compute_settings_hash, get_threshold, read_config
from mglia_monai.bundles.quoting import quote_text
from mglia_monai.bundles.weights import find_weights_path
from mglia_monai.metrics.operating_point import OperatingPoint
from mglia_monai.utils.bundle_paths import find_bundle
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.hashes import compute_file_hash

type Bundles = str | Path | Sequence[str | Path] | None


def create_inference_parser(bundles: Bundles, **overrides: Any) -> ConfigParser:
    """Return a parser of the migrated inference config.

    Args:
        bundles: a bundle, several bundles whose probabilities are averaged, or None for the shipped bundle. An
            ensemble has the mean `threshold` and `min_volume_mm3` of its members, and does not depend on their order.
        overrides: values by config id; None is ignored. Text and paths are data, never expressions or references.

    Raises:
        InputError: if a bundle cannot be read, or if `threshold` is given and the bundle's postprocessing has none.
    """
    bundle_roots = [find_bundle(bundle) for bundle in ensure_tuple(bundles or None)]
    if len(bundle_roots) == 1:
        config = read_config(bundle_roots[0], "inference") | {"bundle_root": quote_text(bundle_roots[0])}
    else:
        config = _create_ensemble_config(bundle_roots)
    overrides = {name: quote_text(value) for name, value in overrides.items() if value is not None}
    if "threshold" in overrides and get_threshold(config | {"threshold": 0}) is None:
        raise InputError(
            f"Cannot apply threshold={overrides['threshold']}: the postprocessing of {bundle_roots[0]} does not "
            'reference "@threshold". Add that reference to its inference.json, or omit the threshold.'
        )
    parser = ConfigParser(config)
    parser.update(overrides)
    return parser


def _create_ensemble_config(bundle_roots: list[Path]) -> dict[str, Any]:
    configs = {root: read_config(root, "inference") for root in bundle_roots}
    # A canonical order, since the first member supplies the transforms, and floating-point sums depend on the order.
    ordered_roots = sorted(
        bundle_roots,
        key=lambda root: (compute_file_hash(find_weights_path(root)), compute_settings_hash(configs[root]), root),
    )
    config = dict(configs[ordered_roots[0]])
    for name in OperatingPoint._fields:
        values = [configs[root].get(name) for root in ordered_roots]
        if numbers := [value for value in values if isinstance(value, int | float)]:
            config[name] = statistics.mean(numbers)
    quoted_roots = quote_text(ordered_roots)
    config["bundle_root"] = quoted_roots[0]
    config["metadata"] = {"_target_": "mglia_monai.bundles.merge_metadata", "bundles": quoted_roots}
    config["inferer"] = {
        "_target_": "mglia_monai.bundles.EnsembleInferer",
        "first": config["inferer"],
        "bundles": quoted_roots[1:],
        "device": "@device",
        "exhaustive": "@exhaustive",
    }
    return config
