"""Compilation of a module with OpenVINO, with a verified and checksummed cache of traces."""

import contextlib
import functools
import hashlib
import importlib
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from mglia_monai.runtime.process import get_usable_cpu_count
from mglia_monai.utils.files import create_directory_atomically

_MAX_CACHED_MODEL_COUNT = 12
_MODEL_FILE_NAMES = ("model.xml", "model.bin")
_CHECKSUM_FILE_NAME = "sha256"
_LOGIT_TOLERANCE = 0.01


class CompilationError(Exception):
    """OpenVINO cannot run a module, or its output differs from PyTorch's."""


class CompiledModule:
    """`module` compiled for inputs of any spatial size, in float32.

    Tracing takes seconds, so the user's cache stores each trace once its output has been compared with PyTorch's.

    Args:
        module: maps (1, C, X, Y, Z) tensors to one tensor.
        cache_key: identifies the module, its weights and the platform.
        make_example: returns inputs to trace `module` with.

    Raises:
        CompilationError: if tracing or compilation fails, or the outputs differ.
    """

    def __init__(self, module: nn.Module, cache_key: str, make_example: Callable[[], tuple[Tensor, ...]]) -> None:
        self._lock = threading.Lock()
        directory = user_cache_path("mglia-monai") / "compiled" / cache_key
        with contextlib.suppress(OSError, RuntimeError):  # A missing or damaged cache entry is rebuilt.
            if _compute_checksum(directory) == (directory / _CHECKSUM_FILE_NAME).read_bytes():
                self._request = _create_request(_get_core().read_model(directory / _MODEL_FILE_NAMES[0]))
                return
        example = make_example()
        try:
            model = _trace_module(module, example)
            self._request = _create_request(model)
            is_matching = self._is_matching(module, example)
        except Exception as error:  # Tracing runs the network's code, which can raise anything.
            raise CompilationError(f"OpenVINO cannot trace it ({type(error).__name__}).") from error
        if not is_matching:
            raise CompilationError("OpenVINO's output differs from PyTorch's for this network on this CPU.")
        with contextlib.suppress(OSError, RuntimeError):  # The cache is read-only, or another process wrote the entry.
            _store_model(model, directory)

    def __call__(self, *inputs: Tensor) -> Tensor:
        with self._lock:
            arrays = [tensor.contiguous().numpy() for tensor in inputs]
            return torch.from_numpy(self._request.infer(arrays, share_inputs=True)[0])

    @torch.no_grad()
    def _is_matching(self, module: nn.Module, example: tuple[Tensor, ...]) -> bool:
        """Compare the outputs at another size than that of `example`, because a trace can depend on that size."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(*tensor.shape[:2], tensor.shape[2] * 3 // 2, *tensor.shape[3:]) for tensor in example]
        inputs = [torch.rand(shape, generator=generator) for shape in shapes]
        actual = self(*inputs)
        expected = module(*inputs)
        return actual.shape == expected.shape and torch.allclose(actual, expected, _LOGIT_TOLERANCE, _LOGIT_TOLERANCE)


def describe_platform() -> tuple[str | None, ...]:
    """Return what selects OpenVINO's kernels: its version, the CPU, and any limit on the instruction set."""
    return (
        import_openvino().__version__,
        _get_core().get_property("CPU", "FULL_DEVICE_NAME"),
        torch.backends.cpu.get_cpu_capability(),
        os.environ.get("ONEDNN_MAX_CPU_ISA"),
        os.environ.get("DNNL_MAX_CPU_ISA"),
    )


def import_openvino() -> ModuleType:
    """Import OpenVINO without its telemetry package, which would send a usage report."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")


@functools.cache
def _get_core() -> Any:
    # One per process. Each Core installs an alternate signal stack, and freeing them out of order leaves a dangling
    # one, so that the next signal, such as the exit of a data loader's worker, causes a segmentation fault.
    core = import_openvino().Core()
    core.set_property({"ENABLE_MMAP": False})  # Another process may clear the cache.
    return core


def _create_request(model: Any) -> Any:
    # By default, OpenVINO uses bfloat16 where it can, and pins its threads to cores that other processes may use.
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": get_usable_cpu_count(),
        "ENABLE_CPU_PINNING": False,
    }
    return _get_core().compile_model(model, "CPU", options).create_infer_request()


def _trace_module(module: nn.Module, example: tuple[Tensor, ...]) -> Any:
    openvino = import_openvino()
    converter_logging = importlib.import_module("openvino.tools.ovc.logger")
    with warnings.catch_warnings(), contextlib.ExitStack() as cleanup:
        # The converter raises the root logger's level to ERROR, and restores it only if the conversion succeeds.
        cleanup.callback(converter_logging.restore_logger_state, converter_logging.get_logger_state())
        warnings.simplefilter("ignore")  # The tracer warns about intended constants, and about its own deprecation.
        shapes = [[*tensor.shape[:2], -1, -1, -1] for tensor in example]
        return openvino.convert_model(module.eval(), example_input=example, input=shapes)


def _compute_checksum(directory: Path) -> bytes:
    return hashlib.sha256(b"".join((directory / name).read_bytes() for name in _MODEL_FILE_NAMES)).hexdigest().encode()


def _store_model(model: Any, directory: Path) -> None:
    """Write `model` to `directory`, and delete the oldest entries beyond `_MAX_CACHED_MODEL_COUNT`."""
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    newest_first = sorted(directory.parent.iterdir(), key=lambda path: -path.stat().st_mtime)
    for stale_directory in (directory, *newest_first[_MAX_CACHED_MODEL_COUNT - 1 :]):
        shutil.rmtree(stale_directory, ignore_errors=True)
    with create_directory_atomically(directory) as temporary_directory:
        import_openvino().save_model(model, temporary_directory / _MODEL_FILE_NAMES[0], compress_to_fp16=False)
        (temporary_directory / _CHECKSUM_FILE_NAME).write_bytes(_compute_checksum(temporary_directory))
