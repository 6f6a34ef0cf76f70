import os
import signal

import pytest
import torch

# Numba fixes its maximum thread count on import, and some tests need two threads on any machine.
if os.environ.get("NUMBA_NUM_THREADS") == "1":
    os.environ["NUMBA_NUM_THREADS"] = "2"
# Triton reads this when it is imported, and the peers import it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # or it sends CPU tensors to its GPU decoder
# No test may reach Weights & Biases, which SAELens also imports.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hide any GPU outside tests/cuda, since the other tests expect the CPU's random numbers."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.parent.name != "cuda" and torch.cuda.is_available():
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture
def set_threads():
    """Yield `torch.set_num_threads`, which the kernels follow, and restore the count afterward."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def threads(request, set_threads):
    set_threads(request.param)


@pytest.fixture
def small_calibration(monkeypatch):
    """Calibrate on few rows, for tests that write a checkpoint at every step."""
    monkeypatch.setattr("manifold_sae.training.export._MAX_CALIBRATION_ROWS", 512)


@pytest.fixture
def interruptible():
    """Install the default SIGINT handler, since a shell's background jobs ignore SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
