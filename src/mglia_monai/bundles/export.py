"""Export of a self-contained bundle for MONAI's model zoo and the Hugging Face Hub."""

import re
import shutil
from pathlib import Path
from typing import Any

from mglia_monai.bundles.configs import CONFIG_TYPES, read_config
from mglia_monai.bundles.licenses import has_apache_license, separate_weights_license
from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.bundles.metadata import (
    PACKAGES_BY_VERSION_KEY,
    REFERENCES,
    describe_authors,
    get_default_identity,
    get_package_versions,
    read_metadata,
    write_metadata,
)
from mglia_monai.bundles.model_card import MODEL_CARD_FILE, complete_model_card
from mglia_monai.bundles.network_formats import write_onnx, write_torchscript
from mglia_monai.bundles.weights import WEIGHTS_FILE
from mglia_monai.bundles.writing import COPIED_CONFIG_FILES, remove_private_settings
from mglia_monai.utils.bundle_paths import find_bundle, get_shipped_bundle
from mglia_monai.utils.errors import InputError, unwrap_input_errors
from mglia_monai.utils.files import copy_file, create_directory_atomically, write_json, write_text

PACKAGE_DIRECTORY = "mglia_monai"

# MONAI adds the bundle's root to `sys.path` only after `initialize`, and `monai.bundle.load` never does. No code of
# this package is importable before this step, so it is an expression.
_ADD_ROOT_TO_PATH = (
    "$__import__('sys').path.insert(1, str(next(owner.config_root_path.resolve().parent"
    " for owner in (entry.frame.f_locals.get('self') for entry in __import__('inspect').stack(0))"
    " if isinstance(owner, monai.bundle.ConfigWorkflow))))"
)
_FILE_NAME_PART = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,95}")


def export_bundle(
    bundle: str | Path | None,
    output_directory: Path,
    name: str | None = None,
    version: str | None = None,
    authors: str | None = None,
) -> Path:
    """Write `output_directory/<name>` and `<name>_v<version>.zip`, which run without this package installed.

    Args:
        bundle: the bundle to export; None for the shipped one.
        output_directory: receives the directory and the archive.
        name: replaces the bundle's name.
        version: replaces the bundle's version.
        authors: replaces the bundle's authors.

    Returns:
        The root directory of the exported bundle.

    Raises:
        InputError: if the bundle cannot be loaded, `name` or `version` is invalid, or an output exists.
    """
    source_root = find_bundle(bundle)
    parser = create_inference_parser(bundle, device="cpu")
    with unwrap_input_errors():
        network = parser.get_parsed_content("network")
    metadata = _create_metadata(source_root, name, version, authors)
    bundle_root = output_directory / metadata["name"]
    archive_path = output_directory / f"{metadata['name']}_v{metadata['version']}.zip"
    for path in (bundle_root, archive_path):
        if path.exists():
            raise InputError(f"{path} already exists. Remove it, or choose another output directory or `--name`.")

    with create_directory_atomically(bundle_root) as root:
        # Only listed files are copied: the `rounds` and `backups` of a bundle contain case names and paths.
        for file_name in ("LICENSE", WEIGHTS_FILE, *COPIED_CONFIG_FILES):
            copy_file(source_root / file_name, root / file_name)
        for path in (source_root / "docs").rglob("*"):
            if path.is_file():
                copy_file(path, root / path.relative_to(source_root))
        separate_weights_license(root)
        copy_package(root)
        write_metadata(root, metadata)
        _write_configs(root, source_root)
        _write_requirements(root, metadata)
        _write_model_cards(root, metadata)
        write_torchscript(network, root, metadata)
        write_onnx(network, root, len(parser.get_parsed_content("windows_hu")))
        Path(shutil.make_archive(str(root), "zip", root.parent, root.name)).replace(archive_path)
    return bundle_root


def copy_package(bundle_root: Path) -> None:
    """Copy this package's source, without the shipped bundle, into `bundle_root`."""
    ignored = shutil.ignore_patterns("__pycache__", "shipped")
    shutil.copytree(Path(__file__).parents[1], bundle_root / PACKAGE_DIRECTORY, ignore=ignored)


