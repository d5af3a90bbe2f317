"""Copy an MGLIA-Net bundle with untrained artery and vein outputs added, for `--finetune` on vessel labels.

python scripts/add_vessel_outputs.py BUNDLE OUT
"""

import argparse
from pathlib import Path

import torch

from mglia_monai import Segmenter
from mglia_monai.bundles.configs import read_config
from mglia_monai.bundles.licenses import DATA_TERMS_FILE
from mglia_monai.bundles.writing import write_bundle
from mglia_monai.records.label_classes import OutputChannel
from mglia_monai.utils.bundle_paths import find_bundle, get_shipped_bundle

# The artery logit caps the aneurysm logit, so it starts as a copy of that with this offset.
_ARTERY_LOGIT_OFFSET = 3.0
_VEIN_LOGIT = -4.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    source = find_bundle(arguments.bundle)
    segmenter = Segmenter(source, device="cpu")
    weights = segmenter.network.state_dict()
    for level in range(len(segmenter.network.heads)):
        weight = weights[f"heads.{level}.weight"]
        bias = weights[f"heads.{level}.bias"]
        weights[f"heads.{level}.weight"] = torch.cat([weight, weight, torch.zeros_like(weight)])
        weights[f"heads.{level}.bias"] = torch.cat([bias, bias + _ARTERY_LOGIT_OFFSET, torch.tensor([_VEIN_LOGIT])])
    config = read_config(source, "train")
    config["network_def"]["out_channels"] = len(OutputChannel)
    history = {key: segmenter.metadata[key] for key in ("trained_on", "training_steps", "fingerprints")}
    terms = (source / DATA_TERMS_FILE).read_text(encoding="utf-8")
    write_bundle(
        arguments.output_directory, get_shipped_bundle(), config, weights, history | {"eval_metrics": {}}, terms
    )


if __name__ == "__main__":
    main()
