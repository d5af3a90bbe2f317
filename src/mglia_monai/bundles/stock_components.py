"""Config changes that let MONAI's own networks and inferers work from an overlay that sets only that one entry."""

from typing import Any

_BLOCK_SIZE_VOXELS = 8
_WIDE_MARGIN_PATCH_SIZE_VOXELS = 64


def wrap_stock_inferer(config: dict[str, Any]) -> None:
    """If `inferer` is one of MONAI's, wrap it in `InfererAdapter`, in place."""
    inferer = config.get("inferer")
    target = inferer.get("_target_") if isinstance(inferer, dict) else None
    is_stock = isinstance(target, str) and ("." not in target or target.startswith("monai."))
    if is_stock and config.keys() >= {"spacing_mm", "windows_hu"}:
        config["inferer"] = {
            "_target_": "mglia_monai.inferers.InfererAdapter",
            "inferer": inferer,
            "spacing_mm": "@spacing_mm",
            "windows_hu": "@windows_hu",
        }


def match_windows_to_patches(config: dict[str, Any], default_inferer: dict[str, Any]) -> None:
    """Give a network of another package inference windows of its training patch size, in place.

    Such a network may accept only some sizes, and its normalization layers may make its output depend on the size.

    Args:
        config: a training config.
        default_inferer: the `inferer` entry of `train.yaml`. Any other entry is the user's choice, and is preserved.
    """
    patch_size = config["sampler"].get("size")
    is_stock = not str(config["network_def"].get("_target_")).startswith("mglia_monai.")
    if not is_stock or config["inferer"] != default_inferer or not isinstance(patch_size, list | tuple):
        return
    window_size = max(min(patch_size) // _BLOCK_SIZE_VOXELS, 2) * _BLOCK_SIZE_VOXELS
    margin = _BLOCK_SIZE_VOXELS if window_size >= _WIDE_MARGIN_PATCH_SIZE_VOXELS else _BLOCK_SIZE_VOXELS // 2
    plan = default_inferer["plan"] | {"core": window_size - 2 * margin, "halo": margin, "shrink": False}
    config["inferer"] = default_inferer | {"plan": plan, "context": None, "close_up": None}
