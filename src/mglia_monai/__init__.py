"""MGLIA-Net as a MONAI bundle: detects and segments intracranial aneurysms in head CT angiography."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from mglia_monai._version import __version__
from mglia_monai.utils.errors import InputError

if TYPE_CHECKING:
    from mglia_monai.apps.segment import Segmenter

__all__ = ["InputError", "Segmenter", "__version__"]


def __getattr__(name: str) -> Any:
    # These imports are lazy because importing MONAI takes seconds, which would delay `mglia --help`.
    if name == "Segmenter":
        from mglia_monai.apps.segment import Segmenter

        return Segmenter
    if name == "process":
        # The first `initialize` step of every config up to 0.4.0. `prepare_workflow` migrates the rest of it.
        from mglia_monai.bundles.invocation import prepare_workflow

        return SimpleNamespace(report_input_errors_plainly=prepare_workflow)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
