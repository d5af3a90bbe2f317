"""One module per user task."""

from mglia_monai.apps.evaluate import segment_and_evaluate

__all__ = ["segment_and_evaluate"]
