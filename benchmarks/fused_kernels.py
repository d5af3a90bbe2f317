"""Time the fused CPU kernels alone, with all else as in training: python benchmarks/fused_kernels.py"""

from unittest import mock

import torch
from common import measure_seconds, print_row
from monai.bundle import ConfigParser

from mglia_monai.bundles.configs import read_config
from mglia_monai.networks import TrainingWrapper
from mglia_monai.networks.blocks import InvertedResidual
from mglia_monai.runtime import configure_allocator
from mglia_monai.utils.bundle_paths import get_shipped_bundle

_REPEAT_COUNT = 3


def main() -> None:
    configure_allocator()
    parser = ConfigParser(read_config(get_shipped_bundle(), "train"))
    network = TrainingWrapper(parser.get_parsed_content("network_def"), 1)
    batch_shape = (parser["batch_size"], len(parser["windows_hu"]))
    image = torch.rand(*batch_shape, *parser["sampler#size"])
    context = torch.rand(*batch_shape, *parser["sampler#context_size"])
    box = torch.eye(3, 4).expand(len(image), 3, 4)

    def run_passes() -> None:
        level_logits, _ = network(image, context, box)
        torch.stack([logits.mean() for logits in level_logits]).sum().backward()

    def time_passes() -> float:
        run_passes()
        return measure_seconds(run_passes, _REPEAT_COUNT)

    fused_seconds = time_passes()
    with mock.patch.object(InvertedResidual, "_is_fusable", return_value=False):
        stock_seconds = time_passes()
    print_row("Both passes with PyTorch's layers", f"{stock_seconds:.2f} s")
    print_row("With the fused kernels", f"{fused_seconds:.2f} s", f"{stock_seconds / fused_seconds:.1f}x")


if __name__ == "__main__":
    main()
