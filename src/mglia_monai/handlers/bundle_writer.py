"""Writing the best weights of a run as a complete bundle."""

import logging
from dataclasses import replace
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import Evaluator
from torch import nn

from mglia_monai.bundles.metadata import get_output_channel_count
from mglia_monai.bundles.provenance import TrainingHistory, describe_origins
from mglia_monai.bundles.weights import load_weights
from mglia_monai.bundles.writing import WEIGHTS_DEPENDENT_FILES, replace_weights, write_bundle
from mglia_monai.data.datasets import PatchDataset
from mglia_monai.engines.run_directory import RunDirectory
from mglia_monai.handlers.validation import get_scalar_metrics
from mglia_monai.metrics.operating_point import OperatingPoint
from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.runtime import distributed
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_csv

COMPARISON_FILE = "validation.csv"

logger = logging.getLogger(__name__)


class BundleWriter:
    """Writes the run's `bundle` at each best validation, or after every epoch if there are no validation scans.

    A run with a parent bundle starts from its weights, and inherits their history and terms. Those weights are
    validated first, as epoch 0, and remain the result unless an epoch scores better. A round of MONAI Label ends by
    replacing the parent's weights, if an epoch did.

    Args:
        run: the run's directory.
        network: the unwrapped network.
        dataset: the training dataset.
        validator: the validation evaluator, whose handler must precede this one.
        trained_on: a description of the training data, to follow "Trained on" in every result.
        terms: the terms of that data.
        validate_initial_weights: whether the parent's weights compete with the trained ones.

    Raises:
        InputError: if they do, and the dataset is too small for the validation set that `val_fraction` requests.
    """

    def __init__(
        self,
        run: RunDirectory,
        network: nn.Module,
        dataset: PatchDataset,
        validator: Evaluator,
        trained_on: str | None = None,
        terms: str | None = None,
        validate_initial_weights: bool = True,
    ) -> None:
        self.run = run
        self.network = network
        self.validator = validator
        self.validate_initial_weights = validate_initial_weights
        training_fingerprints = _collect_fingerprints(dataset)
        validated_fingerprints = _collect_fingerprints(validator.data_loader.dataset)  # type: ignore[union-attr]
        needs_validation = validate_initial_weights and run.parent_bundle is not None and not run.is_resumed
        if needs_validation and run.config.get("val_fraction") and not validated_fingerprints:
            raise InputError(
                "Fine-tuning needs a validation scan to detect worse weights, but the dataset has only one patient. "
                "Add a patient, or pass `--val_fraction 0` to keep the last weights without validation."
            )
        held_out_fingerprints = validated_fingerprints - training_fingerprints
        self._has_held_out_scans = bool(held_out_fingerprints)
        default_trained_on, default_terms = describe_origins(dataset.data)
        self._history = TrainingHistory(
            trained_on or default_trained_on,
            terms or default_terms,
            training_fingerprints,
            held_out_fingerprints,
            dataset.has_vessel_labels and get_output_channel_count(run.config) > OutputChannel.VEIN,
        )
        self._initial_history: TrainingHistory | None = None
        if run.parent_bundle is not None:
            parent = TrainingHistory.from_bundle(run.parent_bundle)
            if parent.training_fingerprints == training_fingerprints:
                self._history = replace(self._history, data_terms=terms or "")  # The parent's terms cover these scans.
            validation_fingerprints = parent.validation_fingerprints | self._history.validation_fingerprints
            self._initial_history = replace(parent, validation_fingerprints=validation_fingerprints)
            self._history = parent.append_training(self._history)
        self._best: dict[str, Any] | None = None  # As `_record_best` creates it.
        self._metrics_by_epoch: dict[int, dict[str, float]] = {}
        run.stateful_handlers["bundle_writer"] = self

    def attach(self, engine: Engine) -> None:
        if self.run.parent_bundle is not None and not self.run.is_resumed:
            engine.add_event_handler(Events.STARTED, self._load_initial_weights, self.run.parent_bundle)
        if distributed.is_rank_zero():
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._write_if_best)
            engine.add_event_handler(Events.COMPLETED, self._finish_run)

    def state_dict(self) -> dict[str, Any]:
        """Return the best weights and the validation history, so that a deleted bundle can be written again."""
        return {"best": self._best, "metrics_by_epoch": self._metrics_by_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._best = state["best"]
        self._metrics_by_epoch = state["metrics_by_epoch"]

    def _load_initial_weights(self, engine: Any, parent_root: str) -> None:
        load_weights(self.network, parent_root, engine.state.device)
        if not self.validate_initial_weights:
            return
        if not self.validator.state.epoch_length:
            logger.warning("There are no validation scans, so the last weights are kept even if they are worse.")
            return
        logger.info("Validating the initial weights.")
        # MONAI's evaluator would continue from epoch 0 to epoch 1, and so segment every scan twice.
        with self.validator.add_event_handler(Events.EPOCH_COMPLETED, self.validator.terminate):
            self.validator.run(0)
        self._metrics_by_epoch[0] = get_scalar_metrics(self.validator)
        if distributed.is_rank_zero() and self._initial_history is not None:
            self._record_best(0, self._initial_history)

    def _write_if_best(self, engine: Engine) -> None:
        epoch = engine.state.epoch
        validation = self.validator.state
        if validation.epoch == epoch:
            self._metrics_by_epoch[epoch] = get_scalar_metrics(self.validator)
        if validation.epoch_length:
            # Among trained weights the later epoch wins a tie, but the initial weights must be beaten.
            initial_score = self._metrics_by_epoch.get(0, {}).get(validation.key_metric_name)
            if validation.best_metric_epoch != epoch or validation.best_metric == initial_score:
                return
        self._record_best(epoch, self._get_history(engine))

    def _get_history(self, engine: Engine) -> TrainingHistory:
        return replace(self._history, step_count=self._history.step_count + engine.state.iteration)

    def _record_best(self, epoch: int, history: TrainingHistory) -> None:
        # A round without validation scans compares on its training scans, whose metrics select no threshold.
        metrics = self._metrics_by_epoch.get(epoch, {}) if self._has_held_out_scans else {}
        self._best = {
            "epoch": epoch,
            "weights": {name: tensor.to("cpu", copy=True) for name, tensor in self.network.state_dict().items()},
            "metadata": history.to_metadata() | {"eval_metrics": metrics},
            "data_terms": history.data_terms,
        }
        self._write_bundle(self._best)

    def _write_bundle(self, best: dict[str, Any]) -> None:
        metrics = best["metadata"]["eval_metrics"]
        point = {name: metrics[f"val_{name}"] for name in OperatingPoint._fields if f"val_{name}" in metrics}
        config = self.run.config | point
        root = self.run.output_bundle
        write_bundle(root, self.run.bundle_root, config, best["weights"], best["metadata"], best["data_terms"])

    def _finish_run(self, engine: Engine) -> None:
        root = self.run.output_bundle
        if not all((root / name).is_file() for name in (*WEIGHTS_DEPENDENT_FILES, "configs/train.json")):
            if self._best is None:
                logger.warning(
                    "%s is missing, and the checkpoint has only the last epoch's weights. Writing those.", root
                )
                self._record_best(engine.state.epoch, self._get_history(engine))
            else:
                logger.info("%s is missing, so it is written again from the checkpoint.", root)
                self._write_bundle(self._best)
        self._report_comparison()
        if self.run.is_label_round:
            if self._best is not None and self._best["epoch"] > 0:
                replace_weights(self.run.bundle_root, root, self.run.path / "before")
            root = self.run.bundle_root
        logger.info("The bundle is in %s.", root)

    def _report_comparison(self) -> None:
        """Log and write the validation metrics of the initial weights beside those of the trained weights."""
        if 0 not in self._metrics_by_epoch or self._best is None:
            return
        trained_epoch = self._best["epoch"] or max(self._metrics_by_epoch)
        initial = self._metrics_by_epoch[0]
        trained = self._metrics_by_epoch[trained_epoch]
        rows = [
            {"metric": name, "initial": initial.get(name), "trained": trained.get(name)} for name in initial | trained
        ]
        write_csv(self.run.path / COMPARISON_FILE, ("metric", "initial", "trained"), rows)
        scan_role = "validation" if self._has_held_out_scans else "training"
        lines = [f"{f'On the {scan_role} scans':<36}{'initial':>10}{f'epoch {trained_epoch}':>12}"]
        for name in initial | trained:
            lines.append(f"{name:<36}{_format_value(initial.get(name)):>10}{_format_value(trained.get(name)):>12}")
        if self._best["epoch"]:
            lines.append(f"Epoch {trained_epoch} beat the initial weights, so the bundle has its weights.")
        else:
            lines.append("No epoch beat the initial weights, so the bundle keeps them.")
        logger.info("\n".join(lines))


def _collect_fingerprints(dataset: Any) -> frozenset[str]:
    return frozenset(entry.statistics.fingerprint for entry in dataset.entries)


def _format_value(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
