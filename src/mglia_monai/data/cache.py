"""The scan cache: each case is decoded once, and memory-mapped from then on."""

import hashlib
import logging
import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from mglia_monai.data.case_validation import CaseStatistics, load_validated_case
from mglia_monai.data.cases import get_case_name
from mglia_monai.data.labeled_scan import LabeledScan
from mglia_monai.data.sampling_points import POINT_TYPES
from mglia_monai.geometry.lesions import Lesion
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.labels import LabelValues
from mglia_monai.io.reader import compute_content_hash, count_voxels, read_scan
from mglia_monai.records.case import Case
from mglia_monai.runtime import distributed
from mglia_monai.runtime.process import map_in_threads
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import read_json, replace_atomically, write_json, write_text
from mglia_monai.utils.hashes import compute_file_hash, compute_short_hash

SCANS_DIRECTORY = "scans"
CACHE_FILE_PATTERN = re.compile(
    r"(?:\.[0-9a-f]{8}\.)?(?P<entry>[0-9a-f]{32}(?:-[0-9a-f]{12})?-\d+)\.(?:(?:parts\.|classes\.)?npy|json|sha256|txt)"
)
"""Matches the name of every file that any version of the cache writes, including interrupted writes."""

_FORMAT_VERSION = 4  # Part of every file name. Increment it when the files, or the checks before writing them, change.
_KEY_LENGTH = 32
_IMAGE_SUFFIX = ".npy"
_CLASSES_SUFFIX = ".classes.npy"
_FIELDS_SUFFIX = ".parts.npy"
_STATISTICS_SUFFIX = ".json"
_CHECKSUM_SUFFIX = ".sha256"
_HASHING_BYTES = 2**20
_DECODING_BYTES_PER_VOXEL = 16

logger = logging.getLogger(__name__)


def get_cache_root(cache_directory: str | Path | None = None) -> Path:
    """Return `cache_directory`, or the user's cache directory for this package if it is None."""
    return user_cache_path("mglia-monai") if cache_directory is None else Path(str(cache_directory)).expanduser()


