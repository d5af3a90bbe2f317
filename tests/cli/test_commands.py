import io
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import CONFIGS, run_mglia

from mglia_monai.utils.streams import TolerantStream


def test_bundle_command_imports_neither_numpy_nor_torch():
    code = "import sys; from mglia_monai.cli import main; main(['bundle']); print({'numpy', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == [
        str(CONFIGS.parent),
        "set()",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe gives another error there")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_pipe_does_not_interrupt_command(tmp_path, unbuffered):
    code = """
import logging, pathlib, sys
from mglia_monai.cli import commands, main
def print_and_write():
    print("line\\n" * 10000)
    logging.getLogger("mglia_monai").info("message")
    pathlib.Path("finished").touch()
commands.print_shipped_bundle = print_and_write
sys.exit(main(["bundle"]))
"""
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with os.fdopen(write_descriptor) as pipe:
        command = [sys.executable, "-c", code]
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, cwd=tmp_path, env=environment)
    assert (process.returncode, process.stderr) == (0, b"")
    assert (tmp_path / "finished").exists()


def test_unencodable_output_is_escaped():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    TolerantStream(stream).write("Müller")
    assert stream.buffer.getvalue() == rb"M\xfcller"


@pytest.mark.parametrize(
    ("command", "target", "expected_arguments"),
    [
        (
            "insert I -o D --vessels V --sacs S --cases 3 --seed 4",
            "apps.insert.write_inserted_dataset",
            (Path("I"), Path("D"), Path("V"), Path("S"), 3, 4),
        ),
        ("insert I -o D", "apps.insert.write_inserted_dataset", (Path("I"), Path("D"), None, None, None, 0)),
        (
            "export -o D --name N --bundle-version 1.2.3 --authors A",
            "bundles.export.export_bundle",
            (None, Path("D"), "N", "1.2.3", "A"),
        ),
        ("upgrade B", "bundles.upgrade.upgrade_bundle", (Path("B"),)),
        ("cache list", "apps.cache.list_cache", (None,)),
        ("cache clear --cache-dir C", "apps.cache.clear_cache", (Path("C"),)),
    ],
)
def test_command_passes_its_options(command, target, expected_arguments):
    with mock.patch(f"mglia_monai.{target}", autospec=True) as function:
        assert run_mglia(*command.split()) == 0
    function.assert_called_once_with(*expected_arguments)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("segment I -o D --threshold nan", "greater than 0 and less than 1; got 'nan'"),
        ("segment I -o D --fold x", "integer of at least 0; got 'x'"),
        ("label --studies D --port 70000", "from 1 to 65535; got '70000'"),
    ],
)
def test_invalid_number_is_rejected_with_its_range(capsys, command, message):
    with pytest.raises(SystemExit):
        run_mglia(*command.split())
    assert message in capsys.readouterr().err
