"""The runtime of the local branch: OpenVINO where it reproduces PyTorch's output, and otherwise PyTorch."""

import contextlib
import hashlib
import importlib.util
import inspect
import logging
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mglia_monai._version import __version__
from mglia_monai.inferers.compilation import CompilationError, CompiledModule, describe_platform
from mglia_monai.networks.protocols import has_coarse_detection, has_global_branch

logger = logging.getLogger(__name__)


class LocalBranch(nn.Module):
    """The computation for one window: the local branch of a network with a global branch, or all of any other.

    Args:
        network: the network.
        level: the decoder level to stop at. It is 0, the finest, unless `network` supports coarse detection.
    """

    def __init__(self, network: Any, level: int) -> None:
        super().__init__()
        self.network = network
        self.level = level if has_coarse_detection(network) else 0

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.level:
            return self.network.compute_coarse_logits(*inputs, self.level)
        return self.network.segment_window(*inputs) if has_global_branch(self.network) else self.network(*inputs)


class RuntimeCache:
    """The compiled local branches of the weights that were used last. Training changes weights in place."""

    def __init__(self) -> None:
        self._network_hash = ""
        self._modules_by_level: dict[int, CompiledModule] = {}
        self._unsupported_networks = weakref.WeakSet[nn.Module]()

    def get_runtime(
        self, network: nn.Module, level: int, compiled: bool, make_example: Callable[[], tuple[Tensor, ...]]
    ) -> Callable[..., Tensor]:
        """Return a function from the inputs of a window to the logits of the decoder `level`.

        Args:
            network: the network.
            level: as for `LocalBranch`.
            compiled: whether to try OpenVINO.
            make_example: returns inputs to trace the network with. It is called only if no trace is cached.
        """
        branch = LocalBranch(network, level)
        if not compiled or not is_compilable(network) or network in self._unsupported_networks:
            return branch
        if (network_hash := hash_network(network)) != self._network_hash:
            self._network_hash = network_hash
            self._modules_by_level = {}
        if branch.level not in self._modules_by_level:
            try:
                module = CompiledModule(branch, f"{network_hash[:32]}-{branch.level}", make_example)
            except CompilationError as error:
                logger.warning("%s runs in PyTorch, which is slower than OpenVINO: %s", type(network).__name__, error)
                self._unsupported_networks.add(network)
                return branch
            self._modules_by_level[branch.level] = module
        return self._modules_by_level[branch.level]


def is_compilable(network: nn.Module) -> bool:
    """Return whether OpenVINO is installed, and `network` is an eager module in evaluation mode on the CPU."""
    is_eager_evaluation = not network.training and not isinstance(network, torch.jit.ScriptModule)
    return (
        is_eager_evaluation and next(network.parameters()).is_cpu and importlib.util.find_spec("openvino") is not None
    )


def hash_network(network: nn.Module) -> str:
    """Return a hash of all that a verified trace depends on: platform, layers, settings, source files and weights."""
    layers = list(network.modules())
    settings = [
        {name: value for name, value in vars(layer).items() if isinstance(value, float | int | str | tuple)}
        for layer in layers
    ]
    digest = hashlib.sha256(repr((__version__, describe_platform(), network, settings)).encode())
    for layer_class in dict.fromkeys(map(type, layers)):
        with contextlib.suppress(OSError, TypeError):  # A class that is defined in a notebook has no source file.
            digest.update(Path(inspect.getfile(layer_class)).read_bytes())
    for tensor in network.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
