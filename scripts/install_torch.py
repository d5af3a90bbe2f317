"""Install PyTorch packages into the running environment: the CPU builds, unless the machine has an NVIDIA GPU.

    python scripts/install_torch.py torch==2.15.0

On Linux, PyPI's builds bring several gigabytes of CUDA libraries. On macOS and Windows they are the CPU builds.
"""

import os
import shutil
import subprocess
import sys

CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def run_pip_install(*arguments: str) -> bool:
    return subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=False).returncode == 0


def install_packages(pins: list[str]) -> bool:
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        # If pip is configured for a mirror or a wheelhouse, no other index is queried.
        has_custom_index = any(name in os.environ for name in ("PIP_FIND_LINKS", "PIP_INDEX_URL", "PIP_NO_INDEX"))
        source = [] if has_custom_index else ["--extra-index-url", CPU_INDEX]
        if run_pip_install("--retries", "1", *(f"{pin}+cpu" for pin in pins), *source):
            return True
        print("No CPU build of PyTorch can be reached, so installing the default build.", file=sys.stderr)
    return run_pip_install(*pins)


if __name__ == "__main__":
    sys.exit(0 if install_packages(sys.argv[1:]) else 1)
