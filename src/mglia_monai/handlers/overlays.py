"""Validation slices with label and prediction contours, for TensorBoard."""

import numpy as np
from ignite.engine import Engine, Events
from PIL import ImageOps
from torch.utils.tensorboard import SummaryWriter

from mglia_monai.geometry.volume import Volume
from mglia_monai.handlers.validation import get_comparison
from mglia_monai.reports.reformat import render_overlay

_SIZE_PIXELS = 192
_PIXEL_MM = 0.16
_MAX_FALSE_POSITIVES = 2


class OverlayImageHandler:
    """Logs three orthogonal slices through each labeled lesion and through the two largest false positives.

    The label's contour is green, the prediction's is red, and coincident contours are yellow.

    Args:
        summary_writer: receives one image for each scan.
        scans: how many of the first validation scans are logged.
    """

    def __init__(self, summary_writer: SummaryWriter, scans: int = 8) -> None:
        self.summary_writer = summary_writer
        self.scan_count = scans

    def attach(self, engine: Engine) -> None:
        """Attach the handler to an evaluator."""
        engine.add_event_handler(Events.ITERATION_COMPLETED(before=self.scan_count + 1), self)

    def __call__(self, engine: Engine) -> None:
        output: dict = engine.state.output  # type: ignore[assignment]
        comparison = get_comparison(output)
        false_positives = [comparison.predictions[index] for index in comparison.false_positives]
        false_positives.sort(key=lambda lesion: lesion.volume_mm3, reverse=True)
        scan, label, prediction = (Volume.from_tensor(output[key]) for key in ("image", "label", "pred"))
        rows = [
            ImageOps.expand(
                render_overlay(scan, label, prediction, lesion.center_mm, _SIZE_PIXELS, _PIXEL_MM), 1, "white"
            )
            for lesion in comparison.ground_truth + false_positives[:_MAX_FALSE_POSITIVES]
        ]
        if rows:
            tag = f"green_label_red_prediction/{engine.state.batch['case']}"  # type: ignore[index]
            self.summary_writer.add_image(
                tag, np.concatenate(list(map(np.asarray, rows))), engine.state.epoch, dataformats="HWC"
            )
