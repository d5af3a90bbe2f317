"""Time the other commands on a small input and on one about eight times as large: python benchmarks/scaling.py

The commands run in this process, after a warm-up. A ratio of at most eight means that the time grows at most linearly.
"""

import argparse
import contextlib
import io
import logging
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import QUICK_HELP, measure_seconds, print_row
from dicom import write_series
from pydicom import uid
from scipy import ndimage

from mglia_monai import Segmenter, cli
from mglia_monai.data import ScanCache, ScanDataset, create_validation_loader, split_dataset
from mglia_monai.geometry.volume import Volume
from mglia_monai.handlers import DetectionMetric
from mglia_monai.io.writer import to_nifti, write_nifti
from mglia_monai.records.case import Case
from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.utils.bundle_paths import get_shipped_bundle


class InputSize(NamedTuple):
    """The parameters of one input. `name` is also the directory of its simulated dataset."""

    name: str
    field_of_view_mm: tuple[int, int, int]
    sacs_per_axis: int
    slice_count: int


_SIZES = (InputSize("small", (85, 105, 82), 3, 41), InputSize("large", (170, 210, 165), 6, 330))
_QUICK_SIZES = (InputSize("small", (40, 40, 32), 2, 41), InputSize("large", (40, 40, 40), 2, 41))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help=QUICK_HELP)
    sizes = _QUICK_SIZES if parser.parse_args().quick else _SIZES
    logging.disable(logging.WARNING)

    def compare_sizes(title: str, function: Callable[[InputSize], object], warm_up: bool = True) -> None:
        if warm_up:
            function(sizes[0])
        small_seconds, large_seconds = (measure_seconds(partial(function, size)) for size in sizes)
        print_row(title, f"{small_seconds:.2f} s", f"{large_seconds:.2f} s", f"{large_seconds / small_seconds:.1f}x")

    with tempfile.TemporaryDirectory() as directory_name, contextlib.chdir(directory_name):
        run_command("simulate", "--cases", 1, "--field-of-view", 48, 48, 48)
        compare_sizes(
            "`simulate`, 2 scans",
            lambda size: run_command(
                "simulate", "--cases", 2, "--field-of-view", *size.field_of_view_mm, output=size.name
            ),
            warm_up=False,
        )
        compare_sizes("`check`, 2 scans", lambda size: run_command("check", size.name))
        compare_sizes("Caching 2 scans", lambda size: ScanCache("cache").load_entries(list_cases(size)), warm_up=False)
        compare_sizes("Validation on 2 scans", partial(run_validation, Segmenter()))
        compare_sizes(
            "`segment --save-probability`, 2 scans",
            lambda size: run_command(
                "segment", size.name, "--save-probability", "--overwrite", output=f"{size.name}-results"
            ),
        )
        compare_sizes(
            "`evaluate`, 2 scans",
            lambda size: run_command("evaluate", "--pred", f"{size.name}-results", "--truth", size.name),
        )
        compare_sizes(
            "`measure`, 1 scan",
            lambda size: run_command(
                "measure", *(f"{size.name}/{kind}Tr/sim0_000.nii.gz" for kind in ("images", "labels"))
            ),
        )

        for size in sizes:
            write_sac_array(Path(f"{size.name}-sacs"), size.sacs_per_axis)
            Path(f"{size.name}-dicom").mkdir()
            write_series(Path(f"{size.name}-dicom"), uid.ExplicitVRLittleEndian, 0, size.slice_count, sac=True)
        compare_sizes(
            f"`segment`, a noisy scan with {sizes[0].sacs_per_axis ** 3} or {sizes[1].sacs_per_axis ** 3} sacs",
            lambda size: run_command("segment", f"{size.name}-sacs", output=f"{size.name}-sac-results"),
            warm_up=False,
        )
        results = [FindingsFile.read(Path(f"{size.name}-sac-results/sacs/findings.json")) for size in sizes]
        print_row("Findings in that scan", *(len(result.findings) for result in results))
        compare_sizes(
            "`evaluate` on that scan",
            lambda size: run_command("evaluate", "--pred", f"{size.name}-sac-results", "--truth", f"{size.name}-sacs"),
            warm_up=False,
        )
        compare_sizes(
            f"`segment --dicom`, {sizes[0].slice_count} or {sizes[1].slice_count} slices",
            lambda size: run_command("segment", f"{size.name}-dicom", "--dicom"),
        )
        print_row(
            "`export`", f"{measure_seconds(lambda: run_command('export', '--bundle', get_shipped_bundle())):.1f} s"
        )


def run_command(*arguments: object, output: str | None = None) -> None:
    """Run `mglia` in this process, and exit if it fails. `output` is a new directory by default."""
    with contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main([*map(str, arguments), "-o", output or f"output-{uuid.uuid4().hex}"]):
            raise SystemExit(status)


def list_cases(size: InputSize) -> list[Case]:
    """Return all cases of the simulated dataset."""
    return split_dataset(size.name, val_fraction=0)["train"]


def run_validation(segmenter: Segmenter, size: InputSize) -> None:
    """Do the work of one validation epoch, with threshold selection."""
    metric = DetectionMetric(tune=True)
    for batch in create_validation_loader(ScanDataset(list_cases(size), ScanCache("cache"))):
        output = {"label": batch["label"], "pred": segmenter.inferer(batch["image"][None], segmenter.network)}
        metric.update((batch, segmenter.postprocessing(output)))
    metric.compute()


def write_sac_array(directory: Path, sacs_per_axis: int) -> None:
    """Write a dataset of one noisy scan with a cubic array of sacs, 16 mm apart on straight arteries."""
    x, y, z = np.indices((32, 32, 32)) - 15.5
    sac = np.sqrt(x**2 + (y - 4) ** 2 + z**2) < 4.5
    artery = np.hypot(y + 2, z) < 2.5
    hu = ndimage.gaussian_filter(np.tile(40.0 + 340 * (sac | artery), [sacs_per_axis] * 3), 0.7)
    hu += np.random.default_rng(0).normal(0, 40, hu.shape)
    label = np.tile(sac & ~artery, [sacs_per_axis] * 3)
    for subdirectory, voxels in (("imagesTr", hu.astype(np.int16)), ("labelsTr", label.astype(np.uint8))):
        (directory / subdirectory).mkdir(parents=True)
        write_nifti(to_nifti(Volume(voxels, np.diag([0.5, 0.5, 0.5, 1]))), directory / subdirectory / "sacs.nii.gz")


if __name__ == "__main__":
    main()
