"""Timing of the steps of a real `run training`, with or without this package's optimizations."""

import contextlib
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from ignite.engine import Events
from monai.bundle import ConfigWorkflow

from mglia_monai.utils.bundle_paths import get_shipped_bundle

QUICK_SETTINGS = {"batch_size": 2, "sampler#size": [16, 16, 16], "num_workers": 0}

_STOCK_REPLACEMENTS = {
    "networks.blocks.InvertedResidual._is_fusable": lambda *_: False,
    "networks.blocks.InvertedResidual._forward_dense": lambda block, x: block.body(x) + block.shortcut(x),
    "networks.mglia_net._to_channels_last": lambda x: x,
    "runtime.configure_allocator": lambda: None,
}


class TrainingTiming(NamedTuple):
    """Means over the steps after the warm-up, and the time from parsing the config to requesting the first batch."""

    step_seconds: float
    data_wait_fraction: float
    voxels_per_second: float
    startup_seconds: float


def time_training(settings: dict[str, Any], is_stock: bool, warm_up_steps: int, timed_steps: int) -> TrainingTiming:
    """Train for one epoch in this process.

    Args:
        settings: overrides for `train.yaml`.
        is_stock: use MONAI's `SupervisedTrainer`, and PyTorch's layers, memory format and allocator.
        warm_up_steps: the initial steps, which are not timed.
        timed_steps: the steps after those.
    """
    settings = settings | {"max_epochs": 1, "steps_per_epoch": warm_up_steps + timed_steps, "val_fraction": 0}
    events = (Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_COMPLETED)
    event_times: dict[Events, list[float]] = {event: [] for event in events}
    with contextlib.ExitStack() as stack:
        if is_stock:
            settings["train#trainer#_target_"] = "monai.engines.SupervisedTrainer"
            for target, replacement in _STOCK_REPLACEMENTS.items():
                stack.enter_context(mock.patch(f"mglia_monai.{target}", replacement))
        start_time = time.perf_counter()
        config_path = get_shipped_bundle() / "configs" / "train.yaml"
        workflow = ConfigWorkflow(str(config_path), workflow_type="train", **settings)
        workflow.initialize()
        trainer = workflow.trainer
        if is_stock:
            # The CUDA graph step selects its cuDNN algorithms by benchmark, so the baseline does too.
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=False))
            for parameter in trainer.network.parameters():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        for event, times in event_times.items():
            trainer.add_event_handler(event, lambda _, times: times.append(time.perf_counter()), times)
        trainer.run()
    timed_slice = slice(warm_up_steps, warm_up_steps + timed_steps)
    request_times, receive_times, end_times = (np.array(times[timed_slice]) for times in event_times.values())
    step_seconds = float(end_times[-1] - request_times[0]) / timed_steps
    batch_voxel_count = workflow.parser["batch_size"] * np.prod(workflow.parser["sampler#size"])
    return TrainingTiming(
        step_seconds=step_seconds,
        data_wait_fraction=float((receive_times - request_times).mean() / step_seconds),
        voxels_per_second=float(batch_voxel_count / step_seconds),
        startup_seconds=event_times[Events.GET_BATCH_STARTED][0] - start_time,
    )
