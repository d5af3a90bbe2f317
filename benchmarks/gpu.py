"""Run the GPU tests, and time segmenting and training against stock MONAI: python benchmarks/gpu.py

It needs no data. A GPU test is one whose `skipif` decorator calls `torch.cuda.is_available`. A failed section does not
stop the others, but makes the exit status 1.
"""

import argparse
import ast
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from baselines import time_stock_monai
from common import HEAD_SHAPE, QUICK_HELP, QUICK_SHAPE, measure_seconds, print_row, simulate_cta
from training_timer import QUICK_SETTINGS, time_training

from mglia_monai import Segmenter
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.writer import to_nifti
from mglia_monai.simulation.dataset import write_dataset

type Row = tuple[str, str, str, str]

_REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
_GPU_CONDITION = "cuda.is_available"
_TEST_TIMEOUT_SECONDS = 240
_SECTIONS = ("tests", "segmenting", "training")
_TRAINING_FIELD_OF_VIEW_MM = (80, 80, 64)
_WARM_UP_STEPS = 30
_TIMED_STEPS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--sections", nargs="+", choices=_SECTIONS, default=_SECTIONS)
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    options = parser.parse_args()
    is_cuda = torch.device(options.device).type == "cuda"
    if is_cuda and not torch.cuda.is_available():
        parser.error(f"--device is {options.device}, but PyTorch finds no GPU; pass --device cpu to run without one")

    rows: list[Row] = []
    has_failed = False
    with tempfile.TemporaryDirectory() as directory_name, ThreadPoolExecutor(1) as executor:
        directory = Path(directory_name)
        # The tests overlap with the simulation, which is not timed, and end before the timed sections start.
        test_future = executor.submit(run_gpu_tests) if "tests" in options.sections else None
        benchmarks = {}
        if "segmenting" in options.sections:
            head = simulate_cta(QUICK_SHAPE if options.quick else HEAD_SHAPE)
            benchmarks["Segmenting"] = lambda: benchmark_segmenting(head, options.device)
        if "training" in options.sections:
            write_dataset(directory / "dataset", 2, field_of_view_mm=_TRAINING_FIELD_OF_VIEW_MM, suffix=".nii")
            benchmarks["Training"] = lambda: benchmark_training(directory, options.device, options.quick)
        if test_future is not None:
            has_failed, summary = test_future.result()
            rows.append(("GPU tests", summary, "", ""))
        for title, benchmark in benchmarks.items():
            try:
                rows += benchmark()
            except Exception as error:
                traceback.print_exc()
                rows.append((title, f"failed with {type(error).__name__}", "", ""))
                has_failed = True

    device_name = torch.cuda.get_device_name(options.device) if is_cuda else "CPU"
    print()
    print_row(f"{device_name}, PyTorch {torch.__version__}", "This package", "Stock MONAI", "Speedup")
    print_row(*["---"] * 4)
    for row in rows:
        print_row(*row)
    sys.exit(has_failed)


def list_gpu_tests() -> list[str]:
    """Return the pytest node ids of the tests that are skipped without a GPU."""
    sources = {path: path.read_text(encoding="utf-8") for path in sorted(_REPOSITORY_ROOT.glob("tests/**/test_*.py"))}
    return [
        f"{path}::{node.name}"
        for path, source in sources.items()
        if _GPU_CONDITION in source
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef)
        and any(_GPU_CONDITION in ast.unparse(decorator) for decorator in node.decorator_list)
    ]


def run_gpu_tests() -> tuple[bool, str]:
    """Return whether any GPU test failed, and pytest's summary line."""
    # Explicit node ids, because collecting the other test files needs optional packages.
    node_ids = list_gpu_tests()
    if not node_ids:
        return True, "none found"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *node_ids]
    try:
        process = subprocess.run(
            command, cwd=_REPOSITORY_ROOT, capture_output=True, text=True, timeout=_TEST_TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return True, f"timed out after {_TEST_TIMEOUT_SECONDS} s"
    if process.returncode:
        print(process.stdout, process.stderr, file=sys.stderr, flush=True)
    return process.returncode != 0, (process.stdout or process.stderr).strip().splitlines()[-1]


def benchmark_segmenting(head: Volume, device: str) -> list[Row]:
    """Time the shipped bundle on `head` in memory, after a warm-up."""
    segmenter = Segmenter(device=device)
    image = to_nifti(head)
    segmenter.segment(image)
    total_seconds = measure_seconds(lambda: segmenter.segment(image), 3)
    inferer_seconds = measure_seconds(lambda: segmenter.inferer(head.as_tensor(5), segmenter.network), 3)
    spacing_mm = segmenter.inferer.planner.spacing_mm
    stock_seconds = time_stock_monai(head, segmenter.network, spacing_mm, device).seconds
    shape = " x ".join(map(str, head.voxels.shape))
    return [
        (title, f"{seconds:.2f} s", f"{stock_seconds:.2f} s", f"{stock_seconds / seconds:.1f}x")
        for title, seconds in (
            (f"Segmenting {shape}, inference only", inferer_seconds),
            ("The same with validation and measurements", total_seconds),
        )
    ]


def benchmark_training(directory: Path, device: str, is_quick: bool) -> list[Row]:
    """Time training on `directory/dataset`. On a GPU, both configurations use mixed precision."""
    settings: dict[str, object] = {
        "dataset_dir": str(directory / "dataset"),
        "cache_dir": str(directory / "cache"),
        "device": device,
    }
    step_counts = (_WARM_UP_STEPS, _TIMED_STEPS)
    if is_quick:
        settings |= QUICK_SETTINGS
        step_counts = (1, 2)
    optimized = time_training(settings | {"output_dir": str(directory / "optimized")}, False, *step_counts)
    stock = time_training(settings | {"output_dir": str(directory / "stock")}, True, *step_counts)
    return [
        (
            "Training step",
            f"{optimized.step_seconds * 1e3:.1f} ms",
            f"{stock.step_seconds * 1e3:.1f} ms",
            f"{stock.step_seconds / optimized.step_seconds:.1f}x",
        ),
        (
            "Training time spent waiting for data",
            f"{optimized.data_wait_fraction:.0%}",
            f"{stock.data_wait_fraction:.0%}",
            "",
        ),
    ]


if __name__ == "__main__":
    main()
