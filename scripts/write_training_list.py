"""Write the dataset list of the shipped weights, which mixes real and simulated scans.

    python scripts/write_training_list.py WORK

WORK has the datasets `real`, from prepare_cta.py, and `simulated`, from `mglia simulate --vessels`. The list is
WORK/training.json.
"""

import argparse
from pathlib import Path

from mglia_monai.utils.files import read_json, write_json

_PATCH_FRACTIONS = {"real": 0.6, "simulated": 0.4}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work_directory", type=Path)
    work_directory = parser.parse_args().work_directory
    entries = []
    for name, fraction in _PATCH_FRACTIONS.items():
        description = read_json(work_directory / name / "dataset.json")
        attributes = {key: description[key] for key in ("simulated", "vessel_labels")}
        attributes["weight"] = fraction / len(description["training"])
        for entry in description["training"]:
            entries.append({key: f"{name}/{path}" for key, path in entry.items()} | attributes)
    write_json(work_directory / "training.json", {"labels": description["labels"], "training": entries})


if __name__ == "__main__":
    main()
