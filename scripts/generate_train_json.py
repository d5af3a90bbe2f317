"""Generate the shipped bundle's `train.json` from its `train.yaml`, since `monai.bundle.load` reads only JSON."""

import json
from pathlib import Path

import yaml

CONFIG_DIRECTORY = Path(__file__).resolve().parents[1] / "bundle" / "configs"

if __name__ == "__main__":
    config = yaml.safe_load((CONFIG_DIRECTORY / "train.yaml").read_text(encoding="utf-8"))
    (CONFIG_DIRECTORY / "train.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
