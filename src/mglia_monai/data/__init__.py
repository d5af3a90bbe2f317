"""Dataset layouts, splits, input validation, the scan cache and PyTorch datasets."""

from mglia_monai.data.cache import ScanCache
from mglia_monai.data.datasets import PatchDataset, PatchIndexSampler, ScanDataset, create_validation_loader
from mglia_monai.data.inputs import list_inference_cases
from mglia_monai.data.label_rounds import split_label_cases
from mglia_monai.data.selection import split_dataset
from mglia_monai.data.validation import validate_split

__all__ = [
    "PatchDataset",
    "PatchIndexSampler",
    "ScanCache",
    "ScanDataset",
    "create_validation_loader",
    "list_inference_cases",
    "split_dataset",
    "split_label_cases",
    "validate_split",
]
