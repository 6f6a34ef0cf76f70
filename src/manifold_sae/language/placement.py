"""Truncation of a loaded checkpoint, and transfer of its weights to their devices and dtypes."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from manifold_sae.core.errors import UserError, build_unknown_name_error
from manifold_sae.core.extras import format_error_line, import_optional
from manifold_sae.core.resources import resolve_device
from manifold_sae.language.checkpoints import iterate_parameters

Precision = Literal["float32", "bfloat16"]
DeviceMap = str | Mapping[str, str | int | torch.device]
"""`auto` (balanced over the GPUs), `sequential` (each filled in turn), or devices by module."""

_STRATEGIES = ("auto", "sequential")


def truncate_network(network: Any, blocks: nn.ModuleList, block_count: int) -> None:
    """Drop the weights after the first `block_count` blocks, and those outside the decoder.

    They become empty tensors. The modules stay, since a model may read their attributes.
    """
    kept_modules = set(network.get_decoder().modules()) - set(blocks[block_count:].modules())
    kept_modules.discard(network.get_output_embeddings())
    for module in set(network.modules()) - kept_modules:
        for name, _ in list(module.named_parameters(recurse=False)):
            module.register_parameter(name, nn.Parameter(torch.empty(0), requires_grad=False))


def select_dtypes(
    network: Any, blocks: nn.ModuleList, precision: Precision, is_truncated: bool
) -> dict[str, torch.dtype]:
    """Return the dtype in which to hold each parameter, by name.

    In bfloat16, the blocks' matrices are rounded once, since autocast would round them at every
    call. The token embedding of a truncated model keeps its stored dtype: it is only indexed.
    """
    dtypes: dict[nn.Parameter, torch.dtype] = {}
    if precision == "bfloat16":
        linear_types = (nn.Linear, import_optional("transformers").pytorch_utils.Conv1D)
        for path, module in blocks.named_modules():
            if isinstance(module, linear_types) or path.endswith(".experts"):
                dtypes |= dict.fromkeys(module.parameters(recurse=False), torch.bfloat16)
        if is_truncated:
            dtypes |= {w: w.dtype for w in network.get_input_embeddings().parameters()}
    return {
        name: dtypes.get(weight, torch.float32) if _is_castable(weight) else weight.dtype
        for name, weight in network.named_parameters()
    }


def _is_castable(tensor: torch.Tensor) -> bool:
    """Return False for integer and quantized values."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def place_network(
    network: Any,
    dtypes: dict[str, torch.dtype],
    device: torch.device,
    device_map: DeviceMap | None = None,
) -> torch.device:
    """Move and cast one parameter at a time, so that the host never holds a copy of the model.

    Args:
        network: The result of `load_network`.
        dtypes: The dtype of each parameter, by name.
        device: The device of all weights, unless there is a `device_map`.
        device_map: A placement over several devices, which Accelerate applies.

    Returns:
        The device that takes the token IDs.
    """
    devices = {"": device} if device_map is None else _resolve_map(network, dtypes, device_map)
    for name, weight in iterate_parameters(network):
        weight.data = weight.data.to(_find_device(devices, name)).to(dtypes[name])
    for buffer in filter(_is_castable, network.buffers()):
        buffer.data = buffer.data.to(torch.promote_types(buffer.dtype, torch.float32))
    if len(set(devices.values())) == 1:
        network.to(device := next(iter(devices.values())))
        return device
    labels = {path: "cpu" if d.type == "cpu" else d.index for path, d in devices.items()}
    try:
        import_optional("accelerate").dispatch_model(
            network, labels, skip_keys=network._skip_keys_device_placement
        )
    except ValueError as error:
        raise UserError(f"device_map: {format_error_line(error)}") from None
    return next(d for d in devices.values() if d.type != "cpu")


def _resolve_map(
    network: Any, dtypes: dict[str, torch.dtype], device_map: DeviceMap
) -> dict[str, torch.device]:
    if isinstance(device_map, str):
        device_map = _infer_map(network, dtypes, device_map)
    return {
        path: resolve_device(f"cuda:{device}" if isinstance(device, int) else device)
        for path, device in device_map.items()
    }


def _infer_map(network: Any, dtypes: dict[str, torch.dtype], strategy: str) -> dict[str, Any]:
    if strategy not in _STRATEGIES:
        raise build_unknown_name_error("device_map", strategy, _STRATEGIES)
    utils = import_optional("accelerate.utils")
    unsplit_classes = list(network._no_split_modules or ())
    options = {"no_split_module_classes": unsplit_classes, "special_dtypes": dtypes}
    max_memory = utils.get_balanced_memory(network, **options) if strategy == "auto" else None
    device_map = utils.infer_auto_device_map(network, max_memory, **options)
    if "disk" in device_map.values():
        raise UserError(f"device_map='{strategy}': the weights exceed the GPU and host memory")
    return dict(device_map)


def _find_device(devices: dict[str, torch.device], name: str) -> torch.device:
    """Return the device of the innermost module that contains the parameter `name`."""
    paths = [path for path in devices if not path or f"{name}.".startswith(f"{path}.")]
    if not paths:
        raise UserError(f"device_map gives no device for the parameter {name}")
    return devices[max(paths, key=len)]
