"""The argument parser of the `mglia` command."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mglia_monai._version import __version__
from mglia_monai.cli import commands
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.shards import parse_shard

_MAX_PORT = 65535
_MIN_FIELD_OF_VIEW_MM = 32

type AddArgument = Callable[..., argparse.Action]


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. In its result, `run_command` is a function, and the other values are its arguments."""
    parser = argparse.ArgumentParser(
        prog="mglia", description="Detect and segment intracranial aneurysms in head CTA. For research use only."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, function: Callable[..., None], description: str) -> AddArgument:
        subparser = subparsers.add_parser(name, help=description, description=description)
        subparser.set_defaults(run_command=function)
        return subparser.add_argument

    _add_segment_options(add_command("segment", commands.segment_scans, "segment scans"))
    _add_measure_options(
        add_command("measure", commands.measure_masks, "measure a mask, or the corrections in a result directory")
    )
    add = add_command("sources", commands.print_source_table, "print the path of the table that maps cases to scans")
    add("directory", type=Path, metavar="OUT", help="the output directory of segment, measure, check or training")

    _add_check_options(add_command("check", commands.check_dataset, "validate a dataset before training on it"))
    _add_evaluate_options(add_command("evaluate", commands.evaluate_masks, "score masks against labels"))
    _add_simulate_options(add_command("simulate", commands.simulate_dataset, "write simulated scans with labels"))
    _add_insert_options(add_command("insert", commands.insert_aneurysms, "insert labeled aneurysms into real CTA"))

    add = add_command("cache", commands.manage_cache, "list or delete the scans that training has cached")
    add("action", choices=("list", "clear"))
    add(
        "--cache-dir", "--cache_dir", dest="cache_directory", type=Path, metavar="DIR", help="default: the user's cache"
    )

    add = add_command("import-glianet", commands.import_glianet, "create a bundle from GLIA-Net's published checkpoint")
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="checkpoint-0245700.pt")
    _add_output_option(add, "a new directory for the bundle")

    add = add_command("export", commands.export_bundle, "write a self-contained bundle in the model zoo's format")
    _add_output_option(add, "receives the bundle and its ZIP archive")
    add("--bundle", type=Path, metavar="B", help="default: the shipped bundle")
    add("--name", metavar="N", help="the name in the exported metadata; default: the bundle's")
    add("--bundle-version", dest="version", metavar="V", help="the version there, such as 1.0.0; default: the bundle's")
    add("--authors", metavar="A", help="the authors there; default: the bundle's")

    add = add_command("upgrade", commands.upgrade_bundle, "rewrite the configs of a bundle from a previous release")
    add("bundle", type=Path, metavar="BUNDLE", help="its previous configs are kept in backups/")

    add = add_command("label", commands.start_label_server, "start MONAI Label locally, with a copy of a bundle")
    add(
        "--studies", required=True, type=Path, metavar="D", help="a directory of scans, or a result directory to review"
    )
    add("--bundle", type=Path, metavar="B", help="default: the bundle last trained in D, or else the shipped one")
    add("--port", type=_create_integer_parser(1, _MAX_PORT), default=8000, metavar="P", help="default: 8000")

    add_command("bundle", commands.print_shipped_bundle, "print the directory of the shipped bundle")
    return parser


def _add_segment_options(add: AddArgument) -> None:
    add("inputs", nargs="+", type=Path, metavar="INPUT", help="a scan, DICOM, a directory of either, or a dataset")
    _add_output_option(add, "receives a directory for each case, and findings.csv")
    add("--bundle", action="append", type=Path, metavar="B", help="default: the shipped bundle; repeat it to average")
    _add_flag(add, "--exhaustive", "compute every window, including air, face, neck and chest")
    add(
        "--threshold",
        type=_parse_score,
        metavar="T",
        help="the score that a finding must exceed; default: the bundle's",
    )
    _add_flag(add, "--save-probability", "also write <case>_prob.nii.gz")
    _add_flag(add, "--save-vessels", "also write <case>_vessels.nii.gz, with arteries as 1 and veins as 2")
    _add_result_options(add)
    add("--shard", type=_validate_shard, metavar="I/N", help="process every N-th scan from the I-th, in an array job")
    add("--device", metavar="D", help="cpu, cuda, cuda:1, ...; default: a GPU if there is one")
    add("--fold", type=_create_integer_parser(0), metavar="K", help="of a dataset, the cases that this fold holds out")
    add("--folds", type=_create_integer_parser(2), metavar="N", help="the fold count, if none are saved; default: 5")
    _add_subset_option(add)
    _add_exclude_option(add)


def _add_measure_options(add: AddArgument) -> None:
    add("input_path", type=Path, metavar="IMAGE|OUT", help="a scan, or a result directory whose masks were edited")
    add("mask_path", type=Path, nargs="?", metavar="MASK", help="the scan's mask, in any label format")
    _add_output_option(add, "receives a directory for the scan, and findings.csv", is_required=False)
    _add_label_values_option(add)
    _add_result_options(add)


