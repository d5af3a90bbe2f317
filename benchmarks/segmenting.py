"""Time one head through every interface, against three baselines: python benchmarks/segmenting.py [--device D]"""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import baselines
import requests
import torch
from common import (
    HEAD_AND_NECK_SHAPE,
    QUICK_HELP,
    QUICK_SHAPE,
    ProcessMeasurement,
    crop_head,
    link_copies,
    measure_seconds,
    print_row,
    run_mglia,
    run_python,
    simulate_cta,
)
from torch.utils.flop_counter import FlopCounterMode

from mglia_monai import InputError, Segmenter
from mglia_monai.apps.monai_label import MODEL_NAME, find_label_environment
from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.writer import to_nifti, write_nifti
from mglia_monai.utils.bundle_paths import get_shipped_bundle

_BATCH_SCAN_COUNT = 4
_MEMORY_SCAN_COUNTS = (10, 100)
_SMALL_SCAN_BOX = make_box((200, 170, 90), (312, 282, 170))
_WINDOW_SIZE = 104
_MATRIX_SIZE = 2048
_SERVER_POLL_SECONDS = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    options = parser.parse_args()
    head_and_neck = simulate_cta(QUICK_SHAPE if options.quick else HEAD_AND_NECK_SHAPE)
    head = crop_head(head_and_neck)
    small_scan = head if options.quick else head.crop(_SMALL_SCAN_BOX)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for name, scan in (("head", head), ("head_and_neck", head_and_neck), ("small", small_scan)):
            write_nifti(to_nifti(scan), directory / f"{name}.nii.gz")
        segmenter = Segmenter(device=options.device)
        glia_net_seconds = benchmark_in_memory(segmenter, head, head_and_neck, options.device)
        benchmark_coarse_detection(segmenter, options.device)
        del head_and_neck
        benchmark_commands(directory, glia_net_seconds, options.device, options.quick)


def benchmark_in_memory(segmenter: Segmenter, head: Volume, head_and_neck: Volume, device: str) -> float:
    """Print the times of `segmenter` after a warm-up and of the baselines, and return GLIA-Net's in seconds."""
    images = [to_nifti(scan) for scan in (head, head_and_neck)]
    for image in images:
        segmenter.segment(image)
    head_seconds, head_and_neck_seconds = (measure_seconds(partial(segmenter.segment, image), 3) for image in images)
    spacing_mm = segmenter.inferer.planner.spacing_mm
    timings = {
        "GLIA-Net": baselines.time_glia_net(head, device),
        "stock MONAI": baselines.time_stock_monai(head, segmenter.network, spacing_mm, device),
        "nnU-Net": baselines.time_nnunet(head, device),
    }
    for name, timing in timings.items():
        print_row(f"Baseline {name}, {timing.window_count} windows", f"{timing.seconds:.0f} s")
    speedups = ", ".join(f"{timing.seconds / head_seconds:.0f}x {name}" for name, timing in timings.items())
    print_row("In memory, warm, with validation and measurements", f"{head_seconds:.2f} s", speedups)
    print_row(
        f"The same head in {head_and_neck.voxels.shape[2]:,} slices",
        f"{head_and_neck_seconds:.2f} s",
        f"{head_and_neck_seconds / head_seconds:.2f}x the head",
    )
    return timings["GLIA-Net"].seconds