def _create_metadata(source_root: Path, name: str | None, version: str | None, authors: str | None) -> dict[str, Any]:
    metadata = read_metadata(source_root)
    shipped = read_metadata(get_shipped_bundle())
    has_shipped_weights = metadata["weights_sha256"] == shipped["weights_sha256"]
    if not has_shipped_weights:
        # Bundles that earlier releases trained have the version and the authors of the shipped bundle.
        identity = get_default_identity(metadata["weights_sha256"])
        if metadata["authors"] == shipped["authors"]:
            metadata |= identity
        elif metadata["name"] == shipped["name"] and metadata["version"] in shipped["changelog"]:
            metadata["version"] = identity["version"]
    for key, option, value in (("name", "--name", name), ("version", "--bundle-version", version)):
        metadata[key] = metadata[key] if value is None else value
        if not _FILE_NAME_PART.fullmatch(metadata[key]):
            raise InputError(
                f"The bundle's {key} {metadata[key]!r} cannot be part of a file name. Pass `{option}` with up to 96 "
                "letters, digits and `._+-`, starting with a letter or digit."
            )
    if not has_shipped_weights and metadata["name"] == shipped["name"] and metadata["version"] in shipped["changelog"]:
        raise InputError(
            f"{metadata['name']} {metadata['version']} is a release of the shipped bundle, but {source_root} has other "
            "weights. Pass another `--name` or `--bundle-version`."
        )
    if authors:
        metadata |= describe_authors(authors)
    if metadata["version"] not in metadata["changelog"]:
        metadata["changelog"] = {metadata["version"]: f"Trained on {metadata['trained_on']}"}
    metadata["references"] = list(dict.fromkeys([*REFERENCES, *metadata.get("references", [])]))
    # The export contains this release's code, so it has this release's requirements.
    return metadata | get_package_versions() | {"required_packages_version": shipped["required_packages_version"]}


def _write_configs(bundle_root: Path, source_root: Path) -> None:
    for config_type in CONFIG_TYPES:
        defaults = read_config(get_shipped_bundle(), config_type)
        config = remove_private_settings(read_config(source_root, config_type), defaults)
        steps = [_ADD_ROOT_TO_PATH, *(step for step in config.get("initialize", []) if step != _ADD_ROOT_TO_PATH)]
        write_json(bundle_root / "configs" / f"{config_type}.json", config | {"initialize": steps})


def _write_requirements(bundle_root: Path, metadata: dict[str, Any]) -> None:
    versions = {package: metadata[key] for key, package in PACKAGES_BY_VERSION_KEY.items()}
    versions |= metadata["required_packages_version"]
    write_text(bundle_root / "requirements.txt", "".join(f"{name}=={versions[name]}\n" for name in sorted(versions)))


def _write_model_cards(bundle_root: Path, metadata: dict[str, Any]) -> None:
    """Complete `docs/README.md`, and write the Hub's card, which is the same text with front matter, in the root."""
    path = bundle_root / MODEL_CARD_FILE
    existing_card = path.read_text(encoding="utf-8") if path.is_file() else ""
    card = complete_model_card(existing_card, metadata, read_config(bundle_root, "inference"))
    write_text(path, card)
    license_fields = (
        "apache-2.0" if has_apache_license(bundle_root) else "other\nlicense_name: see-license\nlicense_link: LICENSE"
    )
    front_matter = f"---\ntags:\n- monai\n- medical\nlibrary_name: monai\nlicense: {license_fields}\n---\n"
    write_text(bundle_root / "README.md", front_matter + card)
    # `push_to_hf_hub` also copies the card to the root, so its images must resolve from both directories.
    for image_name in re.findall(r"!\[[^]]*]\(([\w.-]+)\)", card):
        if (path.parent / image_name).is_file():
            copy_file(path.parent / image_name, bundle_root / image_name)
