"""The suitability check as MONAI transforms."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict
from typing import Any

from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform

from mglia_monai.data.suitability import validate_scan
from mglia_monai.io.scan import Scan


class CheckScan(Transform):
    """Reject a scan that is not a head CTA in Hounsfield units, and store warnings in `meta["diagnostics"]`.

    Args:
        force: run an unsuitable scan with a warning.
    """

    def __init__(self, force: bool = False) -> None:
        self.force = force

    def __call__(self, data: MetaTensor) -> MetaTensor:
        """Return the (1, X, Y, Z) int16 scan `data`, with its metadata updated in place.

        Raises:
            InputError: if the scan is unsuitable and `force` is false.
        """
        data.meta["diagnostics"] = asdict(validate_scan(Scan.from_tensor(data), self.force))
        return data


class CheckScand(MapTransform):
    """Dictionary-based `CheckScan`. It also stores the warnings under `result`, which MONAI Label sends to its client.

    Args:
        keys: the keys of the scans.
        force: run an unsuitable scan with a warning.
    """

    def __init__(self, keys: KeysCollection, force: bool = False) -> None:
        super().__init__(keys)
        self.check = CheckScan(force)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        scans = {key: self.check(data[key]) for key in self.key_iterator(data)}
        warnings = [warning for scan in scans.values() for warning in scan.meta["diagnostics"]["warnings"]]
        return {**data, **scans, "result": {"warnings": warnings}}
