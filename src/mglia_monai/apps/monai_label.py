"""Starting MONAI Label's stock `monaibundle` app on a copy of a bundle."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from mglia_monai.bundles.upgrade import upgrade_bundle
from mglia_monai.utils.bundle_paths import find_bundle, get_shipped_bundle
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import create_directory_atomically
from mglia_monai.utils.hashes import compute_file_hash

MODEL_NAME = "intracranial_aneurysm_cta_segmentation"

_APPS_DIRECTORY = ".mglia-label"
_APP_NAME_LENGTH = 12

# `monailabel start_server` allows every CORS origin, so that any web page could read the scans, and it fails if an
# environment variable restricts them.
_SERVER_SCRIPT = """
import sys, uvicorn
from monailabel.config import settings
settings.MONAI_LABEL_CORS_ORIGINS = [sys.argv[1]]
uvicorn.run("monailabel.app:app", host="127.0.0.1", port=settings.MONAI_LABEL_SERVER_PORT, access_log=False)
"""


def run_server(studies_directory: Path, bundle: Path | None, port: int) -> None:
    """Replace this process by a MONAI Label server on the loopback interface.

    Args:
        studies_directory: the directory of scans.
        bundle: as for `prepare_app`.
        port: the TCP port.

    Raises:
        InputError: if `studies_directory` or `bundle` is invalid, or MONAI Label is not installed.
    """
    if not studies_directory.is_dir():
        raise InputError(f"--studies must be a directory of scans or a result directory; got {studies_directory}")
    studies_directory = studies_directory.resolve()
    prefix = find_label_environment()
    app_directory = prepare_app(studies_directory, bundle, prefix / "monailabel" / "sample-apps" / "monaibundle")
    url = f"http://127.0.0.1:{port}"
    bundle_copy = _get_bundle_copy(app_directory)
    print(f"MONAI Label is starting at {url}. Training changes the bundle in {bundle_copy}.", flush=True)

    scripts_directory = prefix / ("Scripts" if os.name == "nt" else "bin")
    command = [str(scripts_directory / "python"), "-c", _SERVER_SCRIPT, url]
    environment = os.environ | {
        "PATH": f"{scripts_directory}{os.pathsep}{os.environ.get('PATH', '')}",  # Label trains with `python` from PATH.
        "PYTHONPATH": os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(app_directory)))),
        "MONAI_LABEL_APP_DIR": str(app_directory),
        "MONAI_LABEL_APP_CONF": json.dumps({"models": MODEL_NAME, "zoo_source": "local", "sam2": "false"}),
        "MONAI_LABEL_STUDIES": str(studies_directory),
        "MONAI_LABEL_SERVER_PORT": str(port),
    }
    if os.name != "nt":
        os.execve(command[0], command, environment)  # A signal to this process then reaches the server.
    raise SystemExit(subprocess.run(command, env=environment, check=False).returncode)


def prepare_app(studies_directory: Path, bundle: Path | None, stock_app_directory: Path) -> Path:
    """Find or create the app with a bundle's copy, and migrate the configs of that copy.

    Args:
        studies_directory: the directory of scans, which also holds the apps.
        bundle: the bundle; by default the copy that was trained last, or else the shipped bundle. An existing copy of
            it is reused, with the weights that were trained there.
        stock_app_directory: MONAI Label's `monaibundle` sample app.

    Returns:
        The app directory.
    """
    apps_directory = studies_directory / _APPS_DIRECTORY
    completed_rounds = list(apps_directory.glob(f"*/model/{MODEL_NAME}/rounds/*/before"))
    if bundle is None and completed_rounds:
        last_round = max(completed_rounds, key=lambda path: path.stat().st_mtime_ns)
        app_directory = apps_directory / last_round.relative_to(apps_directory).parts[0]
    else:
        bundle_root = find_bundle(bundle)
        app_directory = apps_directory / compute_file_hash(bundle_root / "models" / "model.pt")[:_APP_NAME_LENGTH]
        if not app_directory.exists():
            _create_app(app_directory, bundle_root, stock_app_directory)
    # Label builds the inferer without the config's `initialize`, which would otherwise migrate it in memory.
    upgrade_bundle(_get_bundle_copy(app_directory))
    return app_directory


def find_label_environment() -> Path:
    """Return the prefix of this environment if it has MONAI Label, or else that of `make install-label`.

    Raises:
        InputError: if neither has MONAI Label.
    """
    if importlib.util.find_spec("monailabel"):
        return Path(sys.prefix)
    prefix = get_shipped_bundle().parent / os.environ.get("LABEL_VENV", ".venv-label")
    if not (prefix / "monailabel").is_dir():
        raise InputError(f"MONAI Label is not installed in {prefix}; run `make install-label` in the checkout")
    return prefix


def _create_app(app_directory: Path, bundle_root: Path, stock_app_directory: Path) -> None:
    with create_directory_atomically(app_directory) as temporary_directory:
        shutil.copytree(stock_app_directory, temporary_directory, dirs_exist_ok=True)
        bundle_copy = _get_bundle_copy(temporary_directory)
        ignored = shutil.ignore_patterns("backups", "mglia_monai", "rounds")
        # `copyfile` drops the file modes, because an installed bundle may be read-only.
        shutil.copytree(bundle_root, bundle_copy, copy_function=shutil.copyfile, ignore=ignored)
        if (bundle_copy / "configs" / "train.yaml").is_file():
            # Label prefers the JSON, which is generated from the YAML that users edit.
            (bundle_copy / "configs" / "train.json").unlink(missing_ok=True)


def _get_bundle_copy(app_directory: Path) -> Path:
    return app_directory / "model" / MODEL_NAME
