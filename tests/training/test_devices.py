"""Device selection, and out-of-memory errors."""

import pytest
import torch

import inkfit
from inkfit.errors import TrainingError
from inkfit.training import devices


def test_mps_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [devices.select_device(name).type for name in (None, "mps")] == ["cpu", "mps"]


def test_unusable_cuda_device_falls_back_to_cpu_with_a_warning(monkeypatch, caplog):
    def raise_no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nfor the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_no_kernel)
    assert devices.select_device().type == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(TrainingError, match="--device cpu"):
        devices.select_device("cuda")


@pytest.mark.parametrize(
    ("capabilities", "os_allows_amx", "expected"),
    [
        pytest.param(["sse4a"], False, False, id="Zen 3"),
        pytest.param(["sse4a", "avx512_bf16"], False, True, id="Zen 4"),
        pytest.param(["avx512_bf16"], True, False, id="Xeon without AMX"),
        pytest.param(["avx512_bf16", "amx_bf16"], True, True, id="Xeon with AMX"),
        pytest.param(["avx512_bf16", "amx_bf16"], False, False, id="AMX refused by the OS"),
    ],
)
def test_auto_precision_is_bf16_only_where_it_is_faster(
    monkeypatch, capabilities, os_allows_amx, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: os_allows_amx)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    cpu = torch.device("cpu")
    assert devices.should_use_bf16("auto", cpu) is expected
    assert not devices.should_use_bf16("fp32", cpu)
    if "avx512_bf16" in capabilities:
        assert devices.should_use_bf16("bf16", cpu)


def test_out_of_memory_raises_a_training_error(small_mnist):
    with pytest.raises(TrainingError, match="ran out of memory"):
        inkfit.train(small_mnist, "mlp", device="cpu", progress=lambda _: torch.empty(1 << 50))


def test_preserve_device_restores_the_original_device():
    target_devices = []

    class RecordingLinear(torch.nn.Linear):
        def to(self, device):
            target_devices.append(str(device))

    with pytest.raises(KeyboardInterrupt), devices.preserve_device(module := RecordingLinear(1, 1)):
        module.to("cuda")
        raise KeyboardInterrupt
    assert target_devices == ["cuda", "cpu"]
