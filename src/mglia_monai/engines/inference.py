"""The inference sequence for one preprocessed scan, which `Segmenter` and `BatchEvaluator` share."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from monai.data import MetaTensor
from torch import Tensor, nn

from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.geometry.volume import Volume

logger = logging.getLogger(__name__)


def run_inference(
    sample: Mapping[str, Any], network: nn.Module, inferer: Callable[..., Any], postprocessing: Callable[..., Any]
) -> dict[str, Any]:
    """Run the inferer and the postprocessing.

    Args:
        sample: the output of preprocessing. Its `image` is an int16 MetaTensor of shape (1, X, Y, Z), in HU. It stays
            in main memory, because the inferer moves only windows to the device.
        network: the bundle's network.
        inferer: the bundle's inferer.
        postprocessing: the bundle's postprocessing.

    Returns:
        The entries of `sample`, the mask `pred` of shape (1, X, Y, Z), and the other keys that postprocessing adds.
    """
    probability = inferer(sample["image"][None], network)[0]
    return dict(postprocessing({**sample, "pred": probability}))


@runtime_checkable
class VesselInferer(Protocol):
    """An inferer that can segment vessels. Ensembles and MONAI's stock inferers cannot."""

    def segment_vessels(self, inputs: Tensor, network: nn.Module) -> Volume: ...


class VesselSegmenter:
    """Segments arteries and veins with a bundle's network, or with the shipped one if the bundle has no such output.

    Args:
        network: the bundle's network.
        inferer: the bundle's inferer.
        metadata: the bundle's metadata.
        exhaustive: for the shipped network, whether to compute the windows outside the head too.
    """

    def __init__(self, network: nn.Module, inferer: Any, metadata: Mapping[str, Any], exhaustive: bool = False) -> None:
        if not (metadata.get("has_vessel_output", False) and isinstance(inferer, VesselInferer)):
            logger.info("This bundle has no vessel output, so the shipped bundle's network segments the vessels.")
            device = str(next(network.parameters()).device)
            parser = create_inference_parser(None, device=device, exhaustive=exhaustive)
            network = parser.get_parsed_content("network")
            inferer = parser.get_parsed_content("inferer")
        self._network = network
        self._inferer: VesselInferer = inferer

    def segment(self, image: MetaTensor) -> Volume:
        """Return a uint8 map on the grid of `image`, (1, X, Y, Z): 0 background, 1 artery, 2 vein."""
        return self._inferer.segment_vessels(image[None], self._network)
