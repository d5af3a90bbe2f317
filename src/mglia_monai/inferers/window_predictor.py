"""The network's predictions for windows of one scan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.context import ContextSource
from mglia_monai.inferers.finite_values import validate_logits, validate_weights
from mglia_monai.networks.input_size import find_accepted_size
from mglia_monai.networks.protocols import has_global_branch
from mglia_monai.records.logits import convert_to_sigmoid_logits
from mglia_monai.transforms.windowing import CTAWindow
from mglia_monai.utils.errors import InputError


class WindowPredictor:
    """Computes the global map of a scan once, and then the network's inputs and probabilities for any window.

    Args:
        network: any network that maps windows to logits, with or without a global branch.
        scan: HU in the scan frame.
        context: computes the global branch's input. It is not used for a network without a global branch.
        intensity: converts HU to the network's channels.
        amp: whether to use mixed precision on a GPU.

    Raises:
        InputError: if a weight or the global map is not finite, or if the network needs `context` and it is None.
    """

    def __init__(
        self, network: Any, scan: Volume, context: ContextSource | None, intensity: CTAWindow, amp: bool
    ) -> None:
        validate_weights(network)
        self.network = network
        self.scan = scan
        self.intensity = intensity
        self.device = next(network.parameters()).device
        self.autocast = torch.autocast(self.device.type, enabled=amp and self.device.type == "cuda")
        self.global_map: Tensor | None = None
        if has_global_branch(network):
            if context is None:
                raise InputError(
                    f"{type(network).__name__} has a global branch, but `inferer#context` is null. Set it to "
                    "mglia_monai.inferers.DownsampledContext."
                )
            context_hu, self.context_grid = context(scan)
            with self.autocast:
                self.global_map = validate_logits(network.compute_global_map(self.convert_to_channels(context_hu)))

    def compute_inputs(self, grid: Grid) -> tuple[Tensor, ...]:
        """Return the local branch's inputs for the window `grid`: the image, and the gate of a global branch."""
        image = self.convert_to_channels(resample(self.scan, grid))
        return (image,) if self.global_map is None else (image, self.sample_gate(grid))

    def sample_gate(self, grid: Grid) -> Tensor:
        """Return the global branch's gate for the window `grid`."""
        box = torch.tensor(grid.compute_theta(self.context_grid), dtype=torch.float32, device=self.device)
        return self.network.sample_gate(self.global_map, box[None], list(grid.shape))

    def compute_logits(self, runtime: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return the float32 logits (B, 1 or 3, ...) of the local branch `runtime` for `inputs`.

        Raises:
            InputError: if a logit is not finite, or the network does not accept the window size but accepts another.
        """
        with self.autocast:
            try:
                logits = runtime(*inputs)
            except (RuntimeError, ValueError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                size = find_accepted_size(lambda image: runtime(image, *inputs[1:]), inputs[0])
                if size is None:
                    raise
                raise InputError(
                    f"{type(self.network).__name__} does not accept windows of {list(inputs[0].shape[2:])} voxels. "
                    f"Train with a size that it accepts, such as --sampler#size [{size},{size},{size}]; if you have "
                    "changed `inferer`, set its window size too."
                ) from None
        return convert_to_sigmoid_logits(validate_logits(logits.float()))

    def convert_to_channels(self, hu: Tensor) -> Tensor:
        """Return the network input (1, C, X, Y, Z), on the device, for `hu` (X, Y, Z)."""
        return self.intensity(hu[None].to(self.device))[None]