def _add_check_options(add: AddArgument) -> None:
    add("dataset", type=Path, metavar="D", help="a dataset's directory or table")
    _add_output_option(add, "receives cases.csv", is_required=False)
    add("--force", action="store_true", help="accept scans that the suitability check rejects")
    _add_exclude_option(add)
    _add_label_values_option(add)


def _add_evaluate_options(add: AddArgument) -> None:
    add("--pred", required=True, nargs="+", action="extend", type=Path, metavar="OUT", help="directories of masks")
    add(
        "--truth",
        required=True,
        type=Path,
        metavar="LABELS",
        help="a directory of labels, a dataset, or a point table (CSV)",
    )
    _add_output_option(add, "receives metrics.json, lesions.csv and metrics.html")
    add("--protocol", choices=("default", "glia-net"), default="default", help="the scoring rules")
    _add_label_values_option(add)
    add("--pred-values", nargs="+", type=int, metavar="V", help="the values that mean aneurysm in the predictions")
    _add_subset_option(add)
    _add_exclude_option(add)


def _add_simulate_options(add: AddArgument) -> None:
    count = _create_integer_parser(0)
    extent_mm = _create_integer_parser(_MIN_FIELD_OF_VIEW_MM)
    _add_output_option(add, "a new or empty directory for the dataset")
    add("--cases", type=_create_integer_parser(1), default=10, metavar="N", help="default: 10")
    add("--seed", type=count, default=0, metavar="S", help="default: 0")
    add("--aneurysms", type=count, nargs=2, default=(1, 2), metavar=("MIN", "MAX"), help="per scan; default: 1 2")
    add("--sizes", type=float, nargs=2, default=(2, 25), metavar=("MIN", "MAX"), help="in mm; default: 2 25")
    add("--field-of-view", type=extent_mm, nargs=3, metavar=("X", "Y", "Z"), help="in mm; default: a full head")
    add("--any-field", action="store_true", help="sample each field of view, and deface or skull-strip some scans")
    add("--distractors", nargs="+", metavar="NAME", help="all, none, or such as veins metal; default: random per scan")
    add("--vessels", action="store_true", help="also label arteries (2) and veins (3)")
    add("--heads", type=Path, metavar="DIR", help="non-contrast head CTs to compose the scans on")
    add("--trees", type=Path, metavar="DIR", help="label maps: 1 artery, 2 to 254 one aneurysm each, 255 vein")


def _add_insert_options(add: AddArgument) -> None:
    add("images", type=Path, metavar="IMAGES", help="an aneurysm-free CTA, or a directory of them")
    _add_output_option(add, "a new or empty directory for the dataset")
    add("--vessels", dest="vessel_directory", type=Path, metavar="DIR", help="vessel labels; default: the model's")
    add("--sacs", dest="sac_directory", type=Path, metavar="DIR", help="label maps of aneurysms to use as shapes")
    add("--cases", dest="case_count", type=_create_integer_parser(1), metavar="N", help="default: 5 per scan")
    add("--seed", type=_create_integer_parser(0), default=0, metavar="S", help="default: 0")


def _add_output_option(add: AddArgument, description: str, is_required: bool = True) -> None:
    add("-o", "--output", dest="output_directory", type=Path, required=is_required, metavar="DIR", help=description)


def _add_subset_option(add: AddArgument) -> None:
    add("--subset", action="append", metavar="NAME", help="of a dataset; default: its test subsets")


def _add_exclude_option(add: AddArgument) -> None:
    add("--exclude", action="append", metavar="CASES", help="case names, separated by commas")


def _add_label_values_option(add: AddArgument) -> None:
    add("--label-values", "--label_values", nargs="+", type=int, metavar="V", help="the values that mean aneurysm")


def _add_result_options(add: AddArgument) -> None:
    _add_flag(add, "--dicom", "for DICOM input, also write a Segmentation and a measurement report")
    _add_flag(add, "--force", "accept scans that the suitability check rejects")
    _add_flag(add, "--overwrite", "recompute finished cases, and replace edited masks too")


def _add_flag(add: AddArgument, name: str, description: str) -> None:
    """Add a flag that is None when absent, so that it does not override the bundle's setting."""
    add(name, action="store_true", default=None, help=description)


def _parse_score(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number greater than 0 and less than 1; got {text!r}")


def _validate_shard(text: str) -> str:
    try:
        parse_shard(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _create_integer_parser(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        with suppress(ValueError):
            if int(text) >= minimum and (maximum is None or int(text) <= maximum):
                return int(text)
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise argparse.ArgumentTypeError(f"must be an integer {bounds}; got {text!r}")

    return parse_integer
