"""The commands of docs/paper.md, verbatim, on a small simulated dataset in the layout of the paper's dataset."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import read_rows

from mglia_monai.io.writer import to_nifti
from mglia_monai.simulation.scan import simulate_scan

PAGE_PATH = Path(__file__).parents[1] / "docs" / "paper.md"
# The subset, case and directory of each scan, by table.
SCANS = {
    "internal": [
        *[("train", f"Tr000{number}", f"internal_Tr0{number}") for number in (1, 2, 3)],
        *[("test", f"Ts000{number}", f"internal_Ts0{number}") for number in (1, 2)],
    ],
    "external": [("external_test_A", "ExtA0001", "external/A"), ("external_test_B", "ExtB0001", "some name")],
}
NEGATIVE_CASE = "Ts0002"
TRAINING_OPTIONS = (
    "--max_epochs 1 --steps_per_epoch 1 --batch_size 2 --sampler#size [32,32,32] --spacing_mm 1.0 "
    "--inferer#compiled False"
)


def write_large_ia_dataset(directory):
    for table_name, scans in SCANS.items():
        rows = ["subset,instance_id,institution_id,age,gender,is_ruptured,num_IAs"]
        for index, (subset, case, scan_directory) in enumerate(scans):
            aneurysm_count = int(case != NEGATIVE_CASE)
            rows.append(f"{subset},{case},1,60,F,0,{aneurysm_count}")
            volumes = simulate_scan([index, len(table_name) + len(scans)], aneurysm_count, (32, 32, 32))
            for volume, subdirectory in zip(volumes, (scan_directory, f"{table_name}_annotation"), strict=True):
                (directory / subdirectory).mkdir(parents=True, exist_ok=True)
                to_nifti(volume).to_filename(directory / subdirectory / f"{case}.nii.gz")
        (directory / f"{table_name}_instances.csv").write_bytes("\r\n".join(rows).encode())
    return directory


@pytest.mark.skipif(not shutil.which("bash"), reason="the documented commands need bash")
def test_documented_commands_compare_four_networks(tmp_path):
    (commands,) = re.findall(r"```bash\n(.*?)```", PAGE_PATH.read_text(encoding="utf-8"), re.DOTALL)
    environment = os.environ | {
        "DATA": str(write_large_ia_dataset(tmp_path / "Large IA")),
        "TRAINING": TRAINING_OPTIONS,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }

    subprocess.run(["bash", "-e", "-c", commands], cwd=tmp_path, env=environment, check=True)

    metrics = json.loads((tmp_path / "tables" / "metrics.json").read_text())
    names = [set_metrics["name"] for set_metrics in (metrics, *metrics["compared"])]
    assert names == ["mglia_net", "unet", "headxnet", "glia_net"]
    counts = {
        name: (values["scan"]["count"], values["lesion"]["count"]) for name, values in metrics["by_subset"].items()
    }
    assert counts == {"test": (2, 1), "external_test_a": (1, 1), "external_test_b": (1, 1)}
    assert metrics["voxel"]["auc"] is not None
    assert metrics["left_out"]["trained_on"] == []
    split_rows = read_rows(tmp_path / "runs" / "unet", "split.csv")
    assert {row["case"] for row in split_rows if row["role"] != "held out"} == {"Tr0001", "Tr0002", "Tr0003"}
