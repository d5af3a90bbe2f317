"""Tests of the OpenVINO runtime, its cache and its fallback to PyTorch."""

import ctypes
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.compilation import CompiledModule
from mglia_monai.inferers.context import DownsampledContext
from mglia_monai.inferers.global_to_local import GlobalToLocalInferer
from mglia_monai.inferers.planner import WindowPlanner
from mglia_monai.inferers.runtime import RuntimeCache
from mglia_monai.networks.mglia_net import MGLIANet

SCAN = Volume(np.random.default_rng(0).uniform(0, 400, (20, 24, 12)), np.eye(4)).as_tensor(5)
WINDOW = torch.linspace(-2, 2, 8 * 7 * 6).view(1, 1, 8, 7, 6)


class UntraceableNetwork(torch.nn.Conv3d):
    def forward(self, x):
        if torch.jit.is_tracing():
            raise NotImplementedError
        return super().forward(x)


class SizeDependentNetwork(torch.nn.Conv3d):
    def forward(self, x):
        return super().forward(x) + int(x.shape[2])  # A trace records the size as a constant.


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("mglia_monai.inferers.compilation.user_cache_path", lambda _: tmp_path)
    return tmp_path / "compiled"


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = MGLIANet(channels=(8, 8), global_channels=(4, 4), out_channels=3).eval()
    network.heads[0].bias.data = torch.tensor([0.0, 200, -200])
    return network


def make_inferer(compiled):
    return GlobalToLocalInferer(WindowPlanner(), DownsampledContext(), compiled=compiled)


def count_traces(network):
    make_example = mock.Mock(return_value=(WINDOW,))
    runtime = RuntimeCache().get_runtime(network, 0, True, make_example)
    assert isinstance(runtime, CompiledModule)
    torch.testing.assert_close(runtime(WINDOW), network(WINDOW))
    return make_example.call_count


def test_compiled_output_equals_eager_output_and_follows_weight_changes(network):
    inferer = make_inferer(compiled=True)
    initial = inferer(SCAN, network)
    torch.testing.assert_close(initial, make_inferer(compiled=False)(SCAN, network), atol=1e-4, rtol=0)
    with mock.patch.object(network, "segment_window", side_effect=AssertionError("PyTorch ran the local branch")):
        assert torch.equal(inferer(SCAN, network), initial)
    network.heads[0].bias.data += 1
    torch.testing.assert_close(inferer(SCAN, network).logit(), initial.logit() + 1, atol=1e-3, rtol=0)


def test_pytorch_is_used_without_openvino_and_for_torchscript(network):
    expected = make_inferer(compiled=False)(SCAN, network)
    with mock.patch.dict(sys.modules, {"openvino": None}):
        assert torch.equal(make_inferer(compiled=True)(SCAN, network), expected)
    actual = make_inferer(compiled=True)(inputs=SCAN, network=torch.jit.script(network))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("network_class", "reason"), [(UntraceableNetwork, "cannot trace"), (SizeDependentNetwork, "output differs")]
)
def test_pytorch_is_used_if_openvino_fails_or_differs(network_class, reason, cache_directory, caplog):
    network = network_class(1, 1, 1).eval()
    runtimes = RuntimeCache()
    make_example = mock.Mock(return_value=(WINDOW,))
    for window in (WINDOW, WINDOW[:, :, :5]):
        assert torch.equal(runtimes.get_runtime(network, 0, True, make_example)(window), network(window))
    assert make_example.call_count == 1
    assert reason in caplog.text
    assert not cache_directory.exists()


def test_trace_is_cached_by_weights_settings_and_instruction_set(monkeypatch):
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 1, 1), torch.nn.LeakyReLU()).eval()
    assert [count_traces(network), count_traces(network)] == [1, 0]
    network[0].bias.data += 1
    assert count_traces(network) == 1
    network[1].negative_slope = 0.5
    assert count_traces(network) == 1
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "ALL")
    assert count_traces(network) == 1


@pytest.mark.parametrize("file_name", ["model.xml", "model.bin", "sha256"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_damaged_cache_entry_is_rebuilt(cache_directory, file_name, is_deleted):
    network = torch.nn.Conv3d(1, 1, 1).eval()
    count_traces(network)
    (path,) = cache_directory.glob(f"*/{file_name}")
    if is_deleted:
        path.unlink()
    else:
        path.write_bytes(bytes(path.stat().st_size))
    assert [count_traces(network), count_traces(network)] == [1, 0]


def test_openvino_is_imported_without_telemetry():
    code = (
        "from mglia_monai.inferers.compilation import import_openvino; import_openvino();"
        "from openvino.tools.ovc import telemetry_utils; print(telemetry_utils.tm.__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip().endswith("telemetry_stub")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's alternate signal stack")
def test_second_compilation_preserves_the_signal_stack():
    def get_signal_stack():
        ctypes.CDLL(None).sigaltstack(None, stack := (ctypes.c_size_t * 3)())
        return list(stack)

    network = torch.nn.Conv3d(1, 1, 1)
    modules = [CompiledModule(network, "first", lambda: (WINDOW,))]
    expected = get_signal_stack()
    modules.append(CompiledModule(network, "second", lambda: (WINDOW,)))
    assert get_signal_stack() == expected
