"""Loading, migrating, writing and exporting bundles, and access to the running config."""

from mglia_monai.bundles.adaptation import adapt_config
from mglia_monai.bundles.ensemble import EnsembleInferer, merge_metadata
from mglia_monai.bundles.invocation import check_invocation, prepare_workflow
from mglia_monai.bundles.metadata import read_metadata
from mglia_monai.bundles.weights import load_weights
from mglia_monai.bundles.workflow import get_bundle_root, get_running_config

__all__ = [
    "EnsembleInferer",
    "adapt_config",
    "check_invocation",
    "get_bundle_root",
    "get_running_config",
    "load_weights",
    "merge_metadata",
    "prepare_workflow",
    "read_metadata",
]
