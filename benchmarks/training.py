"""Time training against stock PyTorch, and on 1,000 scans against 100: python benchmarks/training.py [--device D]

Each row is a real `run training` with default settings, in a separate process. The stock row has the same network with
PyTorch's layers, memory format and allocator, and MONAI's step. On a GPU, both rows use mixed precision.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from common import QUICK_HELP, print_row, run_python
from training_timer import QUICK_SETTINGS, TrainingTiming, time_training

from mglia_monai.geometry.volume import Volume
from mglia_monai.io.writer import to_nifti, write_nifti
from mglia_monai.simulation.dataset import write_dataset
from mglia_monai.simulation.scan import simulate_scan
from mglia_monai.simulation.scanner import WHOLE_HEAD_MM

_WORKER_OPTION = "--worker"
_WARM_UP_STEPS = 3
_SMALL_FIELD_OF_VIEW_MM = (48, 48, 40)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    options = parser.parse_args()
    step_factor = 1 if options.device == "cpu" else 10
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)

        def run_training(dataset: Path, step_count: int, is_stock: bool = False) -> tuple[TrainingTiming, float]:
            settings = {
                "dataset_dir": str(dataset),
                "output_dir": f"{dataset}-{'stock' if is_stock else 'optimized'}",
                "cache_dir": str(directory / "cache"),
                "device": options.device,
            }
            arguments = [settings, is_stock, _WARM_UP_STEPS * step_factor, step_count]
            if options.quick:
                arguments = [settings | QUICK_SETTINGS, is_stock, 1, 1]
            process = run_python(__file__, _WORKER_OPTION, json.dumps(arguments))
            return TrainingTiming(*json.loads(process.lines[-1][1])), process.peak_gb

        field_of_view_mm = _SMALL_FIELD_OF_VIEW_MM if options.quick else WHOLE_HEAD_MM
        write_dataset(directory / "heads", 2, field_of_view_mm=field_of_view_mm, suffix=".nii")
        stock, _ = run_training(directory / "heads", 5 * step_factor, is_stock=True)
        optimized, _ = run_training(directory / "heads", 57 * step_factor)
        for title, timing in (("Stock PyTorch", stock), ("This package", optimized)):
            print_row(
                title,
                f"{timing.voxels_per_second / 1e6:.2f} M voxels/s",
                f"{stock.step_seconds / timing.step_seconds:.1f}x",
                f"{timing.data_wait_fraction:.1%} waiting for data",
            )

        for scan_count in (3,) if options.quick else (100, 1000):
            write_distinct_copies(directory / str(scan_count), scan_count)
            timing, peak_gb = run_training(directory / str(scan_count), 37)
            print_row(
                f"{scan_count:,} small scans",
                f"{timing.step_seconds:.3f} s per step",
                f"{peak_gb:.2f} GB",
                f"{timing.startup_seconds / scan_count * 1e3:.0f} ms per scan to validate and cache",
            )


def write_distinct_copies(directory: Path, scan_count: int) -> None:
    """Write a dataset of one small scan's copies, which differ in a voxel so that each has its own cache entry."""
    image, label = simulate_scan(1, 2, _SMALL_FIELD_OF_VIEW_MM)
    for index in range(scan_count):
        image.reorient().voxels[0, 0, 0] = index
        for subdirectory, volume in (("imagesTr", Volume(image.voxels, image.affine)), ("labelsTr", label)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            write_nifti(to_nifti(volume), directory / subdirectory / f"{index}.nii.gz")


if __name__ == "__main__":
    if sys.argv[1:2] == [_WORKER_OPTION]:
        print(json.dumps(time_training(*json.loads(sys.argv[2]))))
    else:
        main()