@dataclass(frozen=True)
class CachedScan:
    """The files of one cached case.

    Attributes:
        case: the case name.
        directory: where the files are.
        key: a hash of the image, the label and the aneurysm values. Runs record it, so its definition cannot change.
        class_key: a hash of the other settings that affect the entry, with a leading hyphen; empty without any.
    """

    case: str
    directory: Path
    key: str
    class_key: str = ""

    @property
    def statistics(self) -> CaseStatistics:
        """The statistics from when the case was decoded."""
        content = read_json(self.get_path(_STATISTICS_SUFFIX))
        return CaseStatistics(**content | {"label_values": LabelValues(*content["label_values"])})

    def get_path(self, suffix: str) -> Path:
        """Return the path of the entry's file with `suffix`."""
        return self.directory / f"{self.key}{self.class_key}-{_FORMAT_VERSION}{suffix}"

    def is_intact(self) -> bool:
        """Return whether the entry is complete and matches its checksum. This reads all of its files."""
        checksum_path = self.get_path(_CHECKSUM_SUFFIX)
        if not checksum_path.is_file():
            return False
        if checksum_path.read_bytes() != self._compute_checksum().encode():
            logger.warning("The cache entry of %s is damaged, so the case is decoded again.", self.case)
            return False
        return True

    def open(self) -> LabeledScan:
        """Memory-map the scan. No file stays open between samples, so memory does not grow with the dataset.

        Raises:
            InputError: if the entry has been deleted or truncated since it was verified.
        """
        fields = self._map_array(_FIELDS_SUFFIX)
        image = Volume(self._map_array(_IMAGE_SUFFIX), fields["affine"])
        lesion_indices = np.split(fields["lesion_indices"], fields["lesion_ends"])[:-1]
        return LabeledScan(
            image=image,
            downsampled=Volume(fields["downsampled"], fields["downsampled_affine"]),
            lesions=[Lesion(indices, image.grid) for indices in lesion_indices],
            points_mm={point_type: fields[point_type] for point_type in POINT_TYPES},
            classes=Volume(self._map_array(_CLASSES_SUFFIX), image.affine) if fields["has_classes"] else None,
            has_vessel_labels=bool(fields["has_vessel_labels"]),
        )

    def write(self, scan: LabeledScan, statistics: CaseStatistics) -> None:
        """Write the entry. Its checksum is written last, and marks it as complete."""
        fields = scan.points_mm | {
            "lesion_indices": np.concatenate([np.zeros((0, 3), int), *(lesion.indices for lesion in scan.lesions)]),
            "lesion_ends": np.cumsum([len(lesion.indices) for lesion in scan.lesions], dtype=int),
            "affine": scan.image.affine,
            "downsampled_affine": scan.downsampled.affine,
            "downsampled": scan.downsampled.voxels,
            "has_classes": np.array(scan.classes is not None),
            "has_vessel_labels": np.array(scan.has_vessel_labels),
        }
        # A structured array can be memory-mapped, whereas opening an .npz archive takes longer than sampling a patch.
        dtype = [(name, array.dtype, array.shape) for name, array in fields.items()]
        self._write_array(_FIELDS_SUFFIX, np.array(tuple(fields.values()), dtype))
        self._write_array(_IMAGE_SUFFIX, np.asfortranarray(scan.image.voxels))
        if scan.classes is not None:
            self._write_array(_CLASSES_SUFFIX, np.asfortranarray(scan.classes.voxels))
        write_json(self.get_path(_STATISTICS_SUFFIX), asdict(statistics))
        write_text(self.get_path(_CHECKSUM_SUFFIX), self._compute_checksum())

    def _map_array(self, suffix: str) -> np.ndarray:
        try:
            return np.asarray(np.load(self.get_path(suffix), mmap_mode="c"))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"the cache entry of {self.case} in {self.directory} was deleted or damaged during the run; "
                "repeat the command to rebuild it and resume"
            ) from error

    def _write_array(self, suffix: str, array: np.ndarray) -> None:
        with replace_atomically(self.get_path(suffix)) as temporary_path:
            temporary_path.touch(mode=0o600)  # The directory may predate the cache and be readable by others.
            np.save(temporary_path, array)

    def _compute_checksum(self) -> str:
        paths = map(self.get_path, (_FIELDS_SUFFIX, _IMAGE_SUFFIX, _CLASSES_SUFFIX, _STATISTICS_SUFFIX))
        return " ".join(compute_file_hash(path) if path.is_file() else "absent" for path in paths)


