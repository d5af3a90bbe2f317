"""The training history of weights, as a bundle's metadata and data terms record it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mglia_monai.bundles.licenses import SYNTHETIC_DATA_TERMS, read_data_terms
from mglia_monai.bundles.metadata import read_metadata
from mglia_monai.records.case import COMPOSITE, INSERTED, Case

# By `Case["simulated"]`: the description of the scans, with `{}` for the plural ending, and their default terms.
_ORIGINS: dict[bool | str, tuple[str, str]] = {
    False: (
        "scan{} of this bundle's author",
        "The terms of the author's scans were not stated. Ask the author before you share this bundle.",
    ),
    INSERTED: (
        "real scan{} with inserted aneurysms",
        "The aneurysms were inserted into real scans, whose terms apply. Ask the author before you share this bundle.",
    ),
    COMPOSITE: (
        "composite scan{} (simulated on real anatomy; no clinical CTA)",
        "The scans were composed on real heads or arteries, whose terms apply. Ask before you share this bundle.",
    ),
    True: ("simulated scan{} (no patients)", SYNTHETIC_DATA_TERMS),
}


@dataclass(frozen=True)
class TrainingHistory:
    """The data that weights have seen.

    Attributes:
        trained_on: a description of the training data, to follow "Trained on".
        data_terms: the terms of that data, in paragraphs.
        training_fingerprints: the fingerprints of the training scans.
        validation_fingerprints: those of the scans that selected the weights or the threshold.
        has_vessel_output: whether the last training supervised the artery and vein channels.
        step_count: the number of optimizer steps.
    """

    trained_on: str
    data_terms: str
    training_fingerprints: frozenset[str]
    validation_fingerprints: frozenset[str]
    has_vessel_output: bool
    step_count: int = 0

    @classmethod
    def from_bundle(cls, bundle_root: Path) -> Self:
        """Read the history of a bundle's weights."""
        metadata = read_metadata(bundle_root)
        fingerprints = metadata.get("fingerprints", {})
        return cls(
            metadata["trained_on"],
            read_data_terms(bundle_root),
            frozenset(fingerprints.get("training", [])),
            frozenset(fingerprints.get("validation", [])),
            metadata.get("has_vessel_output", False),
            metadata.get("training_steps", 0),
        )

    def append_training(self, training: TrainingHistory) -> Self:
        """Return the history after further `training`."""
        has_new_scans = training.training_fingerprints != self.training_fingerprints
        paragraphs = [text for text in training.data_terms.split("\n\n") if text not in self.data_terms]
        return replace(
            self,
            trained_on=f"{self.trained_on}, then on {training.trained_on}" if has_new_scans else self.trained_on,
            data_terms="\n\n".join(filter(None, [self.data_terms, *paragraphs])),
            training_fingerprints=self.training_fingerprints | training.training_fingerprints,
            validation_fingerprints=self.validation_fingerprints | training.validation_fingerprints,
            has_vessel_output=training.has_vessel_output,
            step_count=self.step_count + training.step_count,
        )

    def to_metadata(self) -> dict[str, Any]:
        """Return the entries of `metadata.json`. The terms are in a file of their own."""
        return {
            "trained_on": self.trained_on,
            "training_steps": self.step_count,
            "has_vessel_output": self.has_vessel_output,
            "fingerprints": {
                "training": sorted(self.training_fingerprints),
                "validation": sorted(self.validation_fingerprints),
            },
        }


def describe_origins(cases: Sequence[Case]) -> tuple[str, str]:
    """Return the default `trained_on` and `data_terms` for training cases, which may have several origins."""
    counts = Counter(case.get("simulated") or False for case in cases)
    descriptions = []
    paragraphs = []
    for origin, (description, terms) in _ORIGINS.items():
        if count := counts[origin]:
            descriptions.append(f"{count} {description.format('' if count == 1 else 's')}")
            paragraphs.append(terms)
    return " and ".join(descriptions), "\n\n".join(paragraphs)
