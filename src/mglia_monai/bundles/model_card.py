"""Model cards with the sections of MONAI's model zoo."""

import re
from typing import Any

from mglia_monai.bundles.licenses import DATA_TERMS_FILE

MODEL_CARD_FILE = "docs/README.md"

_IDENTITY_LINE = re.compile(r"^Bundle `.*`, version .*\n\n?", re.MULTILINE)


def complete_model_card(card: str, metadata: dict[str, Any], inference_config: dict[str, Any]) -> str:
    """Return `card` with the bundle's name, version and authors under its title, and every standard section.

    Args:
        card: the existing Markdown, whose sections are preserved; empty to generate a new card.
        metadata: the bundle's metadata.
        inference_config: the bundle's inference config.
    """
    title, _, body = _IDENTITY_LINE.sub("", card or f"# {metadata['task']}\n").partition("\n")
    identity = f"Bundle `{metadata['name']}`, version {metadata['version']}. Authors: {metadata['authors']}."
    headings = {heading.strip().lower() for heading in re.findall(r"^#+ (.*)$", body, re.MULTILINE)}
    sections = [
        f"## {heading}\n\n{text}"
        for heading, text in _generate_sections(metadata, inference_config).items()
        if heading.lower() not in headings
    ]
    return "\n\n".join(filter(None, [title, identity, body.strip(), *sections])) + "\n"


def _generate_sections(metadata: dict[str, Any], inference_config: dict[str, Any]) -> dict[str, str]:
    data_format = metadata["network_data_format"]
    windows = ", ".join(data_format["inputs"]["image"]["channel_def"].values())
    return {
        "Model Overview": f"{metadata['description']}\n\n{metadata['intended_use']}",
        "Data": f"Trained on {metadata['trained_on']}. The terms are in `{DATA_TERMS_FILE}`.",
        "Training configuration": (
            f"{metadata.get('training_steps', 0):,} steps. `configs/train.json` has all settings.\n\n"
            "### Input\n\nA head CTA in Hounsfield units, as NIfTI, NRRD, MetaImage or DICOM. The inferer samples "
            f"sliding windows from it, with one channel for each intensity window: {windows}.\n\n"
            f"### Output\n\n{metadata['pred_classes']}. Inference writes a mask on the scan's grid (0 background, "
            f"1 aneurysm) of the lesions that score above {inference_config.get('threshold')}, and their measurements."
        ),
        "Performance": _format_metrics(metadata["eval_metrics"]),
        "Installation": (
            "An exported bundle contains its own code. With Python 3.14, in its root directory:\n\n"
            "    python -m pip install -r requirements.txt\n\n"
            "Other bundles need the package `mglia-monai`."
        ),
        "MONAI Bundle Commands": (
            "    python -m monai.bundle run --config_file configs/inference.json --dataset_dir SCANS --output_dir OUT\n"
            "    python -m monai.bundle run --config_file configs/evaluate.json --dataset_dir DATASET\n"
            "    python -m monai.bundle run --config_file configs/train.json --dataset_dir DATASET --finetune ."
        ),
        "References": "\n".join(f"{number}. {text}" for number, text in enumerate(metadata["references"], 1)),
        "License": f"See `LICENSE`. The terms in `{DATA_TERMS_FILE}` apply to the weights.",
    }


def _format_metrics(metrics: dict[str, float]) -> str:
    if not metrics:
        return "These weights were not validated."
    rows = "\n".join(f"| `{name}` | {value:.4g} |" for name, value in metrics.items())
    return (
        "These validation scans selected the weights and the threshold, so the metrics are optimistic.\n\n"
        f"| Metric | Value |\n|---|---|\n{rows}"
    )