class ScanCache:
    """Decoded cases on disk, keyed by the content of their files, so that runs share them and edits are detected.

    The entries are patient images, so only their owner can read them.

    Args:
        cache_dir: the cache's root directory; by default, the user's cache directory.
        force: whether to accept unsuitable scans and labels that lie off the enhanced vessels.
    """

    def __init__(self, cache_dir: str | Path | None = None, force: bool = False) -> None:
        self.directory = get_cache_root(cache_dir) / SCANS_DIRECTORY
        self.force = force
        self._keys: dict[str, str] = {}
        self._verified_paths: set[Path] = set()

    def load_entries(self, cases: list[Case]) -> list[CachedScan]:
        """Return an entry for each case, decoding those that are missing or damaged. All ranks must call this.

        Raises:
            InputError: if the disk has too little space, or with a line for each case that cannot be decoded.
        """
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        new_cases = distributed.partition_by_rank([case for case in cases if _get_identity(case) not in self._keys])
        new_keys = map_in_threads(self._compute_key, new_cases, bytes_per_scan=_HASHING_BYTES)
        self._keys.update(distributed.all_gather(list(zip(map(_get_identity, new_cases), new_keys, strict=True))))
        entries = [
            CachedScan(get_case_name(case), self.directory, self._keys[_get_identity(case)], _compute_class_key(case))
            for case in cases
        ]
        pairs = list(zip(entries, cases, strict=True))
        self._build_entries(distributed.partition_by_rank(pairs))
        self._build_entries(pairs if distributed.get_local_rank() == 0 else [])  # Hosts may have separate caches.
        return entries

    def compute_fingerprints(self, cases: list[Case]) -> dict[str, str]:
        """Return the fingerprint of each readable scan by case name, caching no voxels. All ranks must call this."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        rank_cases = distributed.partition_by_rank(cases)
        results = map_in_threads(self._compute_fingerprint, rank_cases, "Checking held-out scans")
        return dict(filter(None, distributed.all_gather(results)))

    def _compute_fingerprint(self, case: Case) -> tuple[str, str] | None:
        try:
            path = self.directory / f"{compute_content_hash(case['image'])[:_KEY_LENGTH]}-{_FORMAT_VERSION}.txt"
            text = path.read_text("ascii", "replace") if path.is_file() else ""
            fingerprint, _, checksum = text.partition(" ")
            if checksum != compute_short_hash(fingerprint):
                fingerprint = read_scan(case["image"]).compute_fingerprint()
                write_text(path, f"{fingerprint} {compute_short_hash(fingerprint)}")
        except InputError as error:
            logger.warning("The held-out case %s is not checked for duplicates: %s", get_case_name(case), error)
            return None
        return get_case_name(case), fingerprint

    def _compute_key(self, case: Case) -> str:
        # Stored runs compare this `repr`'s hash: even a tuple in place of a list would prevent them from resuming.
        content_hashes = [compute_content_hash(case["image"]), compute_content_hash(str(case["label"]))]
        text = repr((content_hashes, case.get("label_values"), self.force))
        return hashlib.sha256(text.encode()).hexdigest()[:_KEY_LENGTH]

    def _build_entries(self, pairs: Sequence[tuple[CachedScan, Case]]) -> None:
        pairs = [pair for pair in pairs if pair[0].get_path(_CHECKSUM_SUFFIX) not in self._verified_paths]
        intact = map_in_threads(CachedScan.is_intact, [entry for entry, _ in pairs], bytes_per_scan=_HASHING_BYTES)
        missing = [pair for pair, is_intact in zip(pairs, intact, strict=True) if not is_intact]
        voxel_counts = [_count_case_voxels(case) for _, case in missing]
        self._require_disk_space([case for _, case in missing], voxel_counts)
        bytes_per_scan = _DECODING_BYTES_PER_VOXEL * max(voxel_counts, default=0)
        errors = map_in_threads(lambda pair: self._decode_case(*pair), missing, "Caching", bytes_per_scan)
        if messages := distributed.all_gather([error for error in errors if error]):
            raise InputError("\n".join(messages))
        self._verified_paths.update(entry.get_path(_CHECKSUM_SUFFIX) for entry, _ in pairs)

    def _require_disk_space(self, cases: list[Case], voxel_counts: list[int]) -> None:
        required_bytes = sum(
            count * (3 if len(case.get("class_values", ())) > 1 else 2)  # int16 HU, and possibly uint8 classes.
            for case, count in zip(cases, voxel_counts, strict=True)
        )
        free_bytes = shutil.disk_usage(self.directory).free
        if required_bytes > free_bytes:
            raise InputError(
                f"the cache needs up to {required_bytes / 1e9:.1f} GB, and {self.directory} has "
                f"{free_bytes / 1e9:.1f} GB free; run `mglia cache clear`, or choose another directory with --cache_dir"
            )

    def _decode_case(self, entry: CachedScan, case: Case) -> str | None:
        """Write `entry`, or return the error message, so that one run reports every invalid case."""
        try:
            image, classes, statistics = load_validated_case(case, self.force, "--force True")
            entry.write(LabeledScan.from_classes(image, classes, case.get("has_complete_vessels", False)), statistics)
        except InputError as error:
            return f"{entry.case}: {error}"
        return None


def _get_identity(case: Case) -> str:
    return repr((case["image"], case["label"], case.get("label_values")))


def _compute_class_key(case: Case) -> str:
    if not case.get("class_values"):
        return ""
    settings = (
        sorted(case["class_values"].items()),
        case.get("has_complete_vessels"),
        case.get("has_requested_values"),
    )
    return f"-{compute_short_hash(repr(settings))}"


def _count_case_voxels(case: Case) -> int:
    try:
        return count_voxels(case["image"])
    except InputError:
        return 0  # Decoding reports this error together with those of the other cases.
