"""Saving and resuming a training run."""

import logging
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Evaluator, SupervisedTrainer
from monai.optimizers import WarmupCosineSchedule

from mglia_monai.bundles.weights import list_non_finite_tensors, read_tensor_file
from mglia_monai.data.datasets import PatchDataset, PatchIndexSampler
from mglia_monai.engines.run_directory import RunDirectory
from mglia_monai.runtime import distributed
from mglia_monai.utils.errors import InputError, summarize_error
from mglia_monai.utils.files import replace_atomically

_ADVICE = "Restore it from a backup, or delete it to train again from the first epoch."

logger = logging.getLogger(__name__)


class CheckpointHandler:
    """Saves the run's complete state after each epoch, and restores it at the start. It must be the last handler.

    Random state is not saved: patches are seeded by their index, and dropout is seeded here by the step.

    Args:
        run: the run's directory.
        dataset: the training dataset, which holds the hard negatives.
        validator: the validation evaluator, which holds the best metric.
        components: objects with a `state_dict`, by their key in the checkpoint: `network`, the optimizer and the
            learning rate scheduler.

    Raises:
        InputError: if the directory holds a run on other scans or labels.
    """

    def __init__(
        self, run: RunDirectory, dataset: PatchDataset, validator: Evaluator, components: dict[str, Any]
    ) -> None:
        self.run = run
        self.dataset = dataset
        self.validator = validator
        self.components = components
        datasets: dict[str, Any] = {"training": dataset, "validation": validator.data_loader.dataset}  # type: ignore[union-attr]
        run.reserve({role: [entry.key for entry in scans.entries] for role, scans in datasets.items()})

    def attach(self, engine: SupervisedTrainer) -> None:
        if self.run.is_resumed:
            engine.add_event_handler(Events.STARTED, self._restore_state)
        engine.add_event_handler(Events.ITERATION_STARTED, self._seed_step)
        if distributed.is_rank_zero():
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save_state)
        engine.add_event_handler(Events.COMPLETED, self.run.release_lock)

    def _get_stateful_objects(self, engine: SupervisedTrainer) -> dict[str, Any]:
        return self.components | self.run.stateful_handlers | ({"scaler": engine.scaler} if engine.scaler else {})

    def _seed_step(self, engine: SupervisedTrainer) -> None:
        entropy = [self.dataset.seed, engine.state.iteration, distributed.get_rank()]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _save_state(self, engine: SupervisedTrainer) -> None:
        state = {name: component.state_dict() for name, component in self._get_stateful_objects(engine).items()}
        state["epoch"] = engine.state.epoch
        state["mined"] = [(scan_index, point_mm.tolist()) for scan_index, point_mm in self.dataset.hard_negatives]
        state["best"] = (float(self.validator.state.best_metric), self.validator.state.best_metric_epoch)
        with replace_atomically(self.run.checkpoint_path, durable=True) as temporary_path:
            torch.save(state, temporary_path)

    def _restore_state(self, engine: SupervisedTrainer) -> None:
        path = self.run.checkpoint_path
        state = read_tensor_file(path, _ADVICE)
        try:
            self._load_state(engine, state)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{path} is not a checkpoint of this run: {summarize_error(error)}. {_ADVICE}") from error
        if names := list_non_finite_tensors(state["network"]):
            raise InputError(f"{path} has NaN or infinite values in {names[0]}. {_ADVICE}")
        logger.info("%d of this run's %d epochs are done already.", state["epoch"], engine.state.max_epochs)

    def _load_state(self, engine: SupervisedTrainer, state: dict[str, Any]) -> None:
        schedules = {item: item.t_total for item in self.components.values() if isinstance(item, WarmupCosineSchedule)}
        for name, component in self._get_stateful_objects(engine).items():
            # A run that began on the CPU has no scaler, and one from an earlier release has no handler states.
            if name in state or name in self.components:
                component.load_state_dict(state[name])
        for schedule, step_count in schedules.items():
            if schedule.t_total != step_count:  # An extended run continues at the current step of the longer schedule.
                schedule.t_total = step_count
                for group, rate in zip(schedule.optimizer.param_groups, schedule.base_lrs, strict=True):
                    group["lr"] = rate * schedule.lr_lambda(schedule.last_epoch)
        engine.state.epoch = state["epoch"]
        engine.state.iteration = state["epoch"] * engine.state.epoch_length
        sampler: PatchIndexSampler = engine.data_loader.sampler  # type: ignore[union-attr, assignment]
        sampler.sampled_count = state["epoch"] * len(sampler)
        self.dataset.hard_negatives = [(scan_index, np.array(point_mm)) for scan_index, point_mm in state["mined"]]
        self.validator.state.best_metric, self.validator.state.best_metric_epoch = state["best"]
