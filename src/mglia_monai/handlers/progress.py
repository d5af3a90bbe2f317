"""Progress reporting for training."""

import logging
import statistics
import time
from datetime import timedelta
from typing import Any

from ignite.engine import Engine, Events
from tqdm import tqdm

from mglia_monai.handlers.validation import get_scalar_metrics

logger = logging.getLogger(__name__)


class ProgressHandler:
    """Shows a progress bar for the complete run, and logs the loss, the time left and validation for each epoch.

    Args:
        validator: the validation evaluator, whose handler must precede this one.
    """

    def __init__(self, validator: Engine) -> None:
        self.validator = validator
        self._losses: list[float] = []
        self._bar: Any = None
        self._first_step = 0
        self._start_time_s = 0.0

    def attach(self, engine: Engine) -> None:
        # At the first epoch, since a resumed run restores its step after this handler's `STARTED` event.
        engine.add_event_handler(Events.EPOCH_STARTED, self._open_bar)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)
        engine.add_event_handler(Events.COMPLETED, self._close_bar)

    def _open_bar(self, engine: Any) -> None:
        if self._bar is None:
            self._first_step = engine.state.iteration
            self._start_time_s = time.monotonic()
            step_count = engine.state.max_epochs * engine.state.epoch_length
            self._bar = tqdm(
                desc="Training", total=step_count, initial=self._first_step, unit="step", smoothing=0, disable=None
            )

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _record_step(self, engine: Any) -> None:
        self._losses.append(engine.state.output["loss"].item())
        self._bar.set_postfix(loss=f"{self._losses[-1]:.3f}", refresh=False)
        self._bar.update()

    def _log_epoch(self, engine: Any) -> None:
        state = engine.state
        step_duration_s = (time.monotonic() - self._start_time_s) / (state.iteration - self._first_step)
        time_left = timedelta(
            seconds=round(step_duration_s * (state.max_epochs * state.epoch_length - state.iteration))
        )
        line = f"Epoch {state.epoch}/{state.max_epochs}: loss {statistics.fmean(self._losses):.3f}, {time_left} left."
        if self.validator.state.epoch == state.epoch:
            line += f" Validation: {_format_metrics(get_scalar_metrics(self.validator))}."
        with tqdm.external_write_mode():
            logger.info(line)
        self._losses.clear()


def _format_metrics(metrics: dict[str, float]) -> str:
    if "val_lesions" not in metrics:
        return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    parts = [
        f"found {metrics['val_lesions_found']:.0f} of {metrics['val_lesions']:.0f}",
        f"{metrics['val_false_positives_per_scan']:.2f} false positives per scan",
    ]
    if "val_dice" in metrics:
        parts.append(f"Dice {metrics['val_dice']:.2f}")
    if "val_threshold" in metrics:
        parts.append(f"at threshold {metrics['val_threshold']:g}")
    return ", ".join(parts)
