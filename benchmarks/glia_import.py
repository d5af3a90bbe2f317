"""Time an imported GLIA-Net against its published procedure: python benchmarks/glia_import.py [--shape X Y Z]

The weights are random, which does not affect the time. The published procedure runs both branches for every window in
eager float32. It uses this package's layers, which are slightly faster, so the speedup is a lower bound.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from common import measure_seconds, print_row

from mglia_monai import Segmenter
from mglia_monai.bundles.glia_import import import_glianet
from mglia_monai.geometry.resampling import resample
from mglia_monai.inferers import GLIAContext, GLIAWindowPlanner
from mglia_monai.io.reader import read_scan
from mglia_monai.networks import GLIANet
from mglia_monai.transforms import CTAWindow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(128, 150, 110))
    hu = np.random.default_rng(0).integers(-200, 800, parser.parse_args().shape, dtype=np.int16)
    image = nib.Nifti1Image(hu, np.diag([-0.5, -0.5, 0.5, 1]))
    network = GLIANet().eval()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        torch.save({"model_state_dict": network.state_dict()}, directory / "checkpoint.pt")
        import_glianet(directory / "checkpoint.pt", directory / "bundle")
        segmenter = Segmenter(directory / "bundle", device="cpu", force=True)
    published_seconds = measure_seconds(lambda: run_published_procedure(network, image))
    print_row("Published procedure", f"{published_seconds:.1f} s", "")
    for title in ("Imported bundle, first scan (with compilation)", "Imported bundle, each further scan"):
        seconds = measure_seconds(lambda: segmenter.segment(image))
        print_row(title, f"{seconds:.1f} s", f"{published_seconds / seconds:.1f}x")


@torch.no_grad()
def run_published_procedure(network: GLIANet, image: nib.Nifti1Image) -> torch.Tensor:
    """Return the mean probability of the overlapping windows on the inference grid."""
    scan = read_scan(image).to_scan_frame()
    intensity = CTAWindow()
    inference_grid, windows = GLIAWindowPlanner()(scan)
    context_hu, context_grid = GLIAContext()(scan)
    probability_sum, window_counts = torch.zeros(2, *inference_grid.shape)
    for window in windows:
        grid = inference_grid.crop(window.box)
        box = torch.tensor(grid.compute_theta(context_grid))[None]
        logits = network(intensity(resample(scan, grid)[None])[None], intensity(context_hu[None])[None], box)
        probability_sum[window.valid_box] += logits.sigmoid()[0, 0][window.valid_output_box]
        window_counts[window.valid_box] += 1
    return probability_sum / window_counts


if __name__ == "__main__":
    main()
