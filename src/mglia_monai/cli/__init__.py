"""The `mglia` command. It imports neither NumPy nor PyTorch before a subcommand runs."""

import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from mglia_monai.cli.arguments import build_parser
from mglia_monai.cli.commands import print_source_table
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.streams import TolerantStream

_INTERRUPTED_STATUS = 130  # 128 + SIGINT, as shells report it.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, by default `sys.argv[1:]`, and return the exit status."""
    with redirect_stdout(TolerantStream(sys.stdout)), redirect_stderr(TolerantStream(sys.stderr)):
        try:
            arguments = vars(build_parser().parse_args(argv))
            prints_path = arguments["run_command"] is print_source_table  # A shell may substitute its output.
            logging.basicConfig(format="%(message)s", stream=sys.stderr if prints_path else sys.stdout)
            logging.getLogger("mglia_monai").setLevel(logging.INFO)
            arguments.pop("run_command")(**arguments)
        except (InputError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return _INTERRUPTED_STATUS
        finally:
            sys.stdout.flush()
    return 0
