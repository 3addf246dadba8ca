"""Selecting the device and precision, and isolating a run's random state from the caller's."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import torch

from inkfit.errors import TrainingError
from inkfit.i18n import Message
from inkfit.process import raise_mmap_threshold

log = logging.getLogger("inkfit")

# The random generator and the ONNX exporter are global, so runs in one process are serialized.
_TRAINING_LOCK = threading.RLock()
# Only CUDA has an exception type for it.
_OUT_OF_MEMORY = re.compile("out of memory|not enough memory|can't allocate|bad_alloc", re.I)


def select_device(name: str | None = None) -> torch.device:
    """The device called `name`, or else a working CUDA device, or else the CPU."""
    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        available.append("mps")
    name = str(name or "auto").lower()
    if name not in ("auto", *available):
        raise TrainingError("training.unknown_device", device=name, available=available)
    # MPS is never the default: some releases of torch give wrong gradients there.
    device = torch.device(name if name != "auto" else "cuda" if "cuda" in available else "cpu")
    if device.type == "cuda" and (cause := _probe_device(device)):
        if name != "auto":
            raise TrainingError("training.device_unusable", device=name, cause=cause)
        log.warning(Message("training.cuda_fallback", cause=cause))
        return torch.device("cpu")
    return device


def _probe_device(device: torch.device) -> str | None:
    """The error of a small convolution on `device`, as on a GPU too old for this build of torch."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(2, 2, 4, 4, device=device)
            float(torch.nn.functional.conv2d(ones, ones).sum())
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0]
    return None


def supports_channels_last(device: torch.device) -> bool:
    """On MPS, batch norm's backward pass fails in that format (pytorch#175189 and #181411)."""
    return device.type != "mps"


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 has instructions of its own; emulated, it is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    lacks_avx512 = torch.backends.cpu.get_cpu_capability() != "AVX512"
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False) and not lacks_avx512
    return bool(device.type == "cpu" and has_instructions and torch.backends.mkldnn.is_available())


def has_fast_bf16(device: torch.device) -> bool:
    """Whether bf16 is faster than fp32. Timing both would make seeded runs unrepeatable."""
    if device.type != "cpu" or not has_native_bf16(device):
        return has_native_bf16(device)
    # With AVX-512 alone, bf16 has twice the throughput of fp32 on AMD, but as little as half on
    # Intel, which needs AMX. Only AMD has SSE4a, and a virtual machine may change the CPU's name.
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("sse4a"):
        return True
    return bool(capabilities.get("amx_bf16")) and torch.cpu._init_amx()  # the OS may refuse AMX


def should_use_bf16(precision: str, device: torch.device) -> bool:
    if precision == "bf16" and not has_native_bf16(device):
        raise TrainingError("training.no_native_bf16", device=device.type)
    return precision == "bf16" or (precision == "auto" and has_fast_bf16(device))


@contextmanager
def seed_training(seed: int, device: torch.device) -> Iterator[None]:
    """Run deterministically and within the CPU quota, then restore the caller's state."""
    thread_count, cudnn = torch.get_num_threads(), torch.backends.cudnn
    cudnn_flags = cudnn.deterministic, cudnn.benchmark
    raise_mmap_threshold()
    device_indices = [] if device.type == "cpu" else [device.index or 0]
    with (
        _TRAINING_LOCK,
        torch.random.fork_rng(device_indices, device_type=device.type),
        torch.enable_grad(),
    ):
        torch.manual_seed(seed)
        # OpenCV's count respects a container's quota, which PyTorch's does not.
        if cv2.getNumberOfCPUs() < thread_count:
            torch.set_num_threads(cv2.getNumberOfCPUs())
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            if device.type == "cpu":
                raise TrainingError("training.out_of_memory") from error
            raise TrainingError("training.out_of_device_memory", device=device.type) from error
        finally:
            cudnn.deterministic, cudnn.benchmark = cudnn_flags
            if torch.get_num_threads() != thread_count:
                torch.set_num_threads(thread_count)


@contextmanager
def preserve_device(module: object) -> Iterator[None]:
    """Move a custom module back to its original device, even if training raises."""
    parameter = next(module.parameters(), None) if isinstance(module, torch.nn.Module) else None
    original_device = None if parameter is None else parameter.device
    try:
        yield
    finally:
        if isinstance(module, torch.nn.Module) and original_device is not None:
            module.to(original_device)


def get_rng_state(device: torch.device) -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
