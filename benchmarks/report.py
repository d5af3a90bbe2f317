"""Time the measurements, meshes and report of one scan: python benchmarks/report.py [IMAGE MASK]

By default, the scan is a simulated whole head with one aneurysm.
"""

import sys
import tempfile
import time
from pathlib import Path

from common import print_row

from mglia_monai.io.reader import read_scan, read_volume
from mglia_monai.io.scan import Scan
from mglia_monai.records.case_files import CaseFiles
from mglia_monai.records.findings_file import FindingsFile, ScanInfo, get_model_info
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.results.case_result import CaseResult
from mglia_monai.results.case_writer import write_case
from mglia_monai.simulation.scan import simulate_scan


def main() -> None:
    image, mask = (read_scan(sys.argv[1]), read_volume(Path(sys.argv[2]))) if sys.argv[1:] else simulate_scan(0)
    for title in ("First scan of a process", "Each further scan"):
        with tempfile.TemporaryDirectory() as directory_name:
            files = CaseFiles(Path(directory_name), "case")
            files.mask.touch()  # Writing the mask is timed as part of segmenting.
            start_time = time.perf_counter()
            scan = Scan(image.voxels, image.affine)
            description = FindingsFile(
                case=files.case,
                model=get_model_info({}),
                scan=ScanInfo(fingerprint=scan.compute_fingerprint()),
                mask_origin=MaskOrigin.GIVEN,
            )
            result = write_case(CaseResult.from_mask({"case": files.case}, scan, mask, description), files)
            seconds = time.perf_counter() - start_time
            byte_count = sum(path.stat().st_size for path in files.directory.rglob("*.*"))
        print_row(title, f"{seconds:.2f} s", f"{byte_count / 1e6:.2f} MB", f"{len(result.findings)} findings")


if __name__ == "__main__":
    main()
