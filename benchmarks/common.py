"""Synthetic scans, timers and table output for the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.simulation.scan import DISTRACTORS, simulate_scan

HEAD_SHAPE = (512, 512, 330)
HEAD_AND_NECK_SHAPE = (512, 512, 1310)
QUICK_SHAPE = (112, 112, 80)
QUICK_HELP = "only check that the benchmark runs, on tiny inputs whose timings are meaningless"

_SEED = 7001
_LPS_STEPS_MM = (-0.47, -0.47, 0.5)
_MAX_FIELD_OF_VIEW_MM = (190, 220, 400)
_NOISE_HU = 6
_MIN_HU = -1024
_SLAB_SLICES = 32

# On Linux a child's peak memory starts at its parent's, so a small intermediate process launches the command.
_PEAK_MEMORY_SCRIPT = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status != 0)
"""


class ProcessMeasurement(NamedTuple):
    """A process's wall time, its peak resident memory, and its output lines with their times in seconds."""

    seconds: float
    peak_gb: float
    lines: list[tuple[float, str]]

    @property
    def seconds_per_scan(self) -> float:
        """The mean interval between the summary lines of consecutive scans."""
        return float(np.diff([seconds for seconds, line in self.lines if " finding" in line]).mean())


def run_python(*arguments: object, **environment: str) -> ProcessMeasurement:
    """Run Python with `arguments` in a new process, and exit with its output if it fails."""
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, sys.executable, "-u", *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | environment
    ) as process:
        lines = [(time.perf_counter() - start_time, line) for line in process.stdout or ()]
    if process.returncode:
        raise SystemExit("".join(line for _, line in lines))
    return ProcessMeasurement(time.perf_counter() - start_time, int(lines[-1][1]) / 1e9, lines[:-1])


def run_mglia(*arguments: object, **environment: str) -> ProcessMeasurement:
    """Run `mglia` with `arguments` in a new process."""
    return run_python("-m", "mglia_monai", *arguments, **environment)


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `function`, including any GPU work that it queues."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def simulate_cta(shape: Sequence[int]) -> Volume:
    """Return a simulated CTA with every distractor, stored in LPS order at 0.47 x 0.47 x 0.5 mm."""
    extent_mm = np.abs(_LPS_STEPS_MM) * shape
    field_of_view_mm = np.minimum(extent_mm, _MAX_FIELD_OF_VIEW_MM).tolist()
    image = simulate_scan(_SEED, 2, field_of_view_mm, distractors=DISTRACTORS)[0].to_scan_frame()
    top_mm = image.grid.corners_mm[:, 2].max()
    grid = Grid.from_center((0, 0, top_mm - extent_mm[2] / 2), shape, np.diag(_LPS_STEPS_MM))
    rng = np.random.default_rng(_SEED)
    hu = np.empty(grid.shape, np.int16, order="F")
    for start in range(0, shape[2], _SLAB_SLICES):
        box = make_box((0, 0, start), (*shape[:2], min(start + _SLAB_SLICES, shape[2])))
        slab = resample(image, grid.crop(box)).numpy()
        hu[box] = (slab + _NOISE_HU * rng.standard_normal(slab.shape, np.float32)).clip(min=_MIN_HU)
    return Volume(hu, grid.affine)


def crop_head(scan: Volume) -> Volume:
    """Return a copy of the top slices of `scan`, at most as many as `HEAD_SHAPE` has."""
    shape = scan.voxels.shape
    head = scan.crop(make_box((0, 0, max(shape[2] - HEAD_SHAPE[2], 0)), shape))
    return Volume(head.voxels.copy(order="F"), head.affine)


def link_copies(path: Path, directory: Path, count: int) -> Path:
    """Create `directory` with `count` hard links to `path`, and return it."""
    directory.mkdir(parents=True)
    for index in range(count):
        (directory / f"{index:03d}{path.name}").hardlink_to(path)
    return directory
