"""Real head CTs and vascular label maps that the simulator composes scans on."""

import functools
from pathlib import Path

import numpy as np

from mglia_monai.anatomy.cranium import Cranium
from mglia_monai.geometry.volume import Volume
from mglia_monai.insertion.shapes import LabeledSac, extract_sacs
from mglia_monai.io.filenames import index_by_case_name, list_image_files
from mglia_monai.io.reader import read_scan, read_volume
from mglia_monai.runtime.process import map_in_threads
from mglia_monai.simulation.head import CAVITY_CENTER_MM
from mglia_monai.simulation.trees import Tree
from mglia_monai.utils.errors import InputError, wrap_read_errors

_REAL_HEAD_PROBABILITY = 0.8
_SYNTHETIC_TREE_PERIOD = 8
_MAX_CAVITY_OFFSET_MM = 25


class SourceAnatomy:
    """The real anatomy of a simulated dataset. Every file has its world origin at the circle of Willis.

    Some scans still get a synthetic head or tree, so that a network cannot overfit a few real ones.

    Args:
        heads: A directory of non-contrast head CTs.
        trees: A directory of label maps; see `Tree.from_labels`.

    Raises:
        InputError: `heads` or `trees` is not a directory with image files.
    """

    def __init__(self, heads: Path | None = None, trees: Path | None = None) -> None:
        self.head_paths = list(_index_files(heads, "heads").values())
        self.tree_paths = _index_files(trees, "trees")

    def get_patient(self, scan_index: int) -> str | None:
        """Return the name of a scan's tree, or None for a synthetic one. Trees are assigned round-robin."""
        synthetic_count, phase = divmod(scan_index, _SYNTHETIC_TREE_PERIOD)
        if not self.tree_paths or phase == _SYNTHETIC_TREE_PERIOD - 1:
            return None
        return list(self.tree_paths)[(scan_index - synthetic_count) % len(self.tree_paths)]

    def sample_head(self, rng: np.random.Generator) -> Volume | None:
        """Return a random head CT, or None for a synthetic head.

        Raises:
            InputError: The file is not a complete head with its origin at the circle of Willis.
        """
        if not self.head_paths or rng.random() >= _REAL_HEAD_PROBABILITY:
            return None
        path = self.head_paths[rng.integers(len(self.head_paths))]
        return _read_head(path, path.stat().st_mtime_ns)

    def load_tree(self, scan_index: int) -> Tree | None:
        """Return the tree of `get_patient(scan_index)`, or None for a synthetic one.

        Raises:
            InputError: The file is not a valid tree.
        """
        if (patient := self.get_patient(scan_index)) is None:
            return None
        path = self.tree_paths[patient]
        return _read_tree(path, path.stat().st_mtime_ns)

    def load_sacs(self) -> list[LabeledSac]:
        """Return the aneurysms of all trees, as shapes for insertion."""
        sacs_by_tree = map_in_threads(lambda path: extract_sacs(read_volume(path)), list(self.tree_paths.values()))
        return [sac for sacs in sacs_by_tree for sac in sacs]


def _index_files(directory: Path | None, parameter: str) -> dict[str, Path]:
    if directory is None:
        return {}
    if not (paths := list_image_files(directory)):
        raise InputError(f"{parameter} must be a directory with image files; got {directory}")
    return index_by_case_name(paths)


# The caches are per process, so that they outlive the tasks of a worker. `mtime_ns` invalidates a rewritten file.
@functools.lru_cache(4)
def _read_head(path: Path, mtime_ns: int) -> Volume:
    ct = read_scan(path).reorient()
    if (cranium := Cranium.from_scan(ct)) is not None:
        center_mm = cranium.cavity.grid.voxel_to_world(np.argwhere(cranium.cavity.voxels).mean(0))
        if np.linalg.norm(center_mm - CAVITY_CENTER_MM) <= _MAX_CAVITY_OFFSET_MM:
            return Volume(np.ascontiguousarray(ct.voxels), ct.affine)
    raise InputError(
        f"{path} has no cranial cavity centered within {_MAX_CAVITY_OFFSET_MM} mm of RAS {CAVITY_CENTER_MM.tolist()}; "
        "use a CT of a complete head with its world origin at the circle of Willis"
    )


@functools.lru_cache(8)
def _read_tree(path: Path, mtime_ns: int) -> Tree:
    labels = read_volume(path)
    with wrap_read_errors(str(path)):
        return Tree.from_labels(labels)
