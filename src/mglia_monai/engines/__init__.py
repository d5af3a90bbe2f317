"""The trainer, the evaluator, the optimizer and the run directory."""

from mglia_monai.engines.batch_evaluator import BatchEvaluator
from mglia_monai.engines.batches import prepare_patch_batch, prepare_scan_batch
from mglia_monai.engines.optimizer import MuonAdamW
from mglia_monai.engines.run_directory import RunDirectory
from mglia_monai.engines.trainer import CUDAGraphTrainer

__all__ = [
    "BatchEvaluator",
    "CUDAGraphTrainer",
    "MuonAdamW",
    "RunDirectory",
    "prepare_patch_batch",
    "prepare_scan_batch",
]
