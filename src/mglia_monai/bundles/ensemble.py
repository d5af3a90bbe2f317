"""Averaging the predictions of several bundles."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer

from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.bundles.metadata import read_metadata


class EnsembleInferer(Inferer):
    """Averages the aneurysm probabilities of several bundles, each with its own network and inferer.

    Args:
        first: the inferer for the network that is passed to each call. Its metadata and further channels are kept.
        bundles: the root directories of the other members.
        device: the device of the other members.
        exhaustive: whether the other members compute every sliding window.
    """

    def __init__(self, first: Inferer, bundles: Sequence[str], device: str, exhaustive: bool) -> None:
        super().__init__()
        parsers = [create_inference_parser(bundle, device=device, exhaustive=exhaustive) for bundle in bundles]
        self.first = first
        self.other_members = [
            (parser.get_parsed_content("inferer"), parser.get_parsed_content("network")) for parser in parsers
        ]

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> MetaTensor:
        """Return probabilities of shape (1, C, X, Y, Z) for HU `inputs` of shape (1, 1, X, Y, Z)."""
        output = self.first(inputs, network)
        probability = output.as_tensor()[:, 0]
        for inferer, member_network in self.other_members:
            probability.add_(inferer(inputs, member_network).as_tensor()[:, 0])
        probability.div_(1 + len(self.other_members))
        return output


def merge_metadata(bundles: Sequence[str]) -> dict[str, Any]:
    """Return the metadata of an ensemble, whose training data is the union of its members'."""
    members = [read_metadata(bundle) for bundle in bundles]

    def join_values(key: str, separator: str) -> str:
        return separator.join(dict.fromkeys(member[key] for member in members))

    return {
        "name": f"mean of {len(members)}: {join_values('name', ', ')}",
        "version": join_values("version", ", "),
        "trained_on": join_values("trained_on", ", and on "),
        "weights_sha256": hashlib.sha256(join_values("weights_sha256", " ").encode()).hexdigest(),
        "has_vessel_output": members[0].get("has_vessel_output", False),
        "fingerprints": {
            stage: [value for member in members for value in member.get("fingerprints", {}).get(stage, [])]
            for stage in ("training", "validation")
        },
    }
