"""Ignite handlers for training, validation and inference."""

from mglia_monai.handlers.batch_norm import BatchNormVarianceHandler
from mglia_monai.handlers.bundle_writer import BundleWriter
from mglia_monai.handlers.checkpoint import CheckpointHandler
from mglia_monai.handlers.dry_run import DryRunHandler
from mglia_monai.handlers.finite_values import FiniteValueHandler
from mglia_monai.handlers.mining import FalsePositiveMiner
from mglia_monai.handlers.overlays import OverlayImageHandler
from mglia_monai.handlers.progress import ProgressHandler
from mglia_monai.handlers.result_writer import ResultWriter
from mglia_monai.handlers.validation import DetectionMetric, PeriodicValidationHandler

__all__ = [
    "BatchNormVarianceHandler",
    "BundleWriter",
    "CheckpointHandler",
    "DetectionMetric",
    "DryRunHandler",
    "FalsePositiveMiner",
    "FiniteValueHandler",
    "OverlayImageHandler",
    "PeriodicValidationHandler",
    "ProgressHandler",
    "ResultWriter",
]