@torch.no_grad()
def benchmark_coarse_detection(segmenter: Segmenter, device: str) -> None:
    """Print the arithmetic throughput of coarse detection, relative to a large matrix product."""
    window = torch.rand(1, 3, *[_WINDOW_SIZE] * 3, device=device)
    gate = torch.rand(1, 1, *[_WINDOW_SIZE // 4] * 3, device=device)
    get_runtime = partial(segmenter.inferer.runtimes.get_runtime, segmenter.network, segmenter.inferer.refinement.level)
    with FlopCounterMode(display=False) as counter:
        get_runtime(False, lambda: (window, gate))(window, gate)
    compiled_runtime = get_runtime(True, lambda: (window, gate))
    network_gflops = counter.get_total_flops() / measure_seconds(lambda: compiled_runtime(window, gate), 9) / 1e9
    matrix = torch.rand(_MATRIX_SIZE, _MATRIX_SIZE, device=device)
    matrix_gflops = 2 * _MATRIX_SIZE**3 / measure_seconds(lambda: matrix @ matrix, 9) / 1e9
    print_row(
        "Coarse detection",
        f"{network_gflops:.0f} GFLOP/s",
        f"{network_gflops / matrix_gflops:.0%} of a large matrix product's {matrix_gflops:.0f}",
    )


def benchmark_commands(directory: Path, glia_net_seconds: float, device: str, is_quick: bool) -> None:
    """Print the time and the peak memory of whole processes on the scans in `directory`."""
    environment = {"XDG_CACHE_HOME": str(directory / "cache"), "NUMBA_CACHE_DIR": str(directory / "cache" / "numba")}

    def run_segment(scans: Path, name: str) -> ProcessMeasurement:
        return run_mglia("segment", scans, "-o", directory / "results" / name, "--device", device, **environment)

    def print_timing(title: str, seconds: float, peak_gb: float) -> None:
        print_row(title, f"{seconds:.2f} s", f"{glia_net_seconds / seconds:.0f}x GLIA-Net", f"{peak_gb:.2f} GB")

    for cache_state in ("cold", "warm"):
        process = run_segment(directory / "head.nii.gz", cache_state)
        print_timing(f"Whole process, {cache_state} caches", process.seconds, process.peak_gb)
    batch_directory = link_copies(directory / "head.nii.gz", directory / "batch", _BATCH_SCAN_COUNT)
    batch = run_segment(batch_directory, "batch")
    print_timing("Each further scan of a batch", batch.seconds_per_scan, batch.peak_gb)
    workflow = run_python(
        *("-m", "monai.bundle", "run", "inference", "--config_file", get_shipped_bundle() / "configs/inference.json"),
        *("--dataset_dir", batch_directory, "--output_dir", directory / "results" / "workflow", "--device", device),
        **environment,
    )
    print_timing("Each further scan of `run inference`", workflow.seconds_per_scan, workflow.peak_gb)
    benchmark_monai_label(batch_directory, batch.seconds_per_scan)
    process = run_segment(directory / "head_and_neck.nii.gz", "head_and_neck")
    print_row("Whole process, head and neck", f"{process.seconds:.1f} s", "", f"{process.peak_gb:.2f} GB")
    for scan_count in (2,) if is_quick else _MEMORY_SCAN_COUNTS:
        scans = link_copies(directory / "small.nii.gz", directory / str(scan_count), scan_count)
        print_row(f"Peak memory for {scan_count} small scans", f"{run_segment(scans, scans.name).peak_gb:.2f} GB")
    for title, arguments in (("`mglia --help`", ["--help"]), ("An argument error", ["segment"])):
        command = [sys.executable, "-m", "mglia_monai", *arguments]
        print_row(
            title, f"{measure_seconds(partial(subprocess.run, command, capture_output=True, check=False), 5):.2f} s"
        )


def benchmark_monai_label(studies_directory: Path, batch_seconds_per_scan: float) -> None:
    """Print the latency of the third inference request to a MONAI Label server, if that is installed."""
    try:
        find_label_environment()
    except InputError as error:
        print_row("MONAI Label", f"not timed: {error}")
        return
    with start_label_server(studies_directory) as (session, url):
        for _ in range(3):
            response = session.post(f"{url}/infer/{MODEL_NAME}", params={"image": "000head", "output": "json"})
    latencies = response.json()["latencies"]
    seconds = latencies["total"] - latencies["write"]
    print_row(
        "A warm MONAI Label request",
        f"{seconds:.2f} s",
        f"{seconds / batch_seconds_per_scan:.2f}x a scan of a batch",
        f"plus {latencies['write']:.2f} s for MONAI Label's writer",
    )


@contextlib.contextmanager
def start_label_server(studies_directory: Path) -> Iterator[tuple[requests.Session, str]]:
    """Run `mglia label` on a free loopback port, and yield a session and the server's URL once it responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mglia_monai", "label", "--studies", str(studies_directory), "--port", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        requests.Session() as session,
    ):
        session.trust_env = False
        try:
            while server.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    session.get(f"{url}/info/")
                    break
                time.sleep(_SERVER_POLL_SECONDS)
            yield session, url
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
