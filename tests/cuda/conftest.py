"""These tests use a GPU if there is one, and otherwise a fake one.

Without a GPU, Triton's interpreter finds wrong results and out-of-bounds accesses, and the `meta`
device finds host reads and data-dependent shapes. The fake device computes on the CPU and tracks
where each tensor would lie, which finds CPU tensors that are mixed in, copies during a step, and
wrong padding.
"""

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from manifold_sae.ops import above, dispatch

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
LOAD = dispatch.load_cuda_kernels


def is_on_device(tensor, unknown=False):
    return getattr(tensor.untyped_storage(), "is_on_device", unknown)


def list_tensors(*objects):
    return [leaf for leaf in tree_leaves(objects) if isinstance(leaf, Tensor)]


class FakeCuda(TorchFunctionMode):
    """Computes on the CPU, but marks what would lie on the GPU and refuses what CUDA would.

    `transfer_sizes` lists the sizes of the tensors that went from one side to the other.
    """

    def __init__(self):
        super().__init__()
        self.transfer_sizes, self.in_backward = [], False

    def is_on_gpu(self, tensor):
        # No mode sees autograd's own operations, whose results lie where their inputs do.
        return is_on_device(tensor, unknown=self.in_backward)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if func == Tensor.device.__get__:
            return CUDA if self.is_on_gpu(args[0]) else CPU
        if func == Tensor.is_cpu.__get__:
            return not self.is_on_gpu(args[0])
        if func is Tensor.backward:
            return self.backward(args[0])
        if name in ("_parse_to", "device", "_has_compatible_shallow_copy_type", "__set__"):
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cpu):
            return self.move_tensor(*args, *([CPU] if func is Tensor.cpu else []), **kwargs)
        if func is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)
        arguments = list_tensors(args, kwargs)
        target = any(map(self.is_on_gpu, arguments))
        if (requested := kwargs.get("device")) is not None:
            target, kwargs["device"] = torch.device(requested).type == "cuda", CPU
        elif name == "copy_":
            target = self.is_on_gpu(args[0])
            if target != self.is_on_gpu(args[1]):
                self.transfer_sizes.append(args[1].numel())
        elif target:
            self.check_devices(name, args, arguments)
        if target and "generator" in kwargs:
            raise RuntimeError(f"{name} got a CPU generator for a CUDA tensor")
        result = func(*args, **kwargs)
        for tensor in list_tensors(result):
            if requested is not None and any(tensor is old for old in arguments):
                return self.move_tensor(tensor, requested)
            tensor.untyped_storage().is_on_device = target
        return result

    def check_devices(self, name, args, arguments):
        if name in ("numpy", "__array__"):
            raise RuntimeError("NumPy cannot read a CUDA tensor")
        cpu_tensors = [tensor for tensor in arguments if not self.is_on_gpu(tensor)]
        if name in ("__getitem__", "__setitem__") and self.is_on_gpu(args[0]):
            indices = [index for index in list_tensors(args[1]) if not self.is_on_gpu(index)]
            self.transfer_sizes += [index.numel() for index in indices]
            cpu_tensors = [
                tensor for tensor in list_tensors(args[2:]) if not self.is_on_gpu(tensor)
            ]
        writes = name.endswith("_") and (name.startswith("__i") or not name.endswith("__"))
        if name not in ("stack", "cat") and not (writes and not self.is_on_gpu(args[0])):
            cpu_tensors = [
                tensor for tensor in cpu_tensors if tensor.ndim
            ]  # a CPU scalar may join in
        if cpu_tensors:
            raise RuntimeError(f"{name} mixes CPU and CUDA tensors")

    def move_tensor(self, tensor, *args, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        target = self.is_on_gpu(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], Tensor):
            target = self.is_on_gpu(args[0])
        if crosses := target != self.is_on_gpu(tensor):
            self.transfer_sizes.append(tensor.numel())
        moved = tensor.to(dtype or tensor.dtype, copy=crosses)
        moved.untyped_storage().is_on_device = target
        return moved

    def backward(self, loss):
        self.in_backward = self.is_on_gpu(loss)
        try:
            with self:
                torch.autograd.graph._engine_run_backward(
                    (loss,), (torch.ones_like(loss),), False, False, (), True, True
                )
        finally:
            self.in_backward = False


def check_kernel_bounds(monkeypatch, mode):
    """The interpreter follows raw pointers, so a stray one would pass unseen."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    launch, spans = GridExecutor.__call__, []

    def launch_with_checks(self, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            assert all(map(mode.is_on_gpu, list_tensors(args))), "a kernel got a CPU tensor"
            spans[:] = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in list_tensors(args)]
            return launch(self, *args, **kwargs)

    def wrap_access(name, mask_at):
        access = getattr(InterpreterBuilder, name)

        def check_access(self, *args, **kwargs):
            if len(used := args[0].data[np.broadcast_to(args[mask_at].data, args[0].data.shape)]):
                first, last = used.min(), used.max()
                assert any(low <= first and last < high for low, high in spans), "out of bounds"
            return access(self, *args, **kwargs)

        monkeypatch.setattr(InterpreterBuilder, name, check_access)

    monkeypatch.setattr(GridExecutor, "__call__", launch_with_checks)
    wrap_access("create_masked_load", 1)
    wrap_access("create_masked_store", 2)


@pytest.fixture
def fake_cuda(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("there is a real GPU")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
    monkeypatch.setattr("manifold_sae.training.graph.capture_graph", lambda function, _: function)
    monkeypatch.setattr("manifold_sae.ops.graphs.load_cuda_kernels", lambda: True)
    with FakeCuda() as mode:
        yield mode


@pytest.fixture
def cuda(request, monkeypatch):
    """A device on which the primitives run as their references, which is quick to emulate."""
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        request.getfixturevalue("fake_cuda")
        monkeypatch.setattr(dispatch, "load_cuda_kernels", lambda: False)
    return CUDA


@pytest.fixture
def use_kernels(request, monkeypatch, cuda):
    """Call it to have the primitives run as Triton kernels from then on."""
    pytest.importorskip("triton")

    def enable_kernels():
        if not torch.cuda.is_available():
            check_kernel_bounds(monkeypatch, request.getfixturevalue("fake_cuda"))
            monkeypatch.setattr(dispatch, "load_cuda_kernels", LOAD)
            # The interpreter takes about as long for a program of any size.
            monkeypatch.setattr("manifold_sae.worlds.sampler_cuda.TILE_SIZE", 2**15)
            monkeypatch.setattr("manifold_sae.worlds.sampler_cuda.above", above.reference)
        assert dispatch.load_cuda_kernels()

    return enable_kernels
